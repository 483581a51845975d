// Transforms the filters once, keeps them on the GPU, and convolves many inputs.
#include "example.h"

int main() {
  const CUstream stream = start_gpu();
  const net_shape& shape = net_body_shape;
  const auto w = random_values(weights(shape));
  net_tensors tensors = {};
  tensors.w = upload(w);
  tensors.y = allocate(pixels(shape) * shape.k * sizeof(float));
  SET_UP(net_body, stream, kernel, tensors);

  bool is_right = true;
  for (int call = 0; call < 4; call++) {
    const auto x = random_values(pixels(shape) * shape.c);
    tensors.x = upload(x);
    TRY(net_body_launch(stream, kernel, &shape, &tensors));
    is_right &= download<float>(tensors.y, pixels(shape) * shape.k) == reference(shape, false, x, w);
  }
  TRY(net_body_unload(kernel));
  return report(is_right);
}
