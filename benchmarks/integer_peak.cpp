// Prints how many 8-bit products a second one core can start, with no loads and no dependencies.
#include <chrono>
#include <cstdio>

#if defined(PATH_AMX)
#include <sys/syscall.h>
#include <unistd.h>

#include "amx.h"
#endif

#if defined(PATH_AMX)
#define PRODUCT(n) "tdpbsud %%tmm6, %%tmm7, %%tmm" #n ";"
constexpr double kProducts = 16 * 16 * 64;
#elif defined(PATH_AVX512_VNNI)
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
#define SIX(a, b, c, d, e, f) PRODUCT(a) PRODUCT(b) PRODUCT(c) PRODUCT(d) PRODUCT(e) PRODUCT(f)

int main() {
#if defined(PATH_AMX)
  if (syscall(SYS_arch_prctl, 0x1023, 18)) return 1;  // asks Linux for the tiles
  const Tiles tiles;
#define TWELVE SIX(0, 1, 2, 3, 4, 5) SIX(0, 1, 2, 3, 4, 5)
  constexpr long kRounds = 6'000'000;
#else
#define TWELVE SIX(0, 1, 2, 3, 4, 5) SIX(6, 7, 8, 9, 10, 11)
  constexpr long kRounds = 200'000'000;
#endif
  const auto start = std::chrono::steady_clock::now();
  for (long i = 0; i < kRounds; ++i) asm volatile(TWELVE:::);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  std::printf("%g\n", kRounds * 12 * kProducts / took.count());
}
