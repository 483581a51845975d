// Depthwise on fp32 tensors with channels first, on the caller's stream, with a filter size from the command line.
#include "example.h"

int main(int count, char** arguments) {
  const CUstream stream = start_gpu();
  const int taps = count > 1 ? std::atoi(arguments[1]) : 9;
  net_shape shape = net_blur_shape;
  for (int axis = 0; axis < 2; axis++)
    shape.filter[axis] = taps, shape.pad_before[axis] = (taps - 1) / 2, shape.pad_after[axis] = taps / 2;

  net_blur_kernel* kernel;
  TRY(net_blur_load(&kernel));
  const auto x = random_values(pixels(shape) * shape.c), w = random_values(weights(shape));
  net_tensors tensors = {};
  tensors.x = upload(x);
  tensors.w = upload(w);
  tensors.y = allocate(x.size() * sizeof(float));
  PREPARE(net_blur, stream, kernel, shape, tensors);
  TRY(net_blur_launch(stream, kernel, &shape, &tensors));
  return report(download<float>(tensors.y, x.size()) == reference(shape, false, x, w));
}
