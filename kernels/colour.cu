// Frames in any pixel format -> the network's normalised R, G, B, S, V, L planes, in one pass.
// The equivalent of media.frame.prepare_image followed by models.colour.ColourCues.
// One thread computes one output pixel; blockIdx.z is the frame.
#include "bilinear.cuh"

// In the order of media.pixel_formats.PIXEL_FORMATS.
enum Format : int { BGR, RGB, BGRA, RGBA, GRAY, NV12, I420, YUYV, UYVY };

// An array in OpenCV's shape for its format. Strides are in bytes, of either sign or zero.
struct Frame {
  const unsigned char* pixels;
  long long row_stride, column_stride, channel_stride;
  int height, width;
  Format format;
  int samples;  // along each side of an output pixel: 1, 2, 4, 8 or 16
  float yuv_to_rgb[3][4];
};

// It is passed by value, which saves an upload, and so must stay under 4 KiB.
struct Frames {
  Frame at[32];
};

struct CueMaths {
  float luma[3], scale[6], shift[6];
};

// Three channels in ten bits each, so that one addition sums all three, for up to four values.
using Triple = unsigned;
constexpr Triple TRIPLE_ONES = 1 | 1 << 10 | 1 << 20;

__device__ __forceinline__ Triple pack_triple(unsigned a, unsigned b, unsigned c) {
  return a | b << 10 | c << 20;
}

// The first three channels of an array with any strides. Grey has a channel stride of 0.
struct ByteSampler {
  static constexpr int IN_FLIGHT = 1;  // samples, of which more would spill registers
  const Frame& frame;
  int side;

  __device__ __forceinline__ Triple operator()(int x, int y) const {
    const Tap column = compute_tap(x, side, frame.width);
    const Tap row = compute_tap(y, side, frame.height);
    const auto channel = [&](int index) {
      const unsigned char* plane = frame.pixels + index * frame.channel_stride;
      return sample_rows(plane + row.first * frame.row_stride,
                         plane + row.second * frame.row_stride, frame.column_stride, column,
                         row.weight);
    };
    return pack_triple(channel(0), channel(1), channel(2));
  }
};

// The same for dense rows of whole, aligned words, as video has, with under half of the loads.
template <int BYTES>
struct WordSampler {
  static constexpr int IN_FLIGHT = 4;
  const Frame& frame;
  int side;

  static __device__ __forceinline__ bool supports(const Frame& frame) {
    const long long address_bits =
        reinterpret_cast<long long>(frame.pixels) | frame.row_stride | frame.width * BYTES;
    return frame.column_stride == BYTES && frame.channel_stride == 1 && frame.width > 1 &&
           address_bits % 4 == 0;
  }

  // The pixel at `left` and the next one, interleaved: a a b b in one word, and c c in the other.
  __device__ __forceinline__ uint2 load_pixel_pair(int row, int left) const {
    const unsigned offset = left * BYTES, shift = offset % 4 * 8;
    const unsigned* words =
        reinterpret_cast<const unsigned*>(frame.pixels + row * frame.row_stride) + offset / 4;
    const unsigned first = __ldg(words), second = __ldg(words + 1);
    if (BYTES == 4) return {__byte_perm(first, second, 0x5140), __byte_perm(first, second, 0x62)};
    const unsigned third = shift == 24 ? __ldg(words + 2) : 0;
    const unsigned low = __funnelshift_r(first, second, shift);
    const unsigned high = __funnelshift_r(second, third, shift);
    return {__byte_perm(low, high, 0x4130), __byte_perm(low, high, 0x52)};
  }

  __device__ __forceinline__ Triple operator()(int x, int y) const {
    const Tap column = compute_tap(x, side, frame.width);
    const Tap row = compute_tap(y, side, frame.height);
    // At either border both taps are one pixel, so the pair moves inward and the weight outward.
    const int left = min(column.first, frame.width - 2);
    const unsigned right =
        column.second == left ? 0 : column.first == left ? column.weight : UNIT_WEIGHT;
    const unsigned weights = (UNIT_WEIGHT - right) | right << 16;
    const uint2 top = load_pixel_pair(row.first, left), bottom = load_pixel_pair(row.second, left);
    return pack_triple(
        blend_rows(__dp2a_lo(weights, top.x, 0u), __dp2a_lo(weights, bottom.x, 0u), row.weight),
        blend_rows(__dp2a_hi(weights, top.x, 0u), __dp2a_hi(weights, bottom.x, 0u), row.weight),
        blend_rows(__dp2a_lo(weights, top.y, 0u), __dp2a_lo(weights, bottom.y, 0u), row.weight));
  }
};

// Y, U and V, each resampled from its own plane.
struct YuvSampler {
  static constexpr int IN_FLIGHT = 1;
  const Frame& frame;
  int side;

  // The start of a row of U (component 0) or V (component 1).
  __device__ __forceinline__ const unsigned char* get_chroma_row(int component, int row) const {
    int column = component;
    if (frame.format == I420) {  // Two rows of chroma share one row of the array.
      const int half_row = component * (frame.height / 2) + row;
      row = half_row >> 1, column = (half_row & 1) * (frame.width / 2);
    }
    if (frame.format <= I420) row += frame.height;
    return frame.pixels + row * frame.row_stride + column * frame.column_stride +
           (frame.format == YUYV ? frame.channel_stride : 0);
  }

  __device__ __forceinline__ Triple operator()(int x, int y) const {
    const unsigned char* plane = frame.pixels + (frame.format == UYVY ? frame.channel_stride : 0);
    const Tap luma_row = compute_tap(y, side, frame.height);
    const unsigned luma = sample_rows(
        plane + luma_row.first * frame.row_stride, plane + luma_row.second * frame.row_stride,
        frame.column_stride, compute_tap(x, side, frame.width), luma_row.weight);

    const Tap column = compute_tap(x, side, frame.width / 2);
    const Tap row = compute_tap(y, side, frame.format <= I420 ? frame.height / 2 : frame.height);
    const long long step = frame.column_stride * (frame.format == I420 ? 1 : 2);
    const auto chroma = [&](int component) {
      return sample_rows(get_chroma_row(component, row.first),
                         get_chroma_row(component, row.second), step, column, row.weight);
    };
    return pack_triple(luma, chroma(0), chroma(1));
  }
};

__device__ __forceinline__ Triple average_four(Triple sum) {
  return (sum + 2 * TRIPLE_ONES) >> 2 & 255 * TRIPLE_ONES;
}

// Bits 0, 2 and 4: a coordinate along a Z curve.
__device__ __forceinline__ int extract_even_bits(int bits) {
  return (bits & 1) | (bits >> 1 & 2) | (bits >> 2 & 4);
}

// The mean of an output pixel's samples, rounded after each halving, as the resize rule has it.
// Its 2 x 2 squares are visited along a Z curve, on which every four in a row make a larger square.
template <class Sampler>
__device__ __forceinline__ Triple resample(const Frame& frame, int size, int x, int y) {
  const Sampler sample{frame, size * frame.samples};
  if (frame.samples == 1) return sample(x, y);
  Triple mean = 0, sums[3] = {};
#pragma unroll 1
  for (int square = 0; 4 * square < frame.samples * frame.samples; ++square) {
    const int left = x * frame.samples + 2 * extract_even_bits(square);
    const int top = y * frame.samples + 2 * extract_even_bits(square >> 1);
    Triple sum = 0;
#pragma unroll Sampler::IN_FLIGHT
    for (int corner = 0; corner < 4; ++corner)
      sum += sample(left + (corner & 1), top + (corner >> 1));
    mean = average_four(sum);
#pragma unroll
    for (int level = 0; level < 3; ++level) {
      sums[level] += mean;
      if ((square >> 2 * level & 3) != 3) break;
      mean = average_four(sums[level]), sums[level] = 0;
    }
  }
  return mean;
}

struct Rgb {
  float red, green, blue;
};

__device__ __forceinline__ Rgb sample_rgb(const Frame& frame, int size, int x, int y) {
  const Triple bytes = frame.format >= NV12 ? resample<YuvSampler>(frame, size, x, y)
                       : WordSampler<3>::supports(frame)
                           ? resample<WordSampler<3>>(frame, size, x, y)
                       : WordSampler<4>::supports(frame) && frame.format >= BGRA
                           ? resample<WordSampler<4>>(frame, size, x, y)
                           : resample<ByteSampler>(frame, size, x, y);
  const float a = bytes & 255, b = bytes >> 10 & 255, c = bytes >> 20;
  if (frame.format == BGR || frame.format == BGRA) return {c, b, a};
  if (frame.format < NV12) return {a, b, c};
  const auto mix = [&](const float* row) {
    return fminf(fmaxf(rintf(row[0] * a + row[1] * b + row[2] * c + row[3]), 0.0f), 255.0f);
  };
  return {mix(frame.yuv_to_rgb[0]), mix(frame.yuv_to_rgb[1]), mix(frame.yuv_to_rgb[2])};
}

// `cues` is (frames, 6, size, size).
template <class Real>
__device__ __forceinline__ void write_cues(const Frames& frames, const CueMaths& maths, Real* cues,
                                           int size) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= size || y >= size) return;
  const auto [red, green, blue] = sample_rgb(frames.at[blockIdx.z], size, x, y);
  const float value = fmaxf(fmaxf(red, green), blue), minimum = fminf(fminf(red, green), blue);
  const float saturation = __fdividef(value - minimum, fmaxf(value, 1.0f));
  const float luma = maths.luma[0] * red + maths.luma[1] * green + maths.luma[2] * blue;
  const float planes[6] = {red, green, blue, saturation, value, luma};
  Real* first = cues + (6ll * blockIdx.z * size + y) * size + x;
#pragma unroll
  for (int plane = 0; plane < 6; ++plane)
    store(first + plane * size * size, planes[plane] * maths.scale[plane] + maths.shift[plane]);
}

extern "C" __global__ void __launch_bounds__(256, 4)
    colour_float16(const __grid_constant__ Frames frames, const CueMaths maths, __half* cues,
                   int size) {
  write_cues(frames, maths, cues, size);
}

extern "C" __global__ void __launch_bounds__(256, 4)
    colour_float32(const __grid_constant__ Frames frames, const CueMaths maths, float* cues,
                   int size) {
  write_cues(frames, maths, cues, size);
}
