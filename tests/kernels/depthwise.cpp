#include "depthwise.cu"

#include "driver.h"

// With inputs, weights and bias all 1, an output counts the taps inside the picture, plus 1.
void check(int side, int stride, int height, int width, int octets) {
  constexpr int BATCH = 2;
  constexpr unsigned ONES = 0x3c003c00;
  const int rows = blocks(height, stride), columns = blocks(width, stride);
  const std::vector<uint4> input(BATCH * height * width * octets, {ONES, ONES, ONES, ONES});
  const std::vector<uint4> weights((side * side + 1) * octets, input[0]);
  std::vector<uint4> output(BATCH * rows * columns * octets);
  cuda_on_cpu::launch(side == 3 ? depthwise_3 : depthwise_5, {blocks(output.size(), 128)}, {128}, 0,
                      input.data(), weights.data(), output.data(),
                      Depthwise{BATCH, height, width, octets, stride, rows, columns, false, 0});

  const auto inside = [&](int index, int length) {
    return min(index * stride + side / 2, length - 1) - max(index * stride - side / 2, 0) + 1;
  };
  for (size_t index = 0; index < 8 * output.size(); ++index) {
    const int pixel = index / (8 * octets);
    const int taps = inside(pixel / columns % rows, height) * inside(pixel % columns, width);
    CHECK(to_float(reinterpret_cast<const __half*>(output.data())[index]) == taps + 1);
  }
}

int main() {
  for (const int side : {3, 5})
    for (const int stride : {1, 2})
      for (const int height : {1, 2, 7})
        for (const int width : {1, 4, 9}) check(side, stride, height, width, 1 + width % 3);
}
