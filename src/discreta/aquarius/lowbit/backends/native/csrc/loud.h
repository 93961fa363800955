// The product of the loud channels, in float, for a block of columns.
#pragma once

#include "patches.h"

class LoudProduct {
 public:
  LoudProduct(const Product& job, const Patches& patches, Scratch& scratch)
      : job_(job), count_(patches.count), runs_(scratch.take<Run>(patches.count)) {
    const Index pixels = job.pixels(), run = job.in.run >= job.in.pixels ? pixels : job.in.run;
    Index most = 0;
    Index image = patches.first / pixels, pixel = patches.first % pixels;
    for (Index begin = 0, length; begin < count_; begin += length) {
      length = std::min({count_ - begin, pixels - pixel, run - pixel % run});
      const Loud& loud = job.in.loud_at(image, run == pixels ? 0 : pixel);
      if (loud.count) runs_[run_count_++] = {&loud, begin, begin + length};
      most = std::max(most, loud.count * job.taps());
      if ((pixel += length) == pixels) pixel = 0, ++image;
    }
    values_ = scratch.take<float>((most + 1) * kSumsStride);
    weights_ = scratch.take<float>(most * kPanelRows);
    sums_ = scratch.take<float>((kPanelRows + 1) * kSumsStride);
    if (run_count_) std::fill_n(sums_, kPanelRows * kSumsStride, 0.0f);
    for (const Run* r = runs_; r < runs_ + run_count_; ++r) {
      for (Index depth = 0; depth < r->loud->count * job.taps(); ++depth) {
        patches.pack_floats(job.in.loud_values + depth / job.taps() * job.in.stride,
                            depth % job.taps(), r->begin, r->end, values_ + depth * kSumsStride);
      }
    }
  }

  // Returns a panel's sums [slots, kSumsStride] in its rows' units, or null if nothing is loud.
  const float* multiply(const Rows& rows) const {
    for (const Run* run = runs_; run < runs_ + run_count_; ++run) {
      const Index depths = run->loud->count * job_.taps();
      gather(*run->loud, rows, depths);
      Index j = run->begin;
      for (; j + kColumns - kLanes < run->end; j += kColumns)
        multiply<kVectors>(rows.slots, depths, j, run->end);
      for (; j < run->end; j += kLanes) multiply<1>(rows.slots, depths, j, run->end);
    }
    return run_count_ ? sums_ : nullptr;
  }

 private:
  struct Run {
    const Loud* loud;
    Index begin, end;  // among the block's columns
  };

  // Picks the weights [slots, depths] that meet the loud channels out of the packed ones.
  void gather(const Loud& loud, const Rows& rows, Index depths) const {
    static constexpr float kCodes[] = {-1, 0, 1, 0};
    const Weights weights = job_.weights;
    const uint32_t taps = job_.taps(), block_length = weights.block;
    const int span_bits = __builtin_ctzll(weights.span);
    float* to = weights_;
    for (Index place = 0; place < loud.count; ++place) {
      for (uint32_t tap = 0; tap < taps; ++tap, ++to) {
        const uint32_t depth = loud.channels[place] * taps + tap, at = depth % block_length;
        for (Index pass = 0; pass < weights.passes; ++pass) {
          const Block block(weights, pass, depth - at);
          const uint8_t* codes = block.codes + at / 64 * 16 + at % 16;
          const uint16_t* scales = block.scales + (at >> span_bits);
          const Index shift = at / 16 % 4 * 2, row_bytes = block.length / 4;
          for (Index slot = 0; slot < rows.slots; ++slot) {
            const Index row = rows.of_slot[slot];
            const float code = kCodes[codes[row * row_bytes] >> shift & 3];
            const float weight = code * from_half(scales[row * block.spans]);
            to[slot * depths] = pass ? to[slot * depths] + weight : weight;
          }
        }
      }
    }
  }

  static Floats add_product(Floats sum, Floats a, Floats b) { return sum + a * b; }

  template <int Vectors>
  void multiply(Index slots, Index depths, Index first, Index end) const {
    for_tiles<Floats, Vectors>(slots, [&](Index slot, auto tile) __attribute__((always_inline)) {
      tile.template multiply<add_product>(values_ + first, weights_ + slot * depths,
                                          sizeof(float) * depths, depths,
                                          sizeof(float) * kSumsStride);
      // Past the run's end it writes zeros, and the next run that has loud channels comes later.
      float* sums = sums_ + slot * kSumsStride + first;
      const Ints left = int32_t(end - first) - by_lane([](int lane) { return lane; }, kEachLane);
      tile.each([&](int row, int column, Floats sum) {
        store(sums + row * kSumsStride + column, Ints(sum) & (left > column));
      });
    });
  }

  const Product& job_;
  const Index count_;
  Run* const runs_;  // those that have loud channels
  Index run_count_ = 0;
  float *values_, *weights_, *sums_;
};
