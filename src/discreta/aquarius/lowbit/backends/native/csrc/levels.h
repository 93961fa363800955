// Activations rounded to bytes: what round.cpp writes, and product.cpp reads.
#pragma once

#include "simd.h"

// A column is one pixel or token of one image, and the images' columns follow one another.
// Its value in a channel is (level - zero) * scale. A scale of NaN marks input that was not finite.
struct Levels {
  uint8_t* bytes;  // [channels, stride], with a margin at both ends that may be read
  float* scales;   // [images * pixels]
  float* zeros;    // likewise
  Index images, channels, pixels, stride;
};
