// Copies between a tensor [OUTER, CHANNELS, PIXELS] of either layout and a channels-last one that is padded with zeros
// to [WIDE_OUTER, WIDE_CHANNELS, PIXELS]. Each thread moves 16 bytes of the padded tensor. Neighbouring threads follow
// the layout of the other tensor, whose accesses are the narrow ones.

template <int BYTES> struct alignas(BYTES) Bits { unsigned char bytes[BYTES]; };
using Element = Bits<ELEMENT_BYTES>;

constexpr int LANES = 16 / ELEMENT_BYTES;
static_assert(WIDE_CHANNELS % LANES == 0);
constexpr unsigned long long VECTORS = WIDE_CHANNELS / LANES;  // in a pixel
// With channels first, this many vectors of a pixel go to neighbouring threads, so that they fill a 32-byte sector.
constexpr unsigned long long TOGETHER = CHANNELS_LAST ? VECTORS : 2 - VECTORS % 2;
constexpr unsigned long long CHANNEL_STRIDE = CHANNELS_LAST ? 1 : PIXELS, PIXEL_STRIDE = CHANNELS_LAST ? CHANNELS : 1;

union Vector {
  uint4 whole;
  Element lanes[LANES];
};

struct Place {
  bool exists;
  int lanes;  // how many of the vector's channels are not padding; may be negative, or over LANES
  unsigned long long element, vector;
};

__device__ inline Place place_of_thread() {
  const unsigned long long thread = blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x;
  const unsigned long long outer = thread / (VECTORS * PIXELS), rest = thread % (VECTORS * PIXELS);
  const unsigned long long pixel = rest / TOGETHER % PIXELS;
  const unsigned long long vector = rest / (TOGETHER * PIXELS) * TOGETHER + rest % TOGETHER;
  return {outer < WIDE_OUTER, outer < OUTER ? CHANNELS - int(vector * LANES) : 0,
          outer * CHANNELS * PIXELS + vector * LANES * CHANNEL_STRIDE + pixel * PIXEL_STRIDE,
          (outer * PIXELS + pixel) * VECTORS + vector};
}

extern "C" __global__ void widen_channels(const Element* __restrict__ tensor, uint4* __restrict__ wide) {
  const Place place = place_of_thread();
  if (!place.exists) return;
  Vector vector = {};
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane)
    if (lane < place.lanes) vector.lanes[lane] = tensor[place.element + lane * CHANNEL_STRIDE];
  wide[place.vector] = vector.whole;
}

extern "C" __global__ void crop_channels(Element* __restrict__ tensor, const uint4* __restrict__ wide) {
  const Place place = place_of_thread();
  if (place.lanes <= 0) return;
  const Vector vector = {wide[place.vector]};
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane)
    if (lane < place.lanes) tensor[place.element + lane * CHANNEL_STRIDE] = vector.lanes[lane];
}
