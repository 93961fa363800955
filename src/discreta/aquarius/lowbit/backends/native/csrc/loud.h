// The product of the loud channels, in float, for a block of columns.
#pragma once

#include "patches.h"

class LoudProduct {
 public:
  LoudProduct(const Product& job, const Patches& patches, Scratch& scratch)
      : job_(job),
        patches_(patches),
        bundles_(scratch.take<Bundle>(patches.count)),
        last_(bundles_) {
    *last_ = {scratch.take<int32_t>(patches.count * kMostLoud), 0, 0, 0};
    each_run([&](const Loud& loud, Index, Index end) { add_run(loud, end); });
    const Index depths = most_ * job.taps();
    values_ = scratch.take<float>((depths + 1) * kSumsStride);
    weights_ = scratch.take<float>(depths * kPanelRows);
    sums_ = scratch.take<float>((kPanelRows + 1) * kSumsStride);
    std::fill_n(values_, depths * kSumsStride, 0.0f);
    const Bundle* bundle = bundles_;
    each_run([&](const Loud& loud, Index begin, Index end) {
      if (begin == bundle->end) ++bundle;
      for (Index place = 0, at = 0; place < loud.count; ++place) {
        while (bundle->channels[at] != loud.channels[place]) ++at;
        for (Index tap = 0; tap < job.taps(); ++tap) {
          patches.pack_floats(job.in.loud_values + place * job.in.stride, tap, begin, end,
                              values_ + (at * job.taps() + tap) * kSumsStride);
        }
      }
    });
  }

  // Returns a panel's sums [slots, kSumsStride] in its rows' units, or null if nothing is loud.
  const float* multiply(const Rows& rows) const {
    if (!most_) return nullptr;
    for (const Bundle* bundle = bundles_; bundle <= last_; ++bundle) {
      const Index depths = bundle->count * job_.taps();
      gather(*bundle, rows, depths);
      Index j = bundle->begin;  // the next bundle replaces what this one writes past its end
      for (; j + kColumns - kLanes < bundle->end; j += kColumns)
        multiply<kVectors>(rows.slots, depths, j);
      for (; j < bundle->end; j += kLanes) multiply<1>(rows.slots, depths, j);
    }
    return sums_;
  }

 private:
  // Adjacent runs of columns that are multiplied together, over all the channels that are loud in
  // any. The zeros that this adds change no bit, so a column still depends on its own run alone.
  struct Bundle {
    int32_t* channels;  // in rising order
    Index count, begin, end;
  };

  // Calls visit(its loud channels, its first column, its end) for each run in the block.
  template <class Visit>
  void each_run(Visit visit) const {
    const Index pixels = job_.pixels(), run = job_.in.run >= job_.in.pixels ? pixels : job_.in.run;
    Index image = patches_.first / pixels, pixel = patches_.first % pixels;
    for (Index begin = 0, length; begin < patches_.count; begin += length) {
      length = std::min({patches_.count - begin, pixels - pixel, run - pixel % run});
      visit(job_.in.loud_at(image, run == pixels ? 0 : pixel), begin, begin + length);
      if ((pixel += length) == pixels) pixel = 0, ++image;
    }
  }

  // A run joins the last bundle if that does not fill a vector yet, or has much the same channels.
  void add_run(const Loud& loud, Index end) {
    int32_t both[(kLanes + 1) * kMostLoud];
    const Index count = std::set_union(last_->channels, last_->channels + last_->count,
                                       loud.channels, loud.channels + loud.count, both) -
                        both;
    const bool is_alike = count == last_->count && count <= 2 * loud.count;
    if (is_alike || last_->end - last_->begin < kLanes) {
      std::copy_n(both, count, last_->channels);
      *last_ = {last_->channels, count, last_->begin, end};
    } else {
      last_[1] = {last_->channels + last_->count, loud.count, last_->end, end};
      std::copy_n(loud.channels, loud.count, (++last_)->channels);
    }
    most_ = std::max(most_, last_->count);
  }

  // Picks the weights [slots, depths] that meet the loud channels out of the packed ones.
  void gather(const Bundle& loud, const Rows& rows, Index depths) const {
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

  template <int Vectors>
  void multiply(Index slots, Index depths, Index first) const {
    for_tiles<Floats, Vectors>(slots, [&](Index slot, auto tile) __attribute__((always_inline)) {
      tile.template multiply<multiply_add>(values_ + first, weights_ + slot * depths,
                                           sizeof(float) * depths, depths,
                                           sizeof(float) * kSumsStride);
      tile.each([&](int row, int column, Floats sum) {
        store(sums_ + (slot + row) * kSumsStride + first + column, sum);
      });
    });
  }

  const Product& job_;
  const Patches& patches_;
  Bundle *const bundles_, *last_;
  Index most_ = 0;  // the channels of the largest bundle
  float *values_, *weights_, *sums_;
};
