// Raw depth -> standardised depth and validity: the equivalent of media.depth.prepare_depth.
// depth_moments sums each frame in PARTS parts, and then depth_float16 or depth_float32 writes it.
// All take blocks of THREADS threads; blockIdx.y is the frame.
#include "common.cuh"

constexpr int THREADS = 256, PARTS = 32;

// In the order of media.depth.DEFAULT_SCALES.
enum DepthType : int { UINT8, UINT16, FLOAT16, FLOAT32, FLOAT64 };

struct Depth {
  const unsigned char* values;
  long long row_stride, column_stride;  // in bytes
  int height, width;
  DepthType type;
  int padding;
};

struct Depths {
  Depth at[32];
};

// In double, because a flat scene's variance is a small difference between two large sums.
struct Moments {
  double count, sum, squares;
};

__device__ __forceinline__ float read_depth(const unsigned char* address, DepthType type) {
  switch (type) {
    case UINT8: return *address;
    case UINT16: return *reinterpret_cast<const unsigned short*>(address);
    case FLOAT16: return __half2float(*reinterpret_cast<const __half*>(address));
    case FLOAT32: return *reinterpret_cast<const float*>(address);
    default: return static_cast<float>(*reinterpret_cast<const double*>(address));
  }
}

struct Reading {
  float value;
  bool valid;
};

// The value under the centre of this pixel of the network's square.
__device__ __forceinline__ Reading sample_depth(const Depth& depth, int size, int pixel) {
  const long long row = (2ll * (pixel / size) + 1) * depth.height / (2 * size);
  const long long column = (2ll * (pixel % size) + 1) * depth.width / (2 * size);
  const float raw =
      read_depth(depth.values + row * depth.row_stride + column * depth.column_stride, depth.type);
  if (!(raw > 0 && raw <= 3.402823466e38f)) return {0, false};
  return {depth.type == UINT8 ? raw / 255 : logf(raw), true};
}

__device__ __forceinline__ Moments reduce_warp(Moments part) {
  for (int bit = 16; bit; bit /= 2) {
    part.count += __shfl_xor_sync(ALL_LANES, part.count, bit);
    part.sum += __shfl_xor_sync(ALL_LANES, part.sum, bit);
    part.squares += __shfl_xor_sync(ALL_LANES, part.squares, bit);
  }
  return part;
}

// `parts` is (frames, PARTS), and the grid is PARTS wide. With no atomics, results repeat exactly.
extern "C" __global__ void __launch_bounds__(THREADS)
    depth_moments(const __grid_constant__ Depths depths, Moments* parts, int size) {
  __shared__ Moments warps[THREADS / 32];
  Moments partial = {};
  for (int pixel = blockIdx.x * THREADS + threadIdx.x; pixel < size * size;
       pixel += PARTS * THREADS) {
    const Reading reading = sample_depth(depths.at[blockIdx.y], size, pixel);
    const double value = reading.value;
    partial.count += reading.valid, partial.sum += value, partial.squares += value * value;
  }
  partial = reduce_warp(partial);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = partial;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  partial = reduce_warp(threadIdx.x < THREADS / 32 ? warps[threadIdx.x] : Moments{});
  if (threadIdx.x == 0) parts[blockIdx.y * PARTS + blockIdx.x] = partial;
}

// `prepared` is (frames, 2, size, size).
template <class Real>
__device__ __forceinline__ void standardise(const Depths& depths, const Moments* parts,
                                            Real* prepared, int size, float min_deviation,
                                            float clip) {
  __shared__ float mean, deviation;
  if (threadIdx.x < PARTS) {
    const Moments total = reduce_warp(parts[blockIdx.y * PARTS + threadIdx.x]);
    if (threadIdx.x == 0) {
      const double count = fmax(total.count, 1.0), centre = total.sum / count;
      const float variance = static_cast<float>(total.squares / count - centre * centre);
      mean = static_cast<float>(centre);
      deviation = fmaxf(sqrtf(fmaxf(variance, 0.0f)), min_deviation);
    }
  }
  __syncthreads();
  const int area = size * size;
  Real* values = prepared + 2ll * blockIdx.y * area;
  for (int pixel = blockIdx.x * THREADS + threadIdx.x; pixel < area; pixel += gridDim.x * THREADS) {
    const Reading reading = sample_depth(depths.at[blockIdx.y], size, pixel);
    const float z_score = fminf(fmaxf((reading.value - mean) / deviation, -clip), clip);
    store(values + pixel, reading.valid ? z_score : 0.0f);
    store(values + area + pixel, reading.valid ? 1.0f : 0.0f);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    depth_float16(const __grid_constant__ Depths depths, const Moments* parts, __half* prepared,
                  int size, float min_deviation, float clip) {
  standardise(depths, parts, prepared, size, min_deviation, clip);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    depth_float32(const __grid_constant__ Depths depths, const Moments* parts, float* prepared,
                  int size, float min_deviation, float clip) {
  standardise(depths, parts, prepared, size, min_deviation, clip);
}
