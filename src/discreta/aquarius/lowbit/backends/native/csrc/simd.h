// Vectors as the compiler's own types: loads, stores, and the few functions that layers need.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "isa.h"

using Index = int64_t;
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// Picks lanes of two vectors by number.
#if defined(__clang__)
#define SHUFFLE(Type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, Type{__VA_ARGS__})
#endif

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class T = Floats>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
inline Ints truncate(Floats value) { return __builtin_convertvector(value, Ints); }

// Loads up to `count` floats, and fills the other lanes with `fill`.
inline Floats load_some(const float* from, Index count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Floats value = splat(fill);
  for (Index lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

// Stores up to `count` lanes.
template <class T, class Vector>
inline void store_some(T* to, Vector value, Index count) {
  if (count >= kLanes) return store(to, value);
  for (Index lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// Combines all lanes, by pairs that lie ever closer together.
template <int Distance = kLanes / 2, class Combine, int... Lane>
inline float fold(Floats value, Combine combine, std::integer_sequence<int, Lane...> lanes) {
  value = combine(value, SHUFFLE(Ints, value, value, (Lane ^ Distance)...));
  if constexpr (Distance > 1) return fold<Distance / 2>(value, combine, lanes);
  return value[0];
}
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
inline float sum_of(Floats v) {
  return fold(v, [](Floats a, Floats b) { return a + b; }, kEachLane);
}
inline float min_of(Floats v) {
  return fold(v, [](Floats a, Floats b) { return min(a, b); }, kEachLane);
}
inline float max_of(Floats v) {
  return fold(v, [](Floats a, Floats b) { return max(a, b); }, kEachLane);
}

// Adding this rounds a small float to a whole number, which then stands in the lowest bits.
constexpr float kRounder = 0x1.8p23f;

// Returns 2^x for x from -126 to 126: a polynomial for the fraction, times the whole power.
template <bool Precise = true>
inline Floats exp2(Floats x) {
  const Floats rounded = x + kRounder, f = x - (rounded - kRounder);
  const Floats fraction =  // relative errors of 4e-6 and 2e-3
      Precise ? 1 + f * (0.6931211f + f * (0.2402235f + f * (0.05592198f + f * 0.009666368f)))
              : 1.000443f + f * (0.7034480f + f * 0.2384289f);
  return Floats(Words(fraction) + (Words(rounded) << 23));
}

// Returns x / (1 + 2^t). The clamps drop a NaN in t, but x carries it on.
inline Floats damped(Floats x, Floats t) {
  const Floats divisor = 1 + exp2(min(max(t, splat(-126)), splat(126)));
#if defined(WIDE_BYTES)  // where a division takes as long as all the rest
  const Floats rough = _mm512_maskz_rcp14_ps(0xFFFF, divisor);
  return x * (rough * (2 - divisor * rough));
#else
  return x / divisor;
#endif
}

constexpr float kLog2E = 1.442695041f;
constexpr float kLeastSilu = -0.2785f;

inline Floats silu(Floats x) { return damped(x, x * -kLog2E); }

// In its tanh form, which is within 5e-4 of the exact one.
inline Floats gelu(Floats x) { return damped(x, x * (-2.302208f - 0.1029432f * x * x)); }

// Returns an IEEE half-precision number as a float. It must be finite.
inline float from_half(uint16_t bits) {
#if defined(__F16C__) && !defined(PATH_PORTABLE)
  return _cvtsh_ss(bits);
#else
  const uint32_t moved = uint32_t(bits & 0x8000) << 16 | uint32_t(bits & 0x7FFF) << 13;
  return load<float>(&moved) * 0x1p112f;
#endif
}

inline Floats load_halves(const uint16_t* from) {
#if defined(PATH_AVX512_VNNI)
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from));
#elif defined(PATH_AVX2) || defined(PATH_AVX_VNNI)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(PATH_SDOT)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  return Floats{from_half(from[0]), from_half(from[1]), from_half(from[2]), from_half(from[3])};
#endif
}
