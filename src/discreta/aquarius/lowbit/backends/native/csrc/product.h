// A Linear or Conv2d with ternary or binary weights, on activations that are rounded to bytes.
//
// Weights are rows, and pixels or tokens are columns. Depth runs over (channel, kernel row, kernel
// column), as the weight's groups do. A row is cut into spans of depths, which have one scale each.
// `integers.py` states the arithmetic.
#pragma once

#include "levels.h"

// Rows are stored in blocks of depths, so that a task reads its weights in one sweep.
constexpr Index kLongestBlock = 1280;

struct Weights {
  // [passes, blocks, rows, a block's length / 4]. In each 16 bytes, bits 2q and 2q + 1 of byte i
  // hold code 16q + i, plus one.
  const uint8_t* codes;
  // [passes, blocks, rows, a block's length / span] in half precision, and 16 more to read.
  const uint16_t* scales;
  const float* row_terms;  // [2, rows]
  Index rows;
  Index width;  // the depth, filled up to whole spans and to a multiple of 64
  Index block;  // the length of all blocks but the last
  Index span, passes;
  Index is_folded;  // the scales are whole numbers up to 127, and a row's sum fits 32 bits

  // A weight is its code, times its scale, times its row's unit.
  float unit(Index row) const { return row_terms[row]; }
  // The sum of a row's codes times their scales, which the zero level is multiplied by.
  float sum(Index row) const { return row_terms[rows + row]; }
};

// One block of depths of every row.
struct Block {
  const uint8_t* codes;
  const uint16_t* scales;
  Index length, spans;

  Block(const Weights& weights, Index pass, Index depth) {
    const int span_bits = __builtin_ctzll(weights.span);
    const Index start = (pass * weights.width + depth) * weights.rows;
    codes = weights.codes + start / 4;
    scales = weights.scales + (start >> span_bits);
    length = std::min(weights.block, weights.width - depth);
    spans = length >> span_bits;
  }
};

struct Axis {
  Index input, output, kernel, stride, padding, dilation;
};

// With a gate, each output takes two rows that lie `outputs` apart, and one goes through a
// function.
enum class Gate : Index { kNone, kGeglu, kSwiglu };

// out = residual + gain * gate(weights * in + bias + shift). All four terms may be null.
struct Product {
  Levels in;
  Weights weights;
  const float* bias;      // [the weights' rows]
  const float* shift;     // [images, the rows that are used]
  const float* gain;      // [images, outputs]
  const float* residual;  // like `out`
  float* out;             // [images, outputs, pixels]
  Axis y, x;
  Index shift_stride, gain_stride;  // from one image to the next
  Index first_row, outputs;
  Gate gate;
  Index channels_last;  // `out` is [columns, outputs] instead, and the bias is the only term

  Index taps() const { return y.kernel * x.kernel; }
  Index pixels() const { return y.output * x.output; }
  Index columns() const { return in.images * pixels(); }
  bool is_gated() const { return gate != Gate::kNone; }
};
