// im2col for a block of columns, straight into the order in which the tile reads it.
#pragma once

#include <cmath>

#include "product.h"
#include "runtime.h"
#include "tile.h"

class Patches {
 public:
  const Index first, count, padded;
  float *const scales, *const zeros;  // of each column

  Patches(const Product& job, Index first_column, Index column_count, Scratch& scratch)
      : first(first_column),
        count(column_count),
        padded(round_up(count, kColumns)),
        scales(scratch.take<float>(padded + kLanes)),
        zeros(scratch.take<float>(padded + kLanes)),
        job_(job),
        keeps_shape_(job.y.stride == 1 && job.x.stride == 1 && job.y.input == job.y.output &&
                     job.x.input == job.x.output),
        inside_(scratch.take<uint8_t>(job.taps() * padded)),
        padding_(scratch.take<uint8_t>(job.taps() * padded)),
        shifts_(scratch.take<Index>(job.taps())),
        corners_(scratch.take<Index>(padded)),
        gathered_(scratch.take<uint8_t>(4 * padded)) {
    const Axis y = job.y, x = job.x;
    for (Index tap = 0; tap < job.taps(); ++tap) {
      shifts_[tap] = tap / x.kernel * y.dilation * x.input + tap % x.kernel * x.dilation;
    }
    Index image = first / job.pixels(), row = first % job.pixels() / x.output,
          place = first % x.output;
    for (Index j = 0; j < count; ++j) {
      const Index top = row * y.stride - y.padding, left = place * x.stride - x.padding;
      corners_[j] = image * job.in.pixels + top * x.input + left;
      const Index source = keeps_shape_ ? first + j : image * job.in.pixels;
      scales[j] = job.in.scales[source], zeros[j] = job.in.zeros[source];
      const uint8_t zero = uint8_t(std::isnan(scales[j]) ? 0 : int(zeros[j]));
      for (Index ky = 0, at = j; ky < y.kernel; ++ky) {
        for (Index kx = 0; kx < x.kernel; ++kx, at += padded) {
          const bool inside = uint64_t(top + ky * y.dilation) < uint64_t(y.input) &&
                              uint64_t(left + kx * x.dilation) < uint64_t(x.input);
          inside_[at] = inside ? 0xFF : 0, padding_[at] = inside ? 0 : zero;
        }
      }
      if (++place == x.output) place = 0, ++row;
      if (row == y.output) row = 0, ++image;
    }
  }

  // Writes `steps` steps of four depths, from `depth` on, for each strip of kColumns columns.
  // Depths past the end are zero bytes, which add nothing whatever code they meet.
  void pack(Index depth, Index steps, uint8_t* strips, Index strip_bytes) const {
    Index channel = depth / job_.taps(), tap = depth % job_.taps();
    const Index width = padded, used = count;
    for (Index step = 0; step < steps; ++step) {
      Line lines[4];
      for (int i = 0; i < 4; ++i) {
        lines[i] = line(channel, tap, gathered_ + i * width);
        if (++tap == job_.taps()) tap = 0, ++channel;
      }
      for (Index j = 0; j < used; j += sizeof(Bytes)) {
        uint8_t* to = strips + j / kColumns * strip_bytes + step * kStepBytes + j % kColumns * 4;
        interleave(lines[0].at(j), lines[1].at(j), lines[2].at(j), lines[3].at(j), to);
      }
    }
  }

 private:
#if defined(WIDE_BYTES)
  using Bytes = uint8_t __attribute__((vector_size(64)));
#else
  using Bytes = uint8_t __attribute__((vector_size(16)));
#endif

  // One depth of every column: the levels, and the zero level wherever the kernel overhangs.
  struct Line {
    const uint8_t *levels, *inside, *padding;
    Bytes at(Index j) const {
      return (load<Bytes>(levels + j) & load<Bytes>(inside + j)) | load<Bytes>(padding + j);
    }
  };

  // If the output has the input's shape, a line is the channel itself, shifted.
  Line line(Index channel, Index tap, uint8_t* spare) const {
    if (channel >= job_.in.channels) {
      std::memset(spare, 0, padded);
      return {spare, spare, spare};
    }
    const uint8_t *levels = job_.in.bytes + channel * job_.in.stride,
                  *inside = inside_ + tap * padded;
    const Index shift = shifts_[tap], used = count, *corners = corners_;
    if (keeps_shape_) return {levels + (corners[0] + shift), inside, padding_ + tap * padded};
    for (Index j = 0; j < used; ++j) spare[j] = levels[inside[j] ? corners[j] + shift : 0];
    return {spare, inside, padding_ + tap * padded};
  }

  // Writes a[0] b[0] c[0] d[0] a[1] b[1] and so on.
  static void interleave(Bytes a, Bytes b, Bytes c, Bytes d, uint8_t* to) {
#if defined(WIDE_BYTES)
    // Unpacking stays within each quarter of a vector, so the words are first transposed.
    auto turned = [](Bytes x) {
      return __m512i(
          SHUFFLE(Ints, Ints(x), Ints(x), 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    };
    const __m512i w = turned(a), x = turned(b), y = turned(c), z = turned(d);
    const __m512i ab[] = {_mm512_unpacklo_epi8(w, x), _mm512_unpackhi_epi8(w, x)};
    const __m512i cd[] = {_mm512_unpacklo_epi8(y, z), _mm512_unpackhi_epi8(y, z)};
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      store(to + 128 * half, _mm512_unpacklo_epi16(ab[half], cd[half]));
      store(to + 128 * half + 64, _mm512_unpackhi_epi16(ab[half], cd[half]));
    }
#else
    using Shorts = uint16_t __attribute__((vector_size(16)));
    const Shorts ab[] = {
        Shorts(SHUFFLE(Bytes, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)),
        Shorts(SHUFFLE(Bytes, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31))};
    const Shorts cd[] = {
        Shorts(SHUFFLE(Bytes, c, d, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)),
        Shorts(SHUFFLE(Bytes, c, d, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31))};
    for (int half = 0; half < 2; ++half) {
      store(to + 32 * half, SHUFFLE(Shorts, ab[half], cd[half], 0, 8, 1, 9, 2, 10, 3, 11));
      store(to + 32 * half + 16, SHUFFLE(Shorts, ab[half], cd[half], 4, 12, 5, 13, 6, 14, 7, 15));
    }
#endif
  }

  const Product& job_;
  const bool keeps_shape_;
  uint8_t *const inside_, *const padding_;  // [taps, padded]
  Index *const shifts_, *const corners_;    // a tap's place in a patch, and a patch's in a channel
  uint8_t* const gathered_;
};
