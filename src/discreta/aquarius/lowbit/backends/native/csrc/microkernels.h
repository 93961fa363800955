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

// A microkernel adds to `sums`, or sets them. It covers the first `Vectors` vectors of the strip,
// and makes a request of the lookahead for about every 64 depths.
struct Operands {
  const Panel& panel;
  const uint8_t* strip;
  Index slots, length, span;
  float* sums;  // [kPanelRows, kSumsStride]; 32-bit integers, if the panel is folded
  bool sets;
};
using Microkernel = void (*)(const Operands&, Lookahead&);

// Multiplies a tile's rows, which start at `codes`, with four steps of a strip.
template <int Rows, int Vectors>
__attribute__((always_inline)) inline void add_sixteen_depths(Tile<Ints, Rows, Vectors>& tile,
                                                              const int8_t* codes,
                                                              const uint8_t* strip) {
#if defined(PATH_SDOT)
  // sdot picks one word of a register, so one load serves four steps of a row.
  int8x16_t words[Rows];
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) words[row] = load<int8x16_t>(codes + row * Panel::kRowBytes);
  auto step = [&](auto lane) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const int8x16_t levels = load<int8x16_t>(strip + lane * kStripStep + v * kVectorBytes);
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        Ints& sum = tile.sums[row][v];
        sum = Ints(vdotq_laneq_s32(int32x4_t(sum), levels, words[row], decltype(lane)::value));
      }
    }
  };
  step(std::integral_constant<int, 0>());
  step(std::integral_constant<int, 1>());
  step(std::integral_constant<int, 2>());
  step(std::integral_constant<int, 3>());
#else
  tile.template multiply<dot_bytes, true>(strip, codes, Panel::kRowBytes, 4, kStripStep);
#endif
}

// Adds term(row, integer sums) to `sums` for each vector of a tile, or sets them to it.
template <class Shape, class Term>
__attribute__((always_inline)) inline void collect(const Shape& tile, float* sums, bool sets,
                                                   Term term) {
  // Zeros to add to cost less than a branch, after which g++ would spill the tile.
  alignas(64) static float zeros[kPanelRows * kSumsStride];
  const float* before = sets ? zeros : sums;
  tile.each([&](int row, int column, Ints sum) {
    const Index at = row * kSumsStride + column;
    store(sums + at, load<decltype(term(row, sum))>(before + at) + term(row, sum));
  });
}

// The exact product, on any path: each span's integer sum is multiplied by its own scale.
template <int Height, int Vectors>
void multiply_exact(const Operands& operands, Lookahead& lookahead) {
  const auto [panel, strip, slots, length, span, sums, sets] = operands;
  Lookahead ahead = lookahead;
  for (Index at = 0, number = 0; at < length; at += span, ++number) {
    for (Index slot = 0; slot < slots; slot += Height) {
      ahead.request();
      Tile<Ints, Height, Vectors> tile;
      for (Index depth = at; depth < at + span; depth += 16)
        add_sixteen_depths(tile, panel.codes(slot) + depth, strip + depth * kStripColumns);
      const float* scales = panel.scales(slot) + number;
      collect(tile, sums + slot * kSumsStride, sets && !at, [=](int row, Ints sum) {
        return to_floats(widen(sum)) * scales[row * Panel::kMostSpans];
      });
    }
  }
  lookahead = ahead;
}

// The folded product: the whole block adds up in 32-bit integers.
#if defined(PATH_AMX)

// Tiles 0 to 3 are 2 x 2 sums, 4 and 5 the weights, and 6 and 7 the levels. The weights stay in the
// first-level cache, and the levels stream past them from the second.
template <int Height, int Vectors>
void multiply_folded(const Operands& operands, Lookahead& lookahead) {
  constexpr Index kStride = sizeof(float) * kSumsStride, kLower = 16 * kSumsStride;
  constexpr bool kIsWide = Vectors == 2;
  const auto [panel, strip, slots, length, span, sums, sets] = operands;
  Lookahead ahead = lookahead;
  sets ? tile_zero<0>() : tile_stream<0>(sums, kStride);
  sets ? tile_zero<2>() : tile_stream<2>(sums + kLower, kStride);
  if (kIsWide) sets ? tile_zero<1>() : tile_stream<1>(sums + 16, kStride);
  if (kIsWide) sets ? tile_zero<3>() : tile_stream<3>(sums + kLower + 16, kStride);
  for (Index at = 0; at < length; at += 64) {
    tile_stream<6>(strip + at * kStripColumns, kStripStep);
    tile_load<4>(panel.codes(0) + at, Panel::kRowBytes);
    tile_dot_bytes<0, 4, 6>();
    tile_load<5>(panel.codes(16) + at, Panel::kRowBytes);
    tile_dot_bytes<2, 5, 6>();
    if (kIsWide) {
      tile_stream<7>(strip + at * kStripColumns + 64, kStripStep);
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

#else

template <int Height, int Vectors>
void multiply_folded(const Operands& operands, Lookahead& lookahead) {
  const auto [panel, strip, slots, length, span, sums, sets] = operands;
  Lookahead ahead = lookahead;
  for (Index slot = 0; slot < slots; slot += Height) {
    Tile<Ints, Height, Vectors> tile;
    for (Index at = 0; at < length; at += 16) {
      if (at % 64 == 0) ahead.request();
      add_sixteen_depths(tile, panel.codes(slot) + at, strip + at * kStripColumns);
    }
    collect(tile, sums + slot * kSumsStride, sets, [](int, Ints sum) { return sum; });
  }
  lookahead = ahead;
}

#endif

template <int Vectors>
Microkernel microkernel(bool is_folded, Index slots) {
  if (slots < kPanelRows)
    return is_folded ? multiply_folded<kShortTileRows, Vectors>
                     : multiply_exact<kShortTileRows, Vectors>;
  // One vector of columns needs more rows, to keep as many products in flight.
  constexpr int kFoldedRows = Vectors == 1 ? kPanelRows : kTileRows;
  return is_folded ? multiply_folded<kFoldedRows, Vectors> : multiply_exact<kTileRows, Vectors>;
}

// The deepest layers have few pixels, so a strip may fill only one vector.
inline Microkernel microkernel(bool is_folded, Index slots, Index columns) {
  return (columns <= kLanes ? microkernel<1> : microkernel<kStripVectors>)(is_folded, slots);
}
