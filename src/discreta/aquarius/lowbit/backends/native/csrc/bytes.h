// Moving bytes about within vectors. All paths share this, so that an emulated path tests it too.
#pragma once

#include <utility>

#include "simd.h"

constexpr Index kVectorBytes = 4 * kLanes;
using Halves = int16_t __attribute__((vector_size(kVectorBytes)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));

// A CPU shuffles cheaply within each piece of 16 bytes, and at a cost across them.
constexpr int kPieces = kVectorBytes / 16;

// Returns the lowest byte of each lane.
inline LaneBytes narrow(Ints words) {
#if defined(WIDE_BYTES)  // compilers make a long job of the plain form
  return LaneBytes(_mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(words)));
#elif defined(PATH_AVX2) || defined(PATH_AVX_VNNI)
  const __m256i low = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0C080400));
  const __m128i both =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  return load<LaneBytes>(&both);
#else
  return __builtin_convertvector(words, LaneBytes);
#endif
}

// Returns the vector whose lanes are `value(lane)`.
template <class Value, int... Lane>
constexpr Ints by_lane(Value value, std::integer_sequence<int, Lane...>) {
  return Ints{value(Lane)...};
}

// Returns, in each piece, the elements of that piece's low or high half in `a` and `b`, in turn.
template <bool High, class Vector, int... I>
inline Vector zip_pieces(Vector a, Vector b, std::integer_sequence<int, I...>) {
  constexpr int kAll = sizeof...(I), kPiece = kAll / kPieces;
  return SHUFFLE(Vector, a, b,
                 (I / kPiece * kPiece + High * kPiece / 2 + I % kPiece / 2 + I % 2 * kAll)...);
}

// Deals the words out to the pieces in turn.
template <int... Lane>
inline Chars deal(Chars x, std::integer_sequence<int, Lane...>) {
  return Chars(SHUFFLE(Ints, Ints(x), Ints(x), (Lane % 4 * kPieces + Lane / 4)...));
}

// Turns four lines a, b, c and d into a[0] b[0] c[0] d[0] a[1] b[1] and so on.
__attribute__((always_inline)) inline void interleave(Chars (&lines)[4]) {
  constexpr auto bytes = std::make_integer_sequence<int, kVectorBytes>();
  constexpr auto halves = std::make_integer_sequence<int, kVectorBytes / 2>();
  const Chars a = deal(lines[0], kEachLane), b = deal(lines[1], kEachLane);
  const Chars c = deal(lines[2], kEachLane), d = deal(lines[3], kEachLane);
  const Halves ab[] = {Halves(zip_pieces<0>(a, b, bytes)), Halves(zip_pieces<1>(a, b, bytes))};
  const Halves cd[] = {Halves(zip_pieces<0>(c, d, bytes)), Halves(zip_pieces<1>(c, d, bytes))};
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    lines[2 * half] = Chars(zip_pieces<0>(ab[half], cd[half], halves));
    lines[2 * half + 1] = Chars(zip_pieces<1>(ab[half], cd[half], halves));
  }
}
