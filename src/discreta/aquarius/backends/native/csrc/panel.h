// The weights of one tile's rows, expanded from two bits to bytes for a block of depths.
#pragma once

#include <numeric>

#include "product.h"
#include "runtime.h"

// A block of the columns' levels and one panel then fit the caches together. It is nine groups of
// 128, which divides the depth of most 3 x 3 convolutions.
constexpr Index kDepthBlock = 1152;

// The depths are cut into spans, whose integer sums each get one scale. Usually a span divides both
// the group and the row. If no useful length does, a span may meet several groups in a row: it is
// then summed once for each of them, in passes that blank the codes of the others.
struct Spans {
  Index length, passes;

  explicit Spans(const Product& job) {
    const Index group = job.group_size, common = std::gcd(std::gcd(job.depth(), group), Index{128});
    length = common;
    if (common < 16)
      for (length = 128; length > 16 && length > group;) length /= 2;
    passes = length <= common ? 1 : ceil_div(length - 1, group) + 1;
  }
};

class Panel {
 public:
  static constexpr Index kRowBytes = kDepthBlock + 128 + 64, kMostSpans = kDepthBlock / 16;

  const int8_t* codes() const { return codes_ + 128; }
  const float* scales(Index span) const { return scales_[span]; }

  // Expands row `slot` of the panel from `count` spans of the flattened weight, at `start`.
  void expand(const Product& job, Spans spans, int slot, Index start, Index count, Index pass) {
    const Index total = job.rows * job.depth(), end = std::min(total, start + count * spans.length);
    int8_t* row = codes_ + 128 + slot * kRowBytes;
    // Whole blocks are written, from before the row's start: hence the gap between the rows.
    for (Index block = start / 128; block * 128 < end; ++block) {
      const Bytes packed = load<Bytes>(job.codes + 32 * block);
      for (int quarter = 0; quarter < 4; ++quarter) {
        store(row + (block * 128 - start) + 32 * quarter,
              (Bytes(Pairs(packed) >> 2 * quarter) & 3) - 1);
      }
    }
    const Index size = job.group_size, last = job.last_group;
    Index group = start / size, offset = start % size;
    for (Index span = 0; span < count; ++span) {
      scales_[span][slot] = from_half(job.scales[std::min(group + pass, last)]);
      if (spans.passes > 1)
        blank(row + span * spans.length, spans.length, pass * size - offset, size);
      for (offset += spans.length; offset >= size; offset -= size) ++group;
    }
  }

 private:
  using Bytes = int8_t __attribute__((vector_size(32)));
  using Pairs = uint16_t __attribute__((vector_size(32)));

  // Keeps the `kept` codes from `from` on, which may lie outside the span.
  static void blank(int8_t* span, Index length, Index from, Index kept) {
    std::fill(span, span + std::clamp(from, Index{0}, length), 0);
    std::fill(span + std::clamp(from + kept, Index{0}, length), span + length, 0);
  }

  alignas(64) int8_t codes_[128 + kRows * kRowBytes];
  float scales_[kMostSpans][kRows];
};
