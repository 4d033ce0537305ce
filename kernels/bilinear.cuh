// Bilinear sampling of bytes with half-pixel centres, in the fixed point of OpenCV's resize, so
// that the kernels round as saledge/media/resize.py does.
#pragma once

#include "common.cuh"

constexpr unsigned UNIT_WEIGHT = 2048;

// Two neighbours along one axis, and the second one's weight, out of UNIT_WEIGHT.
struct Tap {
  int first, second;
  unsigned weight;
};

// Where sample `index` of `count` falls among `length` pixels.
__device__ __forceinline__ Tap compute_tap(int index, int count, int length) {
  const float numerator = fmaf(2 * index + 1, length, -count), denominator = 2 * count;
  // One Newton step makes a fast division exact, at a fraction of the cost of `/`.
  const float inverse = __fdividef(1, denominator), estimate = numerator * inverse;
  const float position = fmaf(fmaf(-estimate, denominator, numerator), inverse, estimate);
  const float floored = floorf(position);
  const int first = static_cast<int>(floored);
  return {min(max(first, 0), length - 1), min(first + 1, length - 1),
          static_cast<unsigned>(__float2int_rn((position - floored) * UNIT_WEIGHT))};
}

// The first pass, along a row whose pixels lie `step` bytes apart: UNIT_WEIGHT times a byte.
template <class Offset>
__device__ __forceinline__ unsigned blend_columns(const unsigned char* row, Offset step,
                                                  Tap column) {
  return __ldg(row + column.first * step) * (UNIT_WEIGHT - column.weight) +
         __ldg(row + column.second * step) * column.weight;
}

// The second pass, over two sums that are each UNIT_WEIGHT times a byte.
__device__ __forceinline__ unsigned blend_rows(unsigned top, unsigned bottom, unsigned weight) {
  return (((top >> 4) * (UNIT_WEIGHT - weight) >> 16) + ((bottom >> 4) * weight >> 16) + 2) >> 2;
}

// One sample between two rows whose pixels lie `step` bytes apart.
template <class Offset>
__device__ __forceinline__ unsigned sample_rows(const unsigned char* top,
                                                const unsigned char* bottom, Offset step,
                                                Tap column, unsigned row_weight) {
  return blend_rows(blend_columns(top, step, column), blend_columns(bottom, step, column),
                    row_weight);
}
