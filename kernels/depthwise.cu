// A depthwise convolution, its bias and its activation in one pass, where PyTorch takes three.
// Features are FP16 and channels-last, and sums are FP32. One thread computes 8 channels.
#include "common.cuh"

struct alignas(16) Octet {
  __half2 pairs[4];
};

// One 16-byte load: the compiler would copy an Octet pair by pair.
__device__ __forceinline__ Octet load_octet(const uint4* address) {
  const uint4 words = __ldg(address);
  return *reinterpret_cast<const Octet*>(&words);
}

struct Depthwise {
  int batch, height, width, octets;  // of the input
  int stride, out_height, out_width;
  int hard_swish;  // if not, LeakyReLU of this slope
  float slope;
};

__device__ __forceinline__ float activate(float value, const Depthwise& layer) {
  if (layer.hard_swish) return value * __saturatef(value * (1.0f / 6) + 0.5f);
  return value < 0 ? value * layer.slope : value;
}

// `weights` is (SIDE * SIDE + 1, channels): one row per tap, and then the bias.
template <int SIDE>
__device__ __forceinline__ void convolve(const uint4* input, const uint4* weights, uint4* output,
                                         const Depthwise& layer) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned pixel = index / layer.octets, line = pixel / layer.out_width;
  const int octet = index % layer.octets, frame = line / layer.out_height;
  if (frame >= layer.batch) return;
  const int left = static_cast<int>(pixel % layer.out_width) * layer.stride - SIDE / 2;
  const int top = static_cast<int>(line % layer.out_height) * layer.stride - SIDE / 2;

  float2 sums[4];
  const Octet bias = load_octet(weights + SIDE * SIDE * layer.octets + octet);
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) sums[pair] = __half22float2(bias.pairs[pair]);
#pragma unroll
  for (int tap = 0; tap < SIDE * SIDE; ++tap) {
    const int y = top + tap / SIDE, x = left + tap % SIDE;
    const bool is_inside = y >= 0 && y < layer.height && x >= 0 && x < layer.width;
    // No branch skips the padding, so that the loads of many taps can be in flight together.
    const int offset = ((frame * layer.height + y) * layer.width + x) * layer.octets + octet;
    const Octet values = is_inside ? load_octet(input + offset) : Octet{};
    const Octet factors = load_octet(weights + tap * layer.octets + octet);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float2 value = __half22float2(values.pairs[pair]);
      const float2 factor = __half22float2(factors.pairs[pair]);
      sums[pair].x += value.x * factor.x, sums[pair].y += value.y * factor.y;
    }
  }
  Octet result;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair)
    result.pairs[pair] =
        __floats2half2_rn(activate(sums[pair].x, layer), activate(sums[pair].y, layer));
  output[index] = *reinterpret_cast<const uint4*>(&result);
}

extern "C" __global__ void __launch_bounds__(128)
    depthwise_3(const uint4* input, const uint4* weights, uint4* output, const Depthwise layer) {
  convolve<3>(input, weights, output, layer);
}

extern "C" __global__ void __launch_bounds__(128)
    depthwise_5(const uint4* input, const uint4* weights, uint4* output, const Depthwise layer) {
  convolve<5>(input, weights, output, layer);
}
