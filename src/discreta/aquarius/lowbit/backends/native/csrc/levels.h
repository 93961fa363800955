// Activations rounded to bytes: what the rounding writes, and the product reads.
#pragma once

#include "simd.h"

constexpr Index kMostLoud = 64;

// The channels that are set aside in float for one run of columns. Their levels stand for 0.
struct Loud {
  int32_t count, channels[kMostLoud];  // in rising order
};

// A column is one pixel or token of one image, and the images' columns follow one another.
// Its value in a channel is (level - zero) * scale. A scale of NaN marks input that was not finite.
struct Levels {
  uint8_t* bytes;      // [channels, stride], with a margin at both ends that may be read
  float* scales;       // [columns]
  float* zeros;        // likewise
  Loud* loud;          // [images, runs]
  float* loud_values;  // [place among the loud channels, stride]
  Index images, channels, pixels, stride;
  Index run;  // how many pixels share their loud channels

  Index columns() const { return images * pixels; }
  Loud& loud_at(Index image, Index pixel) const {
    return loud[image * ceil_div(pixels, run) + pixel / run];
  }
};
