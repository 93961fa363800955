// A float operand in memory, and a block of its tokens or pixels, which lie across the lanes.
#pragma once

#include <cmath>

#include "runtime.h"
#include "transpose.h"

struct Operand {
  float* data;
  // Rotary positions, [2, width, tokens], or null. After an RMS norm, a channel becomes itself
  // times the first table, plus the other of its pair times the second.
  const float* turns;
  Index tokens;
  Index image, head, token, channel;  // strides, of which one of the last two is 1
};

class Tokens {
 public:
  static constexpr Index kMost = 128;
  static constexpr Index kChannelStep = 32;  // zero channels pad the width to a multiple of this
  static constexpr Index kStride = kMost / kLanes + 1;  // off a power of two
  static constexpr Index kRowBytes = kStride * sizeof(Floats);

  Index count = 0;

  Tokens(Index width, float epsilon, Scratch& scratch)
      : width_(width),
        epsilon_(epsilon),
        values_(scratch.take<Floats>(round_up(width, kChannelStep) * kStride)) {
    std::fill(values_ + width * kStride, values_ + round_up(width, kChannelStep) * kStride,
              Floats{});
  }

  Index vectors() const { return ceil_div(count, kLanes); }
  Floats& at(Index channel, Index vector) const { return values_[channel * kStride + vector]; }

  // Lanes past `end` repeat their vector's first token, so they widen no range.
  void read(const Operand x, Index image, Index head, Index first, Index end) {
    count = std::min(kMost, end - first);
    const float* from = x.data + image * x.image + head * x.head + first * x.token;
    if (x.token == 1) {
      for (Index c = 0; c < width_; ++c) {
        if (c + kAhead < width_) prefetch(from + (c + kAhead) * x.channel);
        for (Index v = 0; v < vectors(); ++v) at(c, v) = vector_of(from + c * x.channel, v);
      }
    } else {
      each_square([&](Index c, Index v, Floats(&square)[kLanes]) {
        for (Index i = 0; i < kLanes; ++i) {
          const Index token = v * kLanes + (v * kLanes + i < count ? i : 0);
          square[i] = load_some(from + token * x.token + c, width_ - c);
        }
        transpose(square);
        for (Index i = 0; i < kLanes; ++i) at(c + i, v) = square[i];
      });
    }
    if (x.turns) turn(x.turns + first, x.tokens);
  }

  void write(const Operand x, Index image, Index head, Index first) const {
    float* to = x.data + image * x.image + head * x.head + first * x.token;
    if (x.token == 1) {
      for (Index c = 0; c < width_; ++c) {
        for (Index v = 0; v < vectors(); ++v)
          store_some(to + c * x.channel + v * kLanes, at(c, v), count - v * kLanes);
      }
      return;
    }
    each_square([&](Index c, Index v, Floats(&square)[kLanes]) {
      for (Index i = 0; i < kLanes; ++i) square[i] = at(c + i, v);
      transpose(square);
      for (Index i = 0; i < std::min<Index>(kLanes, count - v * kLanes); ++i)
        store_some(to + (v * kLanes + i) * x.token + c, square[i], width_ - c);
    });
  }

 private:
  static constexpr Index kAhead = 4;  // channels, which lie far apart

  void prefetch(const float* row) const {
    for (Index i = 0; i < count; i += 16) __builtin_prefetch(row + i);
  }

  Floats vector_of(const float* row, Index v) const {
    const Index left = count - v * kLanes;
    return left >= kLanes ? load(row + v * kLanes)
                          : load_some(row + v * kLanes, left, row[v * kLanes]);
  }

  template <class Visit>
  void each_square(Visit visit) const {
    Floats square[kLanes];
    for (Index v = 0; v < vectors(); ++v) {
      for (Index c = 0; c < width_; c += kLanes) visit(c, v, square);
    }
  }

  void turn(const float* own, Index stride) {
    const float* other = own + width_ * stride;
    Floats norms[kStride];
    for (Index v = 0; v < vectors(); ++v) {
      Floats squares{};
      for (Index c = 0; c < width_; ++c) squares += at(c, v) * at(c, v);
      for (int i = 0; i < kLanes; ++i) norms[v][i] = 1 / std::sqrt(squares[i] / width_ + epsilon_);
    }
    for (Index c = 0; c < width_; c += 2) {
      for (Index v = 0; v < vectors(); ++v) {
        const Floats pair[] = {at(c, v) * norms[v], at(c + 1, v) * norms[v]};
        for (int i = 0; i < 2; ++i) {
          const Index row = (c + i) * stride;
          at(c + i, v) =
              pair[i] * vector_of(own + row, v) + pair[1 - i] * vector_of(other + row, v);
        }
      }
    }
  }

  const Index width_;
  const float epsilon_;
  Floats* const values_;
};
