// Depthwise on fp32 tensors with channels first, on the caller's stream. The export has a kernel for each filter size.
#include "example.h"

#define BLUR(problem)                                                                         \
  {                                                                                           \
    const net_shape& shape = problem##_shape;                                                 \
    const auto x = random_values(pixels(shape) * shape.c), w = random_values(weights(shape)); \
    net_tensors tensors = {};                                                                 \
    tensors.x = upload(x);                                                                    \
    tensors.w = upload(w);                                                                    \
    tensors.y = allocate(x.size() * sizeof(float));                                           \
    SET_UP(problem, stream, kernel, tensors);                                                 \
    TRY(problem##_launch(stream, kernel, &shape, &tensors));                                  \
    return report(download<float>(tensors.y, x.size()) == reference(shape, false, x, w));     \
  }

int main(int count, char** arguments) {
  const CUstream stream = start_gpu();
  switch (count > 1 ? std::atoi(arguments[1]) : 5) {
    case 3:
      BLUR(net_blur3)
    case 5:
      BLUR(net_blur5)
    case 7:
      BLUR(net_blur7)
  }
  std::fputs("the filter size is 3, 5 or 7\n", stderr);
  return 2;
}
