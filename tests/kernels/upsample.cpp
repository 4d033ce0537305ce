#include "upsample.cu"

#include "driver.h"

int main() {
  for (const int size : {1, 3, 8}) {
    const int count = size * size;
    const std::vector<float> singles(count, 0.4f);
    const std::vector<__half> halves(count, __float2half(0.4f));
    std::vector<unsigned char> coarse(count), from_halves(count);
    cuda_on_cpu::launch(quantise_float32, {blocks(count, 7)}, {7}, 0, singles.data(), coarse.data(),
                        count);
    cuda_on_cpu::launch(quantise_float16, {blocks(count, 7)}, {7}, 0, halves.data(),
                        from_halves.data(), count);
    CHECK(coarse == from_halves);

    for (const int height : {1, 2, 5, 37, 70})
      for (const int width : {1, 3, 4, 6, 128, 131}) {
        std::vector<unsigned char> map(height * width);
        unsigned char pixel = 0;
        const Maps maps = {{{coarse.data(), map.data(), height, width}, {coarse.data(), &pixel, 1, 1}}};
        const unsigned tile_count = blocks(width, 32 * PATCH) * blocks(height, 8 * PATCH);
        cuda_on_cpu::launch(upsample, {tile_count, 2}, {32, 8}, 0, maps, size);
        CHECK(pixel == 102);
        for (const unsigned char level : map) CHECK(level == 102);
      }
  }
}
