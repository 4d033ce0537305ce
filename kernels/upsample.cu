// The network's probabilities -> a uint8 map at its own size, and that -> the frame's size.
#include "bilinear.cuh"

template <class Real>
__device__ __forceinline__ void quantise(const Real* probabilities, unsigned char* levels,
                                         int count) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count)
    levels[index] = __float2int_rn(__saturatef(to_float(probabilities[index])) * 255);
}

extern "C" __global__ void quantise_float16(const __half* probabilities, unsigned char* levels,
                                            int count) {
  quantise(probabilities, levels, count);
}

extern "C" __global__ void quantise_float32(const float* probabilities, unsigned char* levels,
                                            int count) {
  quantise(probabilities, levels, count);
}

constexpr int PATCH = 4;

// `map` is dense, and is 4-byte aligned.
struct Map {
  const unsigned char* coarse;
  unsigned char* map;
  int height, width;
};

struct Maps {
  Map at[32];
};

// The equivalent of media.resize.enlarge. blockIdx.y is the map, and blockIdx.x a row-major tile.
// One thread computes a patch, so that it finds its columns once and stores one word per row.
extern "C" __global__ void __launch_bounds__(256)
    upsample(const __grid_constant__ Maps maps, int size) {
  const Map& target = maps.at[blockIdx.y];
  const int height = target.height, width = target.width;
  const unsigned tiles_per_row = (width - 1) / (blockDim.x * PATCH) + 1;
  const int left = (blockIdx.x % tiles_per_row * blockDim.x + threadIdx.x) * PATCH;
  const int top = (blockIdx.x / tiles_per_row * blockDim.y + threadIdx.y) * PATCH;
  if (left >= width || top >= height) return;
  Tap columns[PATCH];
#pragma unroll
  for (int x = 0; x < PATCH; ++x) columns[x] = compute_tap(left + x, width, size);

  // Several rows of the map lie between the same two coarse rows, whose first pass is kept.
  unsigned upper[PATCH] = {}, lower[PATCH] = {};
  int upper_row = -1, lower_row = -1;
  for (int y = top; y < min(top + PATCH, height); ++y) {
    const Tap row = compute_tap(y, height, size);
    if (row.first != upper_row || row.second != lower_row) {
#pragma unroll
      for (int x = 0; x < PATCH; ++x) {
        upper[x] = row.first == lower_row
                       ? lower[x]
                       : blend_columns(target.coarse + row.first * size, 1, columns[x]);
        lower[x] = blend_columns(target.coarse + row.second * size, 1, columns[x]);
      }
      upper_row = row.first, lower_row = row.second;
    }
    unsigned word = 0;
#pragma unroll
    for (int x = 0; x < PATCH; ++x) word |= blend_rows(upper[x], lower[x], row.weight) << 8 * x;
    unsigned char* output = target.map + static_cast<long long>(y) * width + left;
    if (width % PATCH == 0) {
      *reinterpret_cast<unsigned*>(output) = word;
    } else {
      for (int x = 0; x < min(PATCH, width - left); ++x) output[x] = word >> 8 * x;
    }
  }
}
