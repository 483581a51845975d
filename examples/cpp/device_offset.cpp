// Captures one launch in a CUDA graph. Each replay writes at the offset that it finds in device memory.
#include <cstdint>

#include "example.h"

int main() {
  const CUstream stream = start_gpu();
  const net_shape& shape = net_frame_shape;
  const size_t frame = pixels(shape) * shape.k;
  const auto x = random_values(pixels(shape) * shape.c), w = random_values(weights(shape));
  net_tensors tensors = {};
  tensors.x = upload(x);
  tensors.w = upload(w);
  tensors.y = upload(std::vector<float>(4 * frame));
  tensors.y_offset = allocate(sizeof(int64_t));
  SET_UP(net_frame, stream, kernel, tensors);

  CUgraph graph;
  CUgraphExec replay;
  TRY(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  TRY(net_frame_launch(stream, kernel, &shape, &tensors));
  TRY(cuStreamEndCapture(stream, &graph));
  TRY(cuGraphInstantiateWithFlags(&replay, graph, 0));
  for (const int slot : {1, 3}) {
    const int64_t offset = slot * frame * sizeof(float);
    TRY(cuMemcpyHtoD(tensors.y_offset, &offset, sizeof offset));  // a kernel of yours could write it too
    TRY(cuGraphLaunch(replay, stream));
  }

  const std::vector<float> written = reference(shape, true, x, w), untouched(frame);
  bool is_right = true;
  for (int slot = 0; slot < 4; slot++)
    is_right &= download<float>(tensors.y + slot * frame * sizeof(float), frame) == (slot % 2 ? written : untouched);
  return report(is_right);
}
