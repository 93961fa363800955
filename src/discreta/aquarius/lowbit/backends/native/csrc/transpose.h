// Turning a square of kLanes vectors, for data whose channels are adjacent in memory.
#pragma once

#include <utility>

#include "simd.h"

// Returns the lanes of `a` and `b` in turn, from lane `From` on.
template <int From, class Vector, int... Lane>
inline Vector zip(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  return SHUFFLE(Ints, a, b, (From + Lane / 2 + Lane % 2 * kLanes)...);
}

template <class Vector>
__attribute__((always_inline)) inline void transpose(Vector (&rows)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vector zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kHalf], lanes);
      zipped[2 * i + 1] = zip<kHalf>(rows[i], rows[i + kHalf], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}
