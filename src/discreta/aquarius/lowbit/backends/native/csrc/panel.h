// A few rows of weights, expanded from two bits to bytes for one block of depths.
#pragma once

#include "bytes.h"
#include "product.h"

constexpr int kShortTileRows = 4;  // for a layer's last panel, which is seldom full

// The weight's rows that fill a panel's slots. With a gate, its two halves have the two rows of
// each output. Slots past the last output repeat it, and are not stored.
struct Rows {
  Index first_output, outputs;
  Index slots;  // those that matter, in whole short tiles
  Index of_slot[kPanelRows];

  static Index outputs_in_panel(const Product& job) { return kPanelRows >> job.is_gated(); }

  Rows(const Product& job, Index panel) {
    const Index most = outputs_in_panel(job);
    first_output = panel * most;
    outputs = std::min(most, job.outputs - first_output);
    slots = job.is_gated() ? kPanelRows : round_up(outputs, kShortTileRows);
    for (Index slot = 0; slot < kPanelRows; ++slot) {
      const bool is_second = slot >= most;
      const Index output = first_output + std::min(slot - is_second * most, outputs - 1);
      of_slot[slot] = job.first_row + is_second * job.outputs + output;
    }
  }
};

// Asks for the next panel's codes, a little at a time. With few columns the weights come from
// memory no faster than they are used, and a burst of requests would stall the product.
class Lookahead {
 public:
  Lookahead(const Block& block, const Rows& rows, Index step) {
    const Index row_bytes = block.length / 4;
    at_ = uintptr_t(block.codes) + (rows.of_slot[0] + step) * row_bytes;
    end_ = at_ + kPanelRows / 2 * row_bytes;
    second_half_ = (rows.of_slot[kPanelRows / 2] - rows.of_slot[0]) * row_bytes;
  }

  Index requests_left() const { return ceil_div(end_ - at_, 64); }

  __attribute__((always_inline)) void request() {
    if (at_ >= end_) return;
    __builtin_prefetch(reinterpret_cast<void*>(at_), 0, 2);
    __builtin_prefetch(reinterpret_cast<void*>(at_ + second_half_), 0, 2);
    at_ += 64;
  }

 private:
  intptr_t at_, end_, second_half_;
};

class Panel {
 public:
  static constexpr Index kRowBytes = kLongestBlock + 64;  // off a power of two
  static constexpr Index kMostSpans = kLongestBlock / 16;

  const int8_t* codes(Index slot) const { return codes_[slot]; }
  const float* scales(Index slot) const { return scales_[slot]; }

  // The bytes are the codes, and their scales stand beside them.
  void expand(const Block& block, Index row, Index slot) {
    const uint16_t* scales = scales_of(block, row);
    for (Index i = 0; i < block.spans; i += kLanes)
      store(scales_[slot] + i, load_halves(scales + i));
    write(block, row, slot, [](Chars digits, Index, int) { return digits - 1; });
  }

  // The bytes are the codes times their scales. A span's table has the bytes of its three codes, in
  // one word. The tables of 64 depths then fit one piece of a vector.
  void fold(const Block& block, Index span, Index row, Index slot) {
    int32_t tables[kMostSpans + 4];
    const uint16_t* scales = scales_of(block, row);
    for (Index i = 0; i < block.spans; i += kLanes) {
      const Ints scale = Ints(load_halves(scales + i) + kRounder);
      store(tables + i, (-scale & 255) | (scale & 255) << 16);
    }
    const int span_bits = __builtin_ctzll(span);
    Chars table_starts[4 / kPieces];
    for (int v = 0; v < 4 / kPieces; ++v)
      table_starts[v] = Chars((quarters(v) * 16 >> span_bits) * 0x04040404);
    write(block, row, slot, [&](Chars digits, Index depth, int v) {
      return look_up(repeat_piece(tables + (depth >> span_bits)), digits | table_starts[v]);
    });
  }

 private:
  // Which 16 of 64 depths each lane of their vector `v` holds.
  static Ints quarters(int v) {
    return by_lane([](int lane) { return lane / 4; }, kEachLane) + v * kPieces;
  }

  static const uint16_t* scales_of(const Block& block, Index row) {
    __builtin_prefetch(block.scales + (row + kPanelRows) * block.spans, 0, 2);
    return block.scales + row * block.spans;
  }

  // Fills a slot with bytes(the codes plus one, a multiple of 64 depths, a vector among them).
  template <class ToBytes>
  __attribute__((always_inline)) void write(const Block& block, Index row, Index slot,
                                            ToBytes bytes) {
    const Index length = block.length;
    const uint8_t* packed = block.codes + row * (length / 4);
    int8_t* to = codes_[slot];
#pragma GCC unroll 2
    for (Index depth = 0; depth < length; depth += 64, packed += 16) {
      const Words all = Words(repeat_piece(packed));
#pragma GCC unroll 4
      for (int v = 0; v < 4 / kPieces; ++v) {
        const Chars digits = Chars(all >> Words(2 * quarters(v))) & 3;
        store(to + depth + v * kVectorBytes, bytes(digits, depth, v));
      }
    }
  }

  alignas(64) int8_t codes_[kPanelRows][kRowBytes];
  float scales_[kPanelRows][kMostSpans];
};
