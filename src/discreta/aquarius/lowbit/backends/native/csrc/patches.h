// im2col for a block of columns, straight into the order in which a microkernel reads it.
#pragma once

#include "microkernels.h"
#include "runtime.h"

class Patches {
 public:
  const Index first, count, padded;
  float *const scales, *const zeros;  // of each column

  Patches(const Product& job, Index first_column, Index column_count, Scratch& scratch)
      : first(first_column),
        count(column_count),
        padded(round_up(count, kVectorBytes)),
        scales(scratch.take<float>(padded + kLanes)),
        zeros(scratch.take<float>(padded + kLanes)),
        job_(job),
        keeps_shape_(job.y.stride == 1 && job.x.stride == 1 && job.y.input == job.y.output &&
                     job.x.input == job.x.output),
        inside_(scratch.take<uint8_t>(job.taps() * padded)),
        padding_(scratch.take<uint8_t>(job.taps() * padded)),
        shifts_(scratch.take<Index>(job.taps())),
        corners_(scratch.take<Index>(padded)),
        gathered_(scratch.take<uint8_t>(4 * (padded + kGather))) {
    const Axis y = job.y, x = job.x;
    int32_t tops[kColumnBlock] = {}, lefts[kColumnBlock] = {};
    Index image = first / job.pixels(), row = first % job.pixels() / x.output;
    for (Index j = 0, place = first % x.output; j < count; ++j) {
      tops[j] = row * y.stride - y.padding;
      lefts[j] = place * x.stride - x.padding;
      corners_[j] = image * job.in.pixels + tops[j] * x.input + lefts[j];
      const Index source = keeps_shape_ ? first + j : image * job.in.pixels;
      scales[j] = job.in.scales[source];
      zeros[j] = job.in.zeros[source];
      if (++place == x.output) place = 0, ++row;
      if (row == y.output) row = 0, ++image;
    }
    for (Index tap = 0; tap < job.taps(); ++tap) {
      const int32_t down = tap / x.kernel * y.dilation, across = tap % x.kernel * x.dilation;
      shifts_[tap] = down * x.input + across;
      for (Index j = 0; j < count; j += kLanes) {
        const Ints inside = (Words(load<Ints>(tops + j) + down) < uint32_t(y.input)) &
                            (Words(load<Ints>(lefts + j) + across) < uint32_t(x.input));
        store(inside_ + tap * padded + j, narrow(inside));
        store(padding_ + tap * padded + j, narrow(Ints(load(zeros + j) + kRounder) & ~inside));
      }
    }
  }

  // Writes `length` depths, from `depth` on, for each strip of columns. Depths past the end are
  // left as they were, since they meet codes of 0.
  void pack(Index depth, Index length, uint8_t* strips, Index strip_bytes) const {
    const Index taps = job_.taps(), used = count;
    const Index steps = ceil_div(std::min(length, job_.in.channels * taps - depth), 4);
    Index channel = depth / taps, tap = depth % taps;
    for (Index step = 0; step < steps; ++step, strips += kStripStep) {
      Line lines[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        lines[i] = line(channel, tap, gathered_ + i * (padded + kGather));
        if (++tap == taps) tap = 0, channel += channel + 1 < job_.in.channels;
      }
      uint8_t* to = strips;
      for (Index j = 0; j < used; j += kVectorBytes, to += 4 / kStripVectors * strip_bytes) {
        Chars words[] = {lines[0].at(j), lines[1].at(j), lines[2].at(j), lines[3].at(j)};
        interleave(words);
#pragma GCC unroll 4
        for (int v = 0; v < 4; ++v)
          store(to + v / kStripVectors * strip_bytes + v % kStripVectors * kVectorBytes, words[v]);
      }
    }
  }

  // Writes what one tap sees of a channel of floats, for the columns from `begin` to `end`.
  void pack_floats(const float* channel, Index tap, Index begin, Index end, float* to) const {
    const uint8_t* inside = inside_ + tap * padded;
    Index j = begin;
    // If the columns lie in a row, whole vectors can be read, but for those at the channel's ends.
    auto pack_one = [&] { to[j] = inside[j] ? channel[corners_[j] + shifts_[tap]] : 0; };
    if (keeps_shape_) {
      const Index shift = corners_[0] + shifts_[tap];
      for (; j < end && j + shift < 0; ++j) pack_one();
      for (; j + kLanes <= std::min(end, job_.in.columns() - shift); j += kLanes) {
        const Ints is_inside = __builtin_convertvector(load<LaneBytes>(inside + j), Ints) != 0;
        store(to + j, load<Ints>(channel + shift + j) & is_inside);
      }
    }
    for (; j < end; ++j) pack_one();
  }

 private:
  static constexpr Index kGather = 16, kChannelsAhead = 8;

  // One depth of every column: the levels, and the zero level wherever the kernel overhangs.
  struct Line {
    const uint8_t *levels, *inside, *padding;
    Chars at(Index j) const {
      return (load<Chars>(levels + j) & load<Chars>(inside + j)) | load<Chars>(padding + j);
    }
  };

  // If the output has the input's shape, a line is the channel itself, shifted.
  __attribute__((always_inline)) Line line(Index channel, Index tap, uint8_t* spare) const {
    const uint8_t* levels = job_.in.bytes + channel * job_.in.stride + shifts_[tap];
    if (!keeps_shape_) {
      gather(levels, spare);
      return {spare, inside_ + tap * padded, padding_ + tap * padded};
    }
    levels += corners_[0];
    if (tap == job_.taps() / 2) {  // channels lie too far apart for the CPU to foresee
      for (Index j = 0; j < count; j += 64)
        __builtin_prefetch(levels + kChannelsAhead * job_.in.stride + j);
    }
    return {levels, inside_ + tap * padded, padding_ + tap * padded};
  }

  // Goes along each row of the output. What it reads past the image lies in the levels' margin.
  void gather(const uint8_t* levels, uint8_t* to) const {
    using Pairs = uint16_t __attribute__((vector_size(2 * kGather)));
    using Singles = uint8_t __attribute__((vector_size(kGather)));
    const Index stride = job_.x.stride, side = job_.x.output, used = count;
    for (Index j = 0, end = side - first % side; j < used; j = end, end += side) {
      const uint8_t* from = levels + corners_[j];
      const Index stop = std::min(end, used);
      if (stride == 1) {
        for (; j < stop; j += kGather, from += kGather) store(to + j, load<Singles>(from));
      } else if (stride == 2) {
        for (; j < stop; j += kGather, from += 2 * kGather)
          store(to + j, __builtin_convertvector(load<Pairs>(from), Singles));
      } else {
        for (; j < stop; ++j, from += stride) to[j] = *from;
      }
    }
  }

  const Product& job_;
  const bool keeps_shape_;
  uint8_t *const inside_, *const padding_;  // [taps, padded]
  Index *const shifts_, *const corners_;    // a tap's place in a patch, and a patch's in a channel
  uint8_t* const gathered_;
};
