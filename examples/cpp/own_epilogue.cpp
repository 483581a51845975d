// Applies a device function of ../functions.py, converts to int8, and stores into channels 32 to 63 of a wider tensor.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "example.h"

int main() {
  const CUstream stream = start_gpu();
  const net_shape& shape = net_quantised_shape;
  const int channels = 96, first_channel = 32;
  const auto x = random_values(pixels(shape) * shape.c), w = random_values(weights(shape));
  std::vector<int8_t> expected(pixels(shape) * channels, 7);
  const CUdeviceptr wide = upload(expected);
  net_tensors tensors = {};
  tensors.x = upload(x);
  tensors.w = upload(w);
  tensors.y = wide + first_channel;
  SET_UP(net_quantised, stream, kernel, tensors);
  TRY(net_quantised_launch(stream, kernel, &shape, &tensors));

  const auto sums = reference(shape, true, x, w);
  for (size_t i = 0; i < sums.size(); i++) {
    const float value = std::rint(4 * std::fmod(sums[i], 37.5f));
    expected[i / shape.k * channels + first_channel + i % shape.k] = int8_t(std::clamp(value, -128.f, 127.f));
  }
  return report(download<int8_t>(wide, expected.size()) == expected);
}
