// What differs between instruction sets, but for the microkernels. The library is compiled once
// for each path.
//
// A product runs on a tile (see tile.h) of rows by vectors of 32-bit lanes. Its sums stay in
// registers, beside one operand for each vector and one broadcast word. The usual tile is kRows by
// kVectors. Weights have their own, of kTileRows by kStripVectors, for a panel of kPanelRows rows:
//
//   path            registers   usual    weights  panel
//   AVX2            16          6 x 2    4 x 2    12      g++ would spill a taller one
//   AVX-VNNI        16          6 x 2    6 x 2    12
//   AVX-512 VNNI    32          6 x 4    12 x 2   12      which loads half as many levels
//   AMX             32          6 x 4    8 x 2    32      or folded, 32 x 2 in four tile registers
//   ARM sdot        32          6 x 4    4 x 4    12
//
// A path gives two products of the words in each lane, which add to a running sum:
//   dot_bytes   four levels by four signed bytes; `widen` turns its sums into 32-bit ones
//   dot_shorts  two 16-bit numbers by two others
#pragma once

#include <cstdint>
#include <cstring>

#if defined(PATH_AMX)  // which is AVX-512 VNNI wherever it does not use the tiles
#define PATH_AVX512_VNNI
#endif

#if defined(PATH_AVX512_VNNI)
#include <immintrin.h>
constexpr int kLanes = 16, kRows = 6, kVectors = 4;
#if defined(__AVX512BW__)  // the tests also compile this path for CPUs that lack it
#define WIDE_BYTES
#endif
#elif defined(PATH_AVX2) || defined(PATH_AVX_VNNI)
#include <immintrin.h>
constexpr int kLanes = 8, kRows = 6, kVectors = 2;
#else
constexpr int kLanes = 4, kRows = 6, kVectors = 4;
#endif

#if defined(PATH_AMX)
constexpr int kPanelRows = 32, kTileRows = 8, kStripVectors = 2;
#elif defined(PATH_AVX512_VNNI)
constexpr int kPanelRows = 12, kTileRows = 12, kStripVectors = 2;
#elif defined(PATH_SDOT)
constexpr int kPanelRows = 12, kTileRows = 4, kStripVectors = 4;
#elif defined(PATH_AVX2)
constexpr int kPanelRows = 12, kTileRows = 4, kStripVectors = 2;
#else
constexpr int kPanelRows = 12, kTileRows = kRows, kStripVectors = kVectors;
#endif

#if defined(PATH_AVX2)
constexpr bool kCanFold = false;  // its dot_bytes takes codes of +-1 alone
#else
constexpr bool kCanFold = true;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Chars = int8_t __attribute__((vector_size(4 * kLanes)));

#if defined(PATH_AVX2)

// Codes of +-1 cannot saturate, and 128 of them fit the 16-bit lanes. So the widening that int8
// kernels pay at every step comes once a group, and this is where ternary beats int8.
//
// The additions are assembly because compilers reorder plain ones, and then spill the sums.
inline Ints dot_bytes(Ints sums, Ints levels, Ints codes) {
  asm("vpaddw %2, %1, %0"
      : "=x"(sums)
      : "x"(sums), "x"(_mm256_maddubs_epi16(__m256i(levels), __m256i(codes))));
  return sums;
}
inline Ints widen(Ints sums) {
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}
inline Ints dot_shorts(Ints sums, Ints a, Ints b) {
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(__m256i(a), __m256i(b))));
  return sums;
}

#elif defined(PATH_AVX_VNNI)

inline Ints dot_bytes(Ints sums, Ints levels, Ints codes) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(levels), __m256i(codes)));
}
inline Ints dot_shorts(Ints sums, Ints a, Ints b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}

#elif defined(PATH_AVX512_VNNI)

inline Ints dot_bytes(Ints sums, Ints levels, Ints codes) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(levels), __m512i(codes)));
}
inline Ints dot_shorts(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

#elif defined(PATH_SDOT)

#include <arm_neon.h>
inline Ints dot_bytes(Ints sums, Ints levels, Ints codes) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(levels), int8x16_t(codes)));
}
inline Ints dot_shorts(Ints sums, Ints a, Ints b) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

#else

// Returns the signed field of `bits` bits that starts at bit `from` of each lane.
inline Ints field(Ints words, int from, int bits) {
  const int sign = 1 << (bits - 1);
  return (((words >> from) & (2 * sign - 1)) ^ sign) - sign;
}
inline Ints dot_bytes(Ints sums, Ints levels, Ints codes) {
  for (int bit = 0; bit < 32; bit += 8) sums += ((levels >> bit) & 255) * field(codes, bit, 8);
  return sums;
}
inline Ints dot_shorts(Ints sums, Ints a, Ints b) {
  return sums + field(a, 0, 16) * field(b, 0, 16) + field(a, 16, 16) * field(b, 16, 16);
}

#endif

#if !defined(PATH_AVX2)
inline Ints widen(Ints sums) { return sums; }
#endif

// What is subtracted from a level of 0 to 255 before it is stored: sdot's operands are signed.
#if defined(PATH_SDOT)
constexpr int kLevelShift = 128;
#else
constexpr int kLevelShift = 0;
#endif

// Both give `b` if either operand is NaN.
#if defined(PATH_AVX512_VNNI)
inline Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xFFFF, a, b); }
inline Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
#elif defined(PATH_AVX2) || defined(PATH_AVX_VNNI)
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#else
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
#endif

// `repeat_piece` loads 16 bytes into each piece of 16 in a vector. `look_up` returns the bytes of
// `table` at `places`, which are below 16 and count from the start of their own piece.
#if defined(PATH_AVX512_VNNI)
inline Chars repeat_piece(const void* from) {
  const __m128i piece = _mm_loadu_si128(static_cast<const __m128i*>(from));
  return Chars(_mm512_maskz_broadcast_i32x4(0xFFFF, piece));
}
inline Chars look_up(Chars table, Chars places) {
  return Chars(_mm512_shuffle_epi8(__m512i(table), __m512i(places)));
}
#elif defined(PATH_AVX2) || defined(PATH_AVX_VNNI)
inline Chars repeat_piece(const void* from) {
  return Chars(_mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}
inline Chars look_up(Chars table, Chars places) {
  return Chars(_mm256_shuffle_epi8(__m256i(table), __m256i(places)));
}
#else
inline Chars repeat_piece(const void* from) {
  Chars piece;
  std::memcpy(&piece, from, sizeof piece);
  return piece;
}
inline Chars look_up(Chars table, Chars places) {
#if defined(PATH_SDOT)
  return Chars(vqtbl1q_s8(int8x16_t(table), uint8x16_t(places)));
#else
  for (int i = 0; i < 16; ++i) places[i] = table[places[i]];
  return places;
#endif
}
#endif
