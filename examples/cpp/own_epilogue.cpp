// Applies a device function of ../functions.py, converts to uint8, and stores into channels 32 to 63 of a wide tensor.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "example.h"

int main() {
  const CUstream stream = start_gpu();
  const net_shape& shape = net_quantised_shape;
  const int channels = 96, first_channel = 32;
  const auto x = random_values(pixels(shape) * shape.c), w = random_values(weights(shape));
  std::vector<uint8_t> expected(pixels(shape) * channels, 7);
  const CUdeviceptr wide = upload(expected);
  net_tensors tensors = {};
  tensors.x = upload(x);
  tensors.w = upload(w);
  tensors.y = wide + first_channel;
  tensors.scalars[net_quantised_SCALAR_period] = 37.5;
  SET_UP(net_quantised, stream, kernel, tensors);
  TRY(net_quantised_launch(stream, kernel, &shape, &tensors));

  const auto sums = reference(shape, true, x, w);
  for (size_t i = 0; i < sums.size(); i++) {
    const float value = std::rint(4 * std::fmod(sums[i], 37.5f) + 128);
    expected[i / shape.k * channels + first_channel + i % shape.k] = uint8_t(std::clamp(value, 0.f, 255.f));
  }
  return report(download<uint8_t>(wide, expected.size()) == expected);
}
