// Prints how many 8-bit products a second one core can start, with no loads and no dependencies.
#include <chrono>
#include <cstdio>

#if defined(PATH_AVX512_VNNI)
#define PRODUCT(n) "vpdpbusd %%zmm14, %%zmm15, %%zmm" #n ";"
constexpr double kProducts = 64;
#elif defined(PATH_AVX_VNNI)
#define PRODUCT(n) "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm" #n ";"
constexpr double kProducts = 32;
#elif defined(PATH_AVX2)
#define PRODUCT(n) "vpmaddubsw %%ymm14, %%ymm15, %%ymm" #n ";"
constexpr double kProducts = 32;
#else
#define PRODUCT(n) "sdot v" #n ".4s, v14.16b, v15.16b;"
constexpr double kProducts = 16;
#endif
#define FOUR(a, b, c, d) PRODUCT(a) PRODUCT(b) PRODUCT(c) PRODUCT(d)

int main() {
  constexpr long kRounds = 200'000'000;
  const auto start = std::chrono::steady_clock::now();
  for (long i = 0; i < kRounds; ++i)
    asm volatile(FOUR(0, 1, 2, 3) FOUR(4, 5, 6, 7) FOUR(8, 9, 10, 11):::);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  std::printf("%g\n", kRounds * 12 * kProducts / took.count());
}
