// Checks what a path's own instructions give against scalar arithmetic. It needs no Python, so it
// runs under qemu.
#include <cstdio>
#include <random>

#include "simd.h"

int main() {
  std::mt19937 random(0);
  int wrong = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    int levels[4 * kLanes];
    uint8_t stored[4 * kLanes];
    int8_t codes[4 * kLanes];
    int16_t a[2 * kLanes], b[2 * kLanes];
    uint16_t halves[kLanes];
    for (int i = 0; i < 4 * kLanes; ++i) {
      stored[i] = uint8_t(levels[i] = int(random() % 256) - kLevelShift);
      codes[i] = int8_t(int(random() % 3) - 1);
      a[i / 2] = int16_t(int(random() % 64001) - 32000),
            b[i / 2] = int16_t(int(random() % 64001) - 32000);
      halves[i / 4] = uint16_t(random() & 0xBFFF);  // never infinite
    }
    const Ints bytes = widen(dot_bytes(Ints{}, load<Ints>(stored), load<Ints>(codes)));
    const Ints shorts = dot_shorts(Ints{} + 7, load<Ints>(a), load<Ints>(b));
    const Floats floats = load_halves(halves);
    for (int lane = 0; lane < kLanes; ++lane) {
      int sum = 0;
      for (int i = 4 * lane; i < 4 * lane + 4; ++i) sum += levels[i] * codes[i];
      wrong += bytes[lane] != sum;
      wrong += shorts[lane] != 7 + a[2 * lane] * b[2 * lane] + a[2 * lane + 1] * b[2 * lane + 1];
      wrong += floats[lane] != from_half(halves[lane]);
    }
  }
  std::printf("%d of %d results are wrong\n", wrong, 3000 * kLanes);
  return wrong != 0;
}
