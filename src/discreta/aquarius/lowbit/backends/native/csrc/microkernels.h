// The innermost loops: a panel of weights times a strip of columns, over one block of depths.
//
// A strip has one word of four levels for each column, for one step of four depths after another.
#pragma once

#include "panel.h"
#include "tile.h"

#if defined(PATH_AMX)
#include "amx.h"
#endif

constexpr Index kStripColumns = kLanes * kStripVectors;
constexpr Index kStripStep = 4 * kStripColumns;
constexpr Index kColumnBlock = kLanes == 16 ? 256 : 192;  // by the size of the second-level cache
constexpr Index kSumsStride = kColumnBlock + 16;

// Each microkernel adds to `sums` [slots, kSumsStride], or with IsFirst sets them. It covers the
// first `Vectors` vectors of the strip, and makes a request of `ahead` for about every 64 depths.
struct Operands {
  const Panel& panel;
  const uint8_t* strip;
  Index slots, length, span;
  float* sums;  // 32-bit integers, if the panel is folded
};
using Microkernel = void (*)(const Operands&, Lookahead& ahead);

// The exact product, on any path: each span's integer sum is multiplied by its own scale.
template <bool IsFirst, int Vectors>
struct Exact {
  static void multiply(const Operands& operands, Lookahead& ahead) {
    const auto [panel, strip, slots, length, span, sums] = operands;
    for (Index at = 0, number = 0; at < length; at += span, ++number) {
      for_tiles<Ints, Vectors>(slots, [&, span = span](Index slot, auto tile) {
        using Shape = decltype(tile);
        ahead.request();
        (IsFirst && !at
             ? add_span<Shape, true>
             : add_span<Shape, false>)(operands.strip + at * kStripColumns,
                                       operands.panel.codes() + slot * Panel::kRowBytes + at,
                                       operands.panel.scales() + slot * Panel::kMostSpans + number,
                                       span, operands.sums + slot * kSumsStride);
      });
    }
  }

  // Inside the loop over the spans, the compiler would run out of registers.
  template <class Shape, bool Sets>
  __attribute__((noinline)) static void add_span(const uint8_t* levels, const int8_t* codes,
                                                 const float* scales, Index span, float* sums) {
    Shape tile;
    tile.template multiply<dot_bytes, true>(levels, codes, Panel::kRowBytes, span / 4, kStripStep);
    tile.each([&](int row, int column, Ints sum) {
      float* to = sums + row * kSumsStride + column;
      const Floats term = to_floats(widen(sum)) * scales[row * Panel::kMostSpans];
      store(to, Sets ? term : load(to) + term);
    });
  }
};

// The folded product: the whole block adds up in 32-bit integers.
#if defined(PATH_AMX)

// Tiles 0 to 3 are 2 x 2 sums, 4 and 5 the weights, and 6 and 7 the levels. The weights stay in the
// first-level cache, and the levels stream past them from the second.
template <bool IsFirst, int Vectors>
struct Folded {
  static constexpr Index kStride = sizeof(float) * kSumsStride, kLower = 16 * kSumsStride;
  static constexpr bool kIsWide = Vectors == 2;

  static void multiply(const Operands& operands, Lookahead& lookahead) {
    const int8_t* codes = operands.panel.codes();
    const uint8_t* strip = operands.strip;
    const Index length = operands.length;
    float* sums = operands.sums;
    Lookahead ahead = lookahead;
    start<0>(sums);
    if (kIsWide) start<1>(sums + 16);
    start<2>(sums + kLower);
    if (kIsWide) start<3>(sums + kLower + 16);
    for (Index at = 0; at < length; at += 64, strip += 16 * kStripStep) {
      tile_stream<6>(strip, kStripStep);
      tile_load<4>(codes + at, Panel::kRowBytes);
      tile_dot_bytes<0, 4, 6>();
      tile_load<5>(codes + at + 16 * Panel::kRowBytes, Panel::kRowBytes);
      tile_dot_bytes<2, 5, 6>();
      if (kIsWide) {
        tile_stream<7>(strip + 64, kStripStep);
        tile_dot_bytes<1, 4, 7>();
        tile_dot_bytes<3, 5, 7>();
      }
      ahead.request();
    }
    tile_store<0>(sums, kStride);
    tile_store<2>(sums + kLower, kStride);
    if (kIsWide) tile_store<1>(sums + 16, kStride);
    if (kIsWide) tile_store<3>(sums + kLower + 16, kStride);
    lookahead = ahead;
  }

  template <int T>
  static void start(const float* sums) {
    IsFirst ? tile_zero<T>() : tile_stream<T>(sums, kStride);
  }
};

#else

template <bool IsFirst, int Vectors>
struct Folded {
  // One vector of columns needs more rows, to keep as many products in flight.
  static constexpr int kHeight = Vectors == 1 ? kPanelRows : kFoldedRows;

  static void multiply(const Operands& operands, Lookahead& lookahead) {
    const Index length = operands.length;
    Lookahead ahead = lookahead;
    for (Index slot = 0; slot < operands.slots; slot += kHeight) {
      const int8_t* codes = operands.panel.codes() + slot * Panel::kRowBytes;
      const uint8_t* strip = operands.strip;
      Tile<Ints, kHeight, Vectors> tile;
      for (Index at = 0; at < length; at += 16, strip += 4 * kStripStep) {
        if (at % 64 == 0) ahead.request();
        sixteen_depths(tile, codes + at, strip);
      }
      float* sums = operands.sums + slot * kSumsStride;
      tile.each([&](int row, int column, Ints sum) {
        float* to = sums + row * kSumsStride + column;
        store(to, IsFirst ? sum : load<Ints>(to) + sum);
      });
    }
    lookahead = ahead;
  }

  __attribute__((always_inline)) static void sixteen_depths(Tile<Ints, kHeight, Vectors>& tile,
                                                            const int8_t* codes,
                                                            const uint8_t* strip) {
#if defined(PATH_SDOT)
    // sdot picks one word of a register, so one load serves four steps of a row.
    int8x16_t levels[4][Vectors];
#pragma GCC unroll 16
    for (int i = 0; i < 4 * Vectors; ++i)
      levels[i % 4][i / 4] = load<int8x16_t>(strip + i % 4 * kStripStep + i / 4 * kVectorBytes);
#pragma GCC unroll 16
    for (int i = 0; i < kHeight * Vectors; ++i) {
      const int row = i % kHeight, v = i / kHeight;
      const int8x16_t words = load<int8x16_t>(codes + row * Panel::kRowBytes);
      int32x4_t sum = int32x4_t(tile.sums[row][v]);
      sum = vdotq_laneq_s32(sum, levels[0][v], words, 0);
      sum = vdotq_laneq_s32(sum, levels[1][v], words, 1);
      sum = vdotq_laneq_s32(sum, levels[2][v], words, 2);
      tile.sums[row][v] = Ints(vdotq_laneq_s32(sum, levels[3][v], words, 3));
    }
#else
    tile.template multiply<dot_bytes, true>(strip, codes, Panel::kRowBytes, 4, kStripStep);
#endif
  }
};

#endif

// The deepest layers have few pixels, so a strip may fill only one vector.
template <template <bool, int> class Kind>
Microkernel microkernel(bool is_first, Index columns) {
  if (columns <= kLanes) return is_first ? Kind<true, 1>::multiply : Kind<false, 1>::multiply;
  return is_first ? Kind<true, kStripVectors>::multiply : Kind<false, kStripVectors>::multiply;
}
