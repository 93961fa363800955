// The number formats in which attention can take its two products. Each has:
//
//   Element      several of which fill a 32-bit word
//   kStrip       how many vectors of queries are multiplied at once
//   kStep        what the counts of keys and of channels are padded to
//   kLargest...  what each operand is scaled to; queries are scaled as keys are
//   dithered     a softmax's weight, ready to be encoded
//   encode       a vector of floats as elements, each in the low bits of its lane
//   add_up       adds the elements of each word to a sum
//   multiply     calls visit(row, vector, sum) for each product of a row with a vector of columns
//
// A task keeps an object of its format for as long as it multiplies.
#pragma once

#include <array>
#include <cmath>

#include "tile.h"

#if defined(PATH_AMX)
#include "amx.h"
#endif

template <class Number, Ints dot(Ints sums, Ints columns, Ints row)>
struct Integers {
  using Element = Number;
  using Sum = Ints;
  static constexpr Index kStrip = kVectors, kStep = 4 / sizeof(Element);
  static constexpr uint32_t kMask = (1 << 8 * sizeof(Element)) - 1;

  static Words encode(Floats x) { return Words(x + kRounder) & kMask; }
  static Sum add_up(Sum sum, Words words) {
    return dot(sum, Ints(words), int32_t(~0u / kMask) - Ints{});
  }

  // The keys are rows, and take the place of the operand that may be unsigned.
  static Ints turned(Ints sums, Ints columns, Ints row) { return dot(sums, row, columns); }

  template <bool Scores, class Visit>
  __attribute__((always_inline)) static void multiply(const Words* columns, const Element* rows,
                                                      Index stride, Index depth, Index count,
                                                      Floats*, Visit visit) {
    // `visit` keeps two terms for each vector in registers, beside which six rows would spill.
    for_tiles<Ints, kVectors, kVectors == 4 ? 4 : kRows>(count, [&](Index first, auto tile) {
      tile.template multiply<Scores ? turned : dot>(columns, rows + first * stride,
                                                    stride * sizeof(Element), depth / kStep);
      tile.each([&](int row, int column, Ints sum) {
        visit(first + row, column / kLanes, to_floats(sum));
      });
    });
  }
};

struct InShorts : Integers<uint16_t, dot_shorts> {
  // The sum over a block, of weights times values, must fit 32 bits: 128 * 32,000 * 511 < 2^31.
  static constexpr float kLargestWeight = 32000, kLargestValue = 511, kKeyOffset = 0;
  static float largest_key(Index width) { return std::min(32000.0f, std::sqrt(2e9f / width)); }
  static Floats dithered(Floats weight, Index) { return weight; }
};

// Twice as fast as `InShorts` where the CPU has a dot product of bytes. One operand of that may
// have to be unsigned. The weights are, and an offset on the keys moves all of a query's scores
// alike.
struct InBytes : Integers<uint8_t, dot_bytes> {
  static constexpr float kLargestWeight = 254 - kLevelShift, kLargestValue = 127;
  static constexpr float kKeyOffset = 128 - kLevelShift;
  static float largest_key(Index) { return 127; }

  // Beside a key that draws most of the attention, every other weight would round to 0. So each key
  // of a block gets its own offset, spread evenly within half a step, and small weights add up.
  static constexpr auto kDither = [] {
    std::array<float, 128> offsets{};
    for (int key = 0; key < 128; ++key) offsets[key] = (key * 79 % 128 - 63.5f) / 128;
    return offsets;
  }();
  static Floats dithered(Floats weight, Index key) { return weight + kDither[key]; }
};

#if defined(PATH_AMX)
// bfloat16 on 2 x 2 of AMX's tiles, each of which is 16 rows by a vector.
struct InBfloats {
  using Element = uint16_t;
  using Sum = Floats;
  static constexpr Index kStrip = 2, kStep = 32;
  static constexpr float kLargestWeight = 1, kLargestValue = 1, kKeyOffset = 0;
  static float largest_key(Index) { return 1; }
  static Floats dithered(Floats weight, Index) { return weight; }

  static Words encode(Floats x) { return (Words(x) + 0x8000) >> 16; }
  static Sum add_up(Sum sum, Words words) {
    return sum + (Floats(words << 16) + Floats(words & 0xFFFF0000));
  }

  // The sums pass through `room`, which has a strip for each row.
  template <bool Scores, class Visit>
  __attribute__((always_inline)) static void multiply(const Words* columns, const Element* rows,
                                                      Index stride, Index depth, Index count,
                                                      Floats* room, Visit visit) {
    constexpr Index kLine = kStrip * sizeof(Words);
    for (Index row = 0; row < count; row += kStep) {
      tile_zero<0>(), tile_zero<1>(), tile_zero<2>(), tile_zero<3>();
      for (Index at = 0; at < depth; at += kStep) {
        tile_load<4>(rows + row * stride + at, 2 * stride);
        tile_load<5>(rows + (row + 16) * stride + at, 2 * stride);
        tile_load<6>(columns + at / 2 * kStrip, kLine);
        tile_load<7>(columns + at / 2 * kStrip + 1, kLine);
        tile_dot_bfloats<0, 4, 6>(), tile_dot_bfloats<1, 4, 7>();
        tile_dot_bfloats<2, 5, 6>(), tile_dot_bfloats<3, 5, 7>();
      }
      Floats *upper = room + row * kStrip, *lower = upper + 16 * kStrip;
      tile_store<0>(upper, kLine), tile_store<1>(upper + 1, kLine);
      tile_store<2>(lower, kLine), tile_store<3>(lower + 1, kLine);
    }
    for (Index row = 0; row < count; ++row) {
      visit(row, 0, room[row * kStrip]);
      visit(row, 1, room[row * kStrip + 1]);
    }
  }

  Tiles tiles;
};
#endif
