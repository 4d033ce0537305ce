// What every kernel shares. NVRTC has no C++ library, so kernels include nothing else.
#pragma once

#include <cuda_fp16.h>

// The launch's dynamic shared memory, 16-byte aligned. A macro, so that a CPU can provide it too.
#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(type, name)                               \
  extern __shared__ __align__(16) unsigned char name##_bytes[]; \
  type* const name = reinterpret_cast<type*>(name##_bytes)
#endif

#define ALL_LANES 0xffffffffu

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(__half value) { return __half2float(value); }

__device__ __forceinline__ void store(float* target, float value) { *target = value; }
__device__ __forceinline__ void store(__half* target, float value) {
  *target = __float2half(value);
}
