// One kernel takes batches, channels, sizes, filters, strides and padding that are known only at run time.
#include "example.h"

int main() {
  const CUstream stream = start_gpu();
  net_any_kernel* kernel;
  TRY(net_any_load(&kernel));
  bool is_right = true;
  const int layers[][7] = {{2, 32, 32, 16, 3, 1, 1}, {1, 3, 24, 23, 5, 2, 0}, {3, 40, 7, 40, 1, 3, 2}};
  for (const auto& [n, c, k, size, taps, stride, pad] : layers) {
    net_shape shape = net_any_shape;
    shape.n = n, shape.c = c, shape.k = k;
    for (int axis = 0; axis < 2; axis++) {
      shape.size[axis] = size, shape.filter[axis] = taps, shape.stride[axis] = stride;
      shape.pad_before[axis] = shape.pad_after[axis] = pad;
    }
    const auto x = random_values(pixels(shape) * c), w = random_values(weights(shape));
    net_tensors tensors = {};
    tensors.x = upload(x);
    tensors.w = upload(w);
    tensors.y = allocate(outputs(shape) * sizeof(float));
    PREPARE(net_any, stream, kernel, shape, tensors);
    TRY(net_any_launch(stream, kernel, &shape, &tensors));
    is_right &= download<float>(tensors.y, outputs(shape)) == reference(shape, true, x, w);
  }
  return report(is_right);
}
