// Directional attention in one launch: the equivalent of DirectionalAttention in models/blocks.py.
//
//     output = input * sigmoid(rows_first(input) + columns_first(input))
//
// Each branch is a strip convolution to HIDDEN channels, then one across it to a single channel,
// each with a bias and a LeakyReLU. Features are FP16 (batch, height, width, channels), with
// channels a multiple of 8. Sums are FP32. compiler/directional.py packs the weights.
//
// A block computes one 8x8 tile, from a patch of the input in shared memory. The maps are small, so
// the kernel is latency-bound: small tiles spread a map over many SMs, with little work per warp.
// In a branch's own terms, a "line" is what its first strip slides along (a row, in branch 0).
// Its tile needs 8 positions on each of SPAN lines, and each warp takes two lines.
#include "directional_mma.cuh"

namespace directional {

constexpr int TILE = 8;
constexpr int QUARTERS = 4;  // Loads of 8 channels in a slab of 32, which one pass consumes.

template <int HIDDEN, int LENGTH>
struct Block {
  static constexpr int REACH = LENGTH / 2;
  static constexpr int SPAN = TILE + 2 * REACH;
  static constexpr int THREADS = 32 * SPAN;
  static constexpr int GROUPS = HIDDEN / 8;
  static constexpr int PATCH_LOADS = SPAN * SPAN * QUARTERS;
  static constexpr int ROUNDS = (PATCH_LOADS + THREADS - 1) / THREADS;

  struct Branch {
    float second[HIDDEN][LENGTH];
    float first_bias[HIDDEN];
    float second_bias, first_slope, second_slope;
  };
  static constexpr int PARAMETERS = 2 * sizeof(Branch) / sizeof(float);
  static_assert(PARAMETERS <= THREADS, "each thread stages at most one parameter");

  // A pixel is 64 bytes and the pitch is odd, so neighbours in either direction use other banks.
  Channels patch[SPAN][SPAN + 1][QUARTERS];
  float hidden[2][HIDDEN][SPAN * TILE + 4];  // Padded, so a warp's stores use all 32 banks.
  float logits[2][TILE * TILE];
  Branch branches[2];
};

// Where a block's tile lies in its image.
struct TileBounds {
  int height, width, vectors;  // `vectors` is channels / 8.
  int top, left;

  __device__ bool contains(int y, int x) const {
    return y >= 0 && y < height && x >= 0 && x < width;
  }
  __device__ int get_offset(int y, int x) const { return (y * width + x) * vectors; }
};

__device__ __forceinline__ float leaky(float value, float slope) {
  return value > 0 ? value : value * slope;
}

// Copies one slab of the patch to shared memory, with zeros beyond the image and the channels.
template <class B>
__device__ __forceinline__ void stage_patch(B& block, const uint4* input, TileBounds tile,
                                            int slab) {
  uint4 loaded[B::ROUNDS];
#pragma unroll
  for (int round = 0; round < B::ROUNDS; ++round) {
    const int index = round * B::THREADS + threadIdx.x, pixel = index / QUARTERS;
    const int y = tile.top - B::REACH + pixel / B::SPAN;
    const int x = tile.left - B::REACH + pixel % B::SPAN;
    const int vector = slab * QUARTERS + index % QUARTERS;
    loaded[round] = uint4{0, 0, 0, 0};
    if (index < B::PATCH_LOADS && tile.contains(y, x) && vector < tile.vectors)
      loaded[round] = __ldg(input + (tile.get_offset(y, x) + vector));
  }
  if (slab) __syncthreads();  // Other warps may still be reading the previous slab.
#pragma unroll
  for (int round = 0; round < B::ROUNDS; ++round) {
    const int index = round * B::THREADS + threadIdx.x, pixel = index / QUARTERS;
    if (index < B::PATCH_LOADS)
      block.patch[pixel / B::SPAN][pixel % B::SPAN][index % QUARTERS].vector = loaded[round];
  }
}

// Fills `hidden` and `branches`.
template <int HIDDEN, int LENGTH>
__device__ __forceinline__ void convolve_first_strips(Block<HIDDEN, LENGTH>& block,
                                                      const uint4* input, const uint4* filters,
                                                      const float* parameters, TileBounds tile) {
  using B = Block<HIDDEN, LENGTH>;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int branch = 2 * warp / B::SPAN, line = 2 * warp % B::SPAN;
  const int position = lane / QUARTERS, quarter = lane % QUARTERS;
  const int along = (branch ? B::SPAN + 1 : 1) * QUARTERS;
  const int across = (branch ? 1 : B::SPAN + 1) * QUARTERS;
  const Channels* const start =
      reinterpret_cast<const Channels*>(block.patch) + line * across + position * along + quarter;
  const int slabs = (tile.vectors + QUARTERS - 1) / QUARTERS;
  const float parameter = threadIdx.x < B::PARAMETERS ? __ldg(parameters + threadIdx.x) : 0;

  float sums[B::GROUPS][4] = {};
  for (int slab = 0; slab < slabs; ++slab) {
    // Loaded before the patch, so that both memory latencies overlap. The compiler may defer a
    // read-only load until its use, which helps only under register pressure.
    Channels filter[LENGTH * B::GROUPS];
#pragma unroll
    for (int i = 0; i < LENGTH * B::GROUPS; ++i) {
      const uint4* source =
          filters + ((branch * slabs + slab) * LENGTH * B::GROUPS + i) * 32 + lane;
      filter[i].vector = B::GROUPS == 1 ? *source : __ldg(source);
    }
    stage_patch(block, input, tile, slab);
    if (slab == 0 && threadIdx.x < B::PARAMETERS)
      reinterpret_cast<float*>(block.branches)[threadIdx.x] = parameter;
    __syncthreads();
#pragma unroll
    for (int tap = 0; tap < LENGTH; ++tap) {
      Channels upper, lower;
      upper.vector = start[tap * along].vector, lower.vector = start[tap * along + across].vector;
#pragma unroll
      for (int group = 0; group < B::GROUPS; ++group)
        multiply_add(sums[group], upper, lower, filter[tap * B::GROUPS + group]);
    }
  }

  const typename B::Branch& weights = block.branches[branch];
#pragma unroll
  for (int i = 0; i < 4 * B::GROUPS; ++i) {
    const int channel = i / 4 * 8 + 2 * quarter + i % 2, output_line = line + i % 4 / 2;
    const int image_line = (branch ? tile.left : tile.top) - B::REACH + output_line;
    // Beyond the image the second strip sees its own zero padding, not the first one's bias.
    const bool is_inside = image_line >= 0 && image_line < (branch ? tile.width : tile.height);
    const float value = sums[i / 4][i % 4] + weights.first_bias[channel];
    block.hidden[branch][channel][output_line * TILE + position] =
        is_inside ? leaky(value, weights.first_slope) : 0;
  }
}

// Fills `logits`, a thread for each branch and pixel.
template <int HIDDEN, int LENGTH>
__device__ __forceinline__ void convolve_second_strips(Block<HIDDEN, LENGTH>& block) {
  if (threadIdx.x >= 2 * TILE * TILE) return;
  const int branch = threadIdx.x / (TILE * TILE), index = threadIdx.x % (TILE * TILE);
  const typename Block<HIDDEN, LENGTH>::Branch& weights = block.branches[branch];
  float sums[4] = {weights.second_bias, 0, 0, 0};  // Four independent dependency chains.
#pragma unroll
  for (int channel = 0; channel < HIDDEN; ++channel)
#pragma unroll
    for (int tap = 0; tap < LENGTH; ++tap)
      sums[channel % 4] +=
          weights.second[channel][tap] * block.hidden[branch][channel][index + tap * TILE];
  const int pixel = branch ? index % TILE * TILE + index / TILE : index;
  block.logits[branch][pixel] = leaky(sums[0] + sums[1] + sums[2] + sums[3], weights.second_slope);
}

template <class B>
__device__ __forceinline__ void scale_tile(const B& block, const uint4* input, uint4* output,
                                           TileBounds tile) {
  for (int index = threadIdx.x; index < TILE * TILE * tile.vectors; index += B::THREADS) {
    const int pixel = index / tile.vectors;
    const int y = tile.top + pixel / TILE, x = tile.left + pixel % TILE;
    if (!tile.contains(y, x)) continue;
    const int address = tile.get_offset(y, x) + index % tile.vectors;
    Channels values;
    values.vector = __ldg(input + address);
    const float gate = __fdividef(1, 1 + __expf(-block.logits[0][pixel] - block.logits[1][pixel]));
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float2 both = unpack(values.pairs[pair]);
      const __half2 scaled = __floats2half2_rn(both.x * gate, both.y * gate);
      values.pairs[pair] = *reinterpret_cast<const unsigned*>(&scaled);
    }
    output[address] = values.vector;
  }
}

template <int HIDDEN, int LENGTH>
__device__ __forceinline__ void attend(const uint4* input, const uint4* filters,
                                       const float* parameters, uint4* output, int height,
                                       int width, int channels) {
  __shared__ Block<HIDDEN, LENGTH> block;
  const TileBounds tile{height, width, channels / 8, static_cast<int>(blockIdx.y) * TILE,
                        static_cast<int>(blockIdx.x) * TILE};
  const size_t image = static_cast<size_t>(blockIdx.z) * tile.get_offset(height, 0);
  convolve_first_strips(block, input + image, filters, parameters, tile);
  __syncthreads();
  convolve_second_strips(block);
  __syncthreads();
  scale_tile(block, input + image, output + image, tile);
}

}  // namespace directional

// Grid: (width / 8, height / 8, batch), rounded up. Block: 32 * (7 + LENGTH) threads.
// `output` must not be `input`, for neighbouring tiles read it.
// Only the smallest form fits two blocks on an SM without spilling registers.
#define DIRECTIONAL_KERNEL(HIDDEN, LENGTH, BLOCKS_PER_SM)                                      \
  extern "C" __global__ void __launch_bounds__(32 * (7 + LENGTH), BLOCKS_PER_SM)               \
      directional_##HIDDEN##_##LENGTH(const uint4* input, const uint4* filters,                \
                                      const float* parameters, uint4* output, int height,      \
                                      int width, int channels) {                               \
    directional::attend<HIDDEN, LENGTH>(input, filters, parameters, output, height, width,     \
                                        channels);                                             \
  }

DIRECTIONAL_KERNEL(8, 7, 2)
DIRECTIONAL_KERNEL(8, 9, 1)
DIRECTIONAL_KERNEL(16, 7, 1)
DIRECTIONAL_KERNEL(16, 9, 1)
