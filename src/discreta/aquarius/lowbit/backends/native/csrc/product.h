// A Linear or Conv2d with ternary or binary weights, on activations that are rounded to bytes.
//
// Weights are rows, and pixels or tokens are columns. Depth runs over (channel, kernel row, kernel
// column), as the weight's groups do, so that the integer sum of one group can be multiplied by
// that group's own scale. The weights are therefore exact.
#pragma once

#include "levels.h"

struct Axis {
  Index input, output, kernel, stride, padding, dilation;
};

struct Product {
  Levels in;
  // The flattened weight in blocks of 128 codes and 32 bytes. Bits 2q and 2q + 1 of byte i hold
  // code 32q + i, plus one.
  const uint8_t* codes;
  const uint16_t* scales;  // in half precision, one for each group
  const float* row_sums;   // of the weights, which the zero level is multiplied by
  const float* bias;       // [images, rows] or [rows]; may be null
  const float* residual;   // is added to the output; may be null
  float* out;              // [images, rows or half of them, pixels]
  Axis y, x;
  Index rows, group_size, last_group, bias_stride;
  Index gated;  // GEGLU: the output is the rows' first half, times the GELU of their second half

  Index taps() const { return y.kernel * x.kernel; }
  Index depth() const { return in.channels * taps(); }
  Index pixels() const { return y.output * x.output; }
  Index columns() const { return in.images * pixels(); }
};
