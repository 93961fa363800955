// One range for each pixel or token, after LayerNorm if asked.
#include <cmath>

#include "rounding.h"
#include "runtime.h"
#include "transpose.h"

namespace {

// A strip of columns fills whole cache lines of levels, so that no two threads write to one.
// It is also the longest run of columns that share their loud channels.
constexpr Index kWidth = 64;

// Columns of one image, copied side by side, because their channels lie far apart. They fill
// `Vectors` vectors, in which the lanes past the last column repeat the first.
template <int Vectors>
class Strip {
 public:
  Strip(const Rounding& job, Index image, Index first, Index count)
      : job_(job),
        out_(job.out),
        image_(image),
        first_(first),
        count_(count),
        column_(image * out_.pixels + first),
        padded_(round_up(out_.channels, kLanes)),
        values_(scratch_.take<Floats>(padded_ * Vectors)),
        peaks_(scratch_.take<float>(padded_)) {}

  void round() {
    std::fill(peaks_ + out_.channels, peaks_ + padded_, 0.0f);
    if (job_.channels_last) {
      copy_transposed();
      start([&](Index c) { return values_ + c * Vectors; });
    } else if (count_ < Vectors * kLanes) {
      copy_narrow();
      start([&](Index c) { return values_ + c * Vectors; });
    } else {
      start([&](Index c) {
        const float* from = job_.channel(image_, c) + first_;
        for (Index j = 0; j < Vectors * kLanes; j += 16)
          __builtin_prefetch(from + kChannelsAhead * out_.pixels + j);
        return from;
      });
    }
    if (set_loud_aside()) measure<false>([&](Index c, int v) { return values_[c * Vectors + v]; });
    write();
  }

 private:
  static constexpr Index kChannelsAhead = 6;

  template <class Visit>
  __attribute__((always_inline)) static void each_vector(Visit visit) {
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) visit(v);
  }

  void copy_narrow() {
    for (Index c = 0; c < out_.channels; ++c) {
      const float* from = job_.channel(image_, c) + first_;
      for (Index j = 0; j < Vectors * kLanes; j += kLanes)
        values_[c * Vectors + j / kLanes] =
            load_some(from + std::min(j, count_), count_ - j, *from);
    }
  }

  void copy_transposed() {
    const Index channels = out_.channels;
    for (int v = 0; v < Vectors; ++v) {
      const float* tokens[kLanes];
      for (int i = 0, j = v * kLanes; i < kLanes; ++i, ++j)
        tokens[i] = job_.x + (column_ + (j < count_ ? j : 0)) * channels;
      auto copy = [&](Index c, Index count) __attribute__((always_inline)) {
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = load_some(tokens[i] + c, count);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) values_[(c + i) * Vectors + v] = square[i];
      };
      Index c = 0;
      for (; c + kLanes <= channels; c += kLanes) copy(c, kLanes);
      if (c < channels) copy(c, channels - c);
    }
  }

  // Takes each channel from `source(channel)`, through the norm if there is one, and measures it.
  template <class Source>
  void start(Source source) {
    const Index channels = out_.channels;
    Floats* const values = values_;
    const char* from = nullptr;
    auto fetch = [&](Index c, int v) {
      if (v == 0) from = reinterpret_cast<const char*>(source(c));
      return load(from + v * kVectorBytes);
    };
    if (!job_.gain) return measure<true>(fetch);
    // Sums around a value of the column do not cancel.
    Floats origin[Vectors], mean[Vectors] = {}, spread[Vectors] = {};
    each_vector([&](int v) { origin[v] = fetch(0, v); });
    for (Index c = 0; c < channels; ++c) {
      each_vector([&](int v) {
        const Floats centred = values[c * Vectors + v] = fetch(c, v) - origin[v];
        mean[v] += centred;
        spread[v] += centred * centred;
      });
    }
    for (int v = 0; v < Vectors; ++v) {
      mean[v] /= float(channels);
      const Floats variance = max(Floats{}, spread[v] / float(channels) - mean[v] * mean[v]);
      for (int i = 0; i < kLanes; ++i)
        spread[v][i] = 1 / std::sqrt(variance[i] + float(job_.epsilon));
    }
    const float* gain = job_.gain + image_ * job_.gain_stride;
    const float* shift = job_.shift + image_ * job_.gain_stride;
    measure<true>([&](Index c, int v) {
      return (values[c * Vectors + v] - mean[v]) * spread[v] * gain[c] + shift[c];
    });
  }

  // Finds each column's range. The first time, it also keeps the values, and finds their peaks.
  template <bool IsFirst, class Value>
  __attribute__((always_inline)) void measure(Value value_at) {
    const Index channels = out_.channels;
    Floats* const values = values_;
    Floats low[Vectors] = {}, high[Vectors] = {}, poison[Vectors] = {};
    for (Index c = 0; c < channels; ++c) {
      Floats peak{};
      each_vector([&](int v) {
        const Floats value = value_at(c, v);
        low[v] = min(low[v], value);
        high[v] = max(high[v], value);
        if (!IsFirst) return;
        values[c * Vectors + v] = value;
        poison[v] += value * 0;
        peak = max(magnitude(value), peak);
      });
      if (IsFirst) peaks_[c] = max_of(peak);
    }
    for (int v = 0; v < Vectors; ++v) {
      if (IsFirst) poison_[v] = poison[v];
      grids_[v] = Grid(low[v], high[v], poison_[v]);
    }
  }

  // Moves each run's loud channels out of the strip, and returns whether there were any.
  bool set_loud_aside() {
    bool found = false;
    for (Index j = 0; j < count_; j += out_.run) {
      const Index length = std::min(out_.run, count_ - j);
      if (length < count_) {  // then each token is a run, and its channels are adjacent
        const float* token = job_.x + (column_ + j) * out_.channels;
        for (Index c = 0; c < out_.channels; c += kLanes)
          store(peaks_ + c, magnitude(load_some(token + c, out_.channels - c)));
      }
      Loud& loud = out_.loud_at(image_, first_ + j);
      find_loud(peaks_, out_.channels, job_.loud_ratio, loud);
      for (Index place = 0; place < loud.count; ++place) {
        float* values = reinterpret_cast<float*>(values_ + loud.channels[place] * Vectors) + j;
        std::copy_n(values, length, out_.loud_values + place * out_.stride + column_ + j);
        std::fill_n(values, length, 0.0f);
        found = true;
      }
    }
    return found;
  }

  void write() const {
    const Index count = count_, channels = out_.channels, stride = out_.stride;
    const Floats* values = values_;
    for (Index v = 0, j = 0; j < count; ++v, j += kLanes) {
      store_some(out_.scales + column_ + j, grids_[v].scale, count - j);
      store_some(out_.zeros + column_ + j, grids_[v].zero - float(kLevelShift), count - j);
    }
    uint8_t* to = out_.bytes + column_;
    for (Index c = 0; c < channels; ++c, to += stride, values += Vectors) {
      __builtin_prefetch(to + kChannelsAhead * stride, 1);
      each_vector([&](int v) {
        store_some(to + v * kLanes, grids_[v].round(values[v]), count - v * kLanes);
      });
    }
  }

  const Rounding& job_;
  const Levels out_;
  const Index image_, first_, count_, column_, padded_;
  Scratch scratch_;
  Floats* const values_;  // [channels, Vectors]
  float* const peaks_;    // [channels]: the largest magnitudes
  Floats poison_[Vectors];
  Grid grids_[Vectors];
};

}  // namespace

EXPORT bool round_columns(const Pool* pool, const Rounding* job) {
  const Index strips = ceil_div(job->out.pixels, kWidth);
  return pool->run(job->out.images * strips, [&](Index task) {
    const Index image = task / strips, first = task % strips * kWidth;
    const Index count = std::min(kWidth, job->out.pixels - first);
    if (count <= kWidth / 4) return Strip<kWidth / 4 / kLanes>(*job, image, first, count).round();
    Strip<kWidth / kLanes>(*job, image, first, count).round();
  });
}
