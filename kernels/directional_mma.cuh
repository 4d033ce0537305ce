// A warp's matrix product on tensor cores (sm_75 and later), and its CPU emulation.
#pragma once

#include "common.cuh"

// Eight FP16 channels: one 16-byte load.
union Channels {
  uint4 vector;
  unsigned pairs[4];
};

__device__ __forceinline__ float2 unpack(unsigned pair) {
  return __half22float2(*reinterpret_cast<const __half2*>(&pair));
}

// Adds the product of 16 pixels and 8 filters, over 32 channels, to FP32 sums.
//
// Lane 4g + t supplies channels 8t to 8t + 7 of pixel g (`upper`), of pixel g + 8 (`lower`) and of
// filter g. It holds the sums for filters 2t and 2t + 1: pixel g's, then pixel g + 8's. One
// instruction takes two channels from each lane. A sum does not depend on the order of its
// channels, so a lane's eight can be neighbours in memory, and no ldmatrix is needed.
__device__ __forceinline__ void multiply_add(float (&sums)[4], const Channels& upper,
                                             const Channels& lower, const Channels& filter) {
#ifdef __CUDACC__
#pragma unroll
  for (int pair = 0; pair < 4; ++pair)
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.pairs[pair]), "r"(lower.pairs[pair]), "r"(filter.pairs[pair]));
#else
  // Calls alternate between two tables, so that one barrier per call is enough.
  __shared__ Channels tables[2][1024][3];
  __shared__ unsigned call_counts[1024];
  const auto table = tables[call_counts[threadIdx.x]++ % 2];
  table[threadIdx.x][0] = upper, table[threadIdx.x][1] = lower, table[threadIdx.x][2] = filter;
  __syncwarp();
  const auto lanes = table + threadIdx.x / 32 * 32;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int sum = 0; sum < 4; ++sum)
    for (int source = 0; source < 4; ++source)
      for (int pair = 0; pair < 4; ++pair) {
        const float2 a = unpack(lanes[4 * g + source][sum / 2].pairs[pair]);
        const float2 b = unpack(lanes[4 * (2 * t + sum % 2) + source][2].pairs[pair]);
        sums[sum] += a.x * b.x + a.y * b.y;
      }
#endif
}
