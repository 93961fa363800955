// The VNNI and AVX-512 instructions that the kernel uses, in plain C++, for a CPU with AVX2 alone.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#include "tiles.h"

// Adds to each 32-bit lane the products of its elements of type A in `a` and of type B in `b`.
template <class A, class B, class Vector>
ON_REGISTERS Vector emulated_dot(Vector sums, Vector a, Vector b) {
  typedef uint32_t Lanes __attribute__((vector_size(sizeof(Vector))));
  typedef int32_t Signed __attribute__((vector_size(sizeof(Vector))));
  constexpr int kBits = 8 * sizeof(A), kRest = 32 - kBits;
  Lanes total = Lanes(sums);
  for (int above = 0; above < 32; above += kBits) {
    const Lanes x = Lanes(a) << above, y = Lanes(b) << above;
    total += (std::is_signed_v<A> ? Lanes(Signed(x) >> kRest) : x >> kRest) *
             (std::is_signed_v<B> ? Lanes(Signed(y) >> kRest) : y >> kRest);
  }
  return Vector(total);
}

template <class Floats, class Halves>
Floats emulated_from_halves(Halves halves) {
  uint16_t bits[sizeof halves / 2];
  std::memcpy(bits, &halves, sizeof halves);
  Floats floats{};
  for (size_t i = 0; i < sizeof halves / 2; ++i) floats[i] = _cvtsh_ss(bits[i]);
  return floats;
}

#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dot<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 emulated_dot<int16_t, int16_t>
#define _mm512_dpbusd_epi32 emulated_dot<uint8_t, int8_t>
#define _mm512_dpwssd_epi32 emulated_dot<int16_t, int16_t>
#define _mm512_maskz_min_ps(all, a, b) (a < b ? a : b)
#define _mm512_maskz_max_ps(all, a, b) (a > b ? a : b)
#define _mm512_maskz_cvtph_ps(all, halves) emulated_from_halves<__m512>(halves)

inline __m512i emulated_shuffle_epi8(__m512i table, __m512i places) {
  __m256i halves[2][2];
  std::memcpy(halves[0], &table, sizeof table);
  std::memcpy(halves[1], &places, sizeof places);
  for (int i = 0; i < 2; ++i) halves[0][i] = _mm256_shuffle_epi8(halves[0][i], halves[1][i]);
  std::memcpy(&table, halves[0], sizeof table);
  return table;
}
#define _mm512_shuffle_epi8 emulated_shuffle_epi8
#define _mm512_maskz_broadcast_i32x4(all, a) \
  (__m512i{a[0], a[1], a[0], a[1], a[0], a[1], a[0], a[1]})
