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
    const uint8_t* packed = job.codes + start / 128 * 32;
    for (int8_t *to = row - start % 128, *stop = row + (end - start); to < stop; to += 128)
      expand_block(packed, to), packed += 32;
    const Index size = job.group_size, last = job.last_group;
    Index group = start / size, offset = start % size;
    const uint16_t* scales = job.scales;
    if (spans.length == size && spans.passes == 1) {  // as in most layers
      for (Index span = 0; span < count; ++span) scales_[span][slot] = from_half(scales[group++]);
      return;
    }
    for (Index span = 0; span < count; ++span) {
      scales_[span][slot] = from_half(scales[std::min(group + pass, last)]);
      if (spans.passes > 1)
        blank(row + span * spans.length, spans.length, pass * size - offset, size);
      for (offset += spans.length; offset >= size; offset -= size) ++group;
    }
  }

 private:
  static void expand_block(const uint8_t* packed, int8_t* to) {
#if defined(WIDE_BYTES)
    using Bytes = int8_t __attribute__((vector_size(64)));
    const Words twice = Words(_mm512_maskz_broadcast_i64x4(0xFF, load<__m256i>(packed)));
    const Words two = twice >> Words{0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 2, 2, 2, 2, 2, 2};
    store(to, (Bytes(two) & 3) - 1), store(to + 64, (Bytes(two >> 4) & 3) - 1);
#else
    using Bytes = int8_t __attribute__((vector_size(32)));
    using Pairs = uint16_t __attribute__((vector_size(32)));
    const Pairs all = load<Pairs>(packed);
#pragma GCC unroll 4
    for (int quarter = 0; quarter < 4; ++quarter)
      store(to + 32 * quarter, (Bytes(all >> 2 * quarter) & 3) - 1);
#endif
  }

  // Keeps the `kept` codes from `from` on, which may lie outside the span.
  static void blank(int8_t* span, Index length, Index from, Index kept) {
    std::fill(span, span + std::clamp(from, Index{0}, length), 0);
    std::fill(span + std::clamp(from + kept, Index{0}, length), span + length, 0);
  }

  alignas(64) int8_t codes_[128 + kRows * kRowBytes];
  float scales_[kMostSpans][kRows];
};
