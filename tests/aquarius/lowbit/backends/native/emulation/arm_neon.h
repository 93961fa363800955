// The ARM instructions that the kernel uses, for an x86 CPU. standalone.cpp checks the real ones.
#pragma once

#include "x86.h"

using int8x16_t = int8_t __attribute__((vector_size(16)));
using uint8x16_t = uint8_t __attribute__((vector_size(16)));
using int16x4_t = int16_t __attribute__((vector_size(8)));
using int16x8_t = int16_t __attribute__((vector_size(16)));
using int32x4_t = int32_t __attribute__((vector_size(16)));
using float16x4_t = int16x4_t;

inline int32x4_t vdotq_s32(int32x4_t sums, int8x16_t a, int8x16_t b) {
  return emulated_dot<int8_t, int8_t>(sums, int32x4_t(a), int32x4_t(b));
}
inline int32x4_t vdotq_laneq_s32(int32x4_t sums, int8x16_t a, int8x16_t b, int lane) {
  return vdotq_s32(sums, a, int8x16_t(int32x4_t{} + int32x4_t(b)[lane]));
}
inline int8x16_t vqtbl1q_s8(int8x16_t table, uint8x16_t places) {
  return int8x16_t(_mm_shuffle_epi8(__m128i(table), __m128i(places | uint8x16_t(places > 15))));
}
inline int16x4_t vget_low_s16(int16x8_t a) { return int16x4_t{a[0], a[1], a[2], a[3]}; }
inline int32x4_t vmull_s16(int16x4_t a, int16x4_t b) {
  return __builtin_convertvector(a, int32x4_t) * __builtin_convertvector(b, int32x4_t);
}
inline int32x4_t vmull_high_s16(int16x8_t a, int16x8_t b) {
  return int32x4_t{a[4] * b[4], a[5] * b[5], a[6] * b[6], a[7] * b[7]};
}
inline int32x4_t vpaddq_s32(int32x4_t a, int32x4_t b) {
  return int32x4_t{a[0] + a[1], a[2] + a[3], b[0] + b[1], b[2] + b[3]};
}
#define vcvt_f32_f16 emulated_from_halves<__m128>
