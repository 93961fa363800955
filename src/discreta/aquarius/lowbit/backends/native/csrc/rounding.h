// Rounding activations to bytes, with the norm before it fused in: what its two forms share.
// Neither a range nor a choice of loud channels spans images, so no image depends on its batch.
#pragma once

#include "bytes.h"
#include "levels.h"

struct Rounding {
  const float* x;             // [images, split, pixels]
  const float* other;         // [images, the other channels, pixels]; null if there are none
  const float *gain, *shift;  // the norm's, [channels] or [images, channels]; null without a norm
  float* moments;             // room for [images, channels, 6], if the range is an image's
  Levels out;
  Index split;
  Index gain_stride;  // from one image to the next
  Index groups;       // GroupNorm's
  Index silu;
  Index channels_last;  // `x` is [images, pixels, channels] instead
  Index half_width;     // if not 0, `x` has this width, and each of its pixels stands for 2 x 2
  double epsilon, loud_ratio;

  Index pixels() const { return half_width ? out.pixels / 4 : out.pixels; }

  const float* channel(Index image, Index c) const {
    if (c < split) return x + (image * split + c) * pixels();
    return other + (image * (out.channels - split) + c - split) * pixels();
  }
};

// The 256 levels that span a range, which includes 0 so that padding is exact.
struct Grid {
  Floats scale, inverse, zero;

  Grid() = default;

  // `poison` is 0, or NaN if a value was not finite.
  Grid(Floats low, Floats high, Floats poison) {
    low = min(low, Floats{});
    const Floats step = max(max(high, Floats{}) / 255 - low / 255, splat(1e-30f));
    scale = step + poison;
    inverse = 1 / step;
    zero = min((-low * inverse + kRounder) - kRounder, splat(255));
  }

  Grid(float step, float origin) : scale(splat(step)), inverse(1 / scale), zero(splat(origin)) {}

  LaneBytes round(Floats x) const {
    const Floats level = min(max(x * inverse + zero, Floats{}), splat(255));
    return narrow(Ints(level + kRounder) ^ kLevelShift);
  }
};

inline Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

// Finds the channels whose peak is over `ratio` times that of the first that has no place among the
// loud. Zeros fill `peaks` up to whole vectors.
inline void find_loud(const float* peaks, Index channels, float ratio, Loud& loud) {
  const Index places = std::min(kMostLoud, channels / 2);
  auto has_no_room_for = [&](float factor, float least) {
    Ints count{};
    for (Index c = 0; c < channels; c += kLanes) count -= load(peaks + c) * factor >= least;
    return sum_of(to_floats(count)) > places;
  };
  Floats highest{};
  for (Index c = 0; c < channels; c += kLanes) highest = max(load(peaks + c), highest);
  loud.count = 0;
  if (has_no_room_for(ratio, max_of(highest))) return;
  // Floats without a sign have the order of their bits, so that peak can be found bit by bit.
  uint32_t bits = 0;
  for (uint32_t bit = 1 << 30; bit; bit >>= 1) {
    const uint32_t tried = bits | bit;
    if (has_no_room_for(1, load<float>(&tried))) bits = tried;
  }
  const float bar = ratio * load<float>(&bits);
  for (Index c = 0; c < channels && loud.count < places; ++c) {
    if (peaks[c] > bar) loud.channels[loud.count++] = c;
  }
}
