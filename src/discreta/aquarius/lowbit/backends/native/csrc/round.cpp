// Rounding activations [images, channels, pixels] to bytes, with the norm before it fused in.
// A range never spans images, so no image depends on the others in its batch.
#include <cmath>

#include "levels.h"
#include "runtime.h"

struct Rounding {
  const float* x;
  const float *gain, *shift;  // the norm's, [channels]; null without a norm
  float* moments;             // room for [images, channels, 6], if the range is an image's
  Levels out;
  Index groups;  // GroupNorm's
  Index silu;
  double epsilon;
};

namespace {

using Bytes = uint8_t __attribute__((vector_size(kLanes)));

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

  Bytes round(Floats x) const {
    const Floats level = min(max(x * inverse + zero, Floats{}), splat(255));
    return narrow(Ints(level + kRounder) ^ kLevelShift);
  }

  static Bytes narrow(Ints words) {
#if defined(WIDE_BYTES)  // compilers make a long job of the plain form
    return Bytes(_mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(words)));
#elif defined(PATH_AVX2) || defined(PATH_AVX_VNNI)
    const __m256i low = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0C080400));
    const __m128i both =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    return load<Bytes>(&both);
#else
    return __builtin_convertvector(words, Bytes);
#endif
  }
};

struct Moments {
  float mean, variance, low, high;
  float gain = 1, shift = 0;  // the affine map that the norm comes to for this channel
};

Moments measure(const float* x, Index count) {
  const float origin = x[0];  // sums around a value of the row do not cancel
  Floats sum{}, squares{}, low = splat(origin), high = low;
  for (Index i = 0; i < count; i += kLanes) {
    const Floats value = load_some(x + i, count - i, origin), centred = value - origin;
    sum += centred;
    squares += centred * centred;
    low = min(low, value);
    high = max(high, value);
  }
  const float mean = sum_of(sum) / count, variance = sum_of(squares) / count - mean * mean;
  // Squares overflow long before their values do, but they are NaN only if a value is.
  const bool finite =
      !std::isnan(sum_of(squares)) && std::isfinite(min_of(low)) && std::isfinite(max_of(high));
  return {origin + mean, variance, min_of(low), finite ? max_of(high) : NAN};
}

// Turns one group's statistics into the gain and shift of each of its channels.
void normalise(const Rounding& job, Moments* group, Index first, Index count) {
  double mean = 0, variance = 0;
  for (Index c = 0; c < count; ++c) mean += double(group[c].mean) / count;
  for (Index c = 0; c < count; ++c) {
    variance += (group[c].variance + (group[c].mean - mean) * (group[c].mean - mean)) / count;
  }
  const double inverse = 1 / std::sqrt(std::max(variance, 0.0) + job.epsilon);
  for (Index c = 0; c < count; ++c) {
    group[c].gain = float(job.gain[first + c] * inverse);
    group[c].shift = float(job.shift[first + c] - mean * group[c].gain);
  }
}

// The extremes of each channel give the range after the norm and SiLU, without another pass.
Grid plan_image(const Rounding& job, Moments* moments) {
  const Index channels = job.out.channels, size = channels / job.groups;
  for (Index c = 0; job.gain && c < channels; c += size) normalise(job, moments + c, c, size);
  float low = 0, high = 0, poison = 0;
  for (Moments* m = moments; m < moments + channels; ++m) {
    for (const float end : {m->low * m->gain + m->shift, m->high * m->gain + m->shift}) {
      low = std::min(low, end), high = std::max(high, end), poison += end * 0;
    }
  }
  if (job.silu) return {splat(std::max(low, kLeastSilu)), silu(splat(high)), splat(poison)};
  return {splat(low), splat(high), splat(poison)};
}

constexpr Index kValuesInTask = 1 << 14;
// A strip of columns fills whole cache lines of levels, so that no two threads write to one.
constexpr Index kStrip = 64, kStripVectors = kStrip / kLanes;

// Columns of one image, copied side by side, because their channels lie far apart.
struct Strip {
  Floats* values;  // [channels, kStripVectors]
  Index channels, vectors;

  // Calls visit(values, channel, vector).
  template <class Visit>
  void each(Visit visit) const {
    const Index count = channels;
    for (Index c = 0; c < count; ++c) {
      if (vectors == kStripVectors) {
#pragma GCC unroll 16
        for (Index v = 0; v < kStripVectors; ++v) visit(values[c * kStripVectors + v], c, v);
      } else {
        for (Index v = 0; v < vectors; ++v) visit(values[c * kStripVectors + v], c, v);
      }
    }
  }
};

void round_strip(const Rounding job, Index image, Index first) {
  const Levels out = job.out;
  const Index count = std::min(kStrip, out.pixels - first), column = image * out.pixels + first;
  const Strip strip{Scratch().take<Floats>(out.channels * kStripVectors), out.channels,
                    ceil_div(count, kLanes)};
  const float* x = job.x + image * out.channels * out.pixels + first;
  const bool is_whole = count % kLanes == 0;
  auto fetch = [=](Index c, Index v) {
    const float* from = x + c * out.pixels + v * kLanes;
    if (v * kLanes % 16 == 0 && c + 6 < out.channels) __builtin_prefetch(from + 6 * out.pixels);
    return is_whole ? load(from) : load_some(from, count - v * kLanes);
  };
  Floats low[kStripVectors] = {}, high[kStripVectors] = {}, poison[kStripVectors] = {};
  auto include = [&](Floats value, Index v) {
    low[v] = min(low[v], value), high[v] = max(high[v], value), poison[v] += value * 0;
  };
  if (job.gain) {
    // Sums around a value of the column do not cancel.
    Floats origin[kStripVectors], mean[kStripVectors] = {}, spread[kStripVectors] = {};
    for (Index v = 0; v < strip.vectors; ++v) origin[v] = fetch(0, v);
    strip.each([&](Floats& value, Index c, Index v) {
      const Floats centred = value = fetch(c, v) - origin[v];
      mean[v] += centred, spread[v] += centred * centred;
    });
    for (Index v = 0; v < strip.vectors; ++v) {
      mean[v] /= float(out.channels);
      const Floats variance = max(Floats{}, spread[v] / float(out.channels) - mean[v] * mean[v]);
      for (int i = 0; i < kLanes; ++i)
        spread[v][i] = 1 / std::sqrt(variance[i] + float(job.epsilon));
    }
    strip.each([&](Floats& value, Index c, Index v) {
      include(value = (value - mean[v]) * spread[v] * job.gain[c] + job.shift[c], v);
    });
  } else {
    strip.each([&](Floats& value, Index c, Index v) { include(value = fetch(c, v), v); });
  }
  Grid grids[kStripVectors];
  for (Index v = 0, i = 0; v < strip.vectors; ++v, i += kLanes) {
    grids[v] = Grid(low[v], high[v], poison[v]);
    store_some(out.scales + column + i, grids[v].scale, count - i);
    store_some(out.zeros + column + i, grids[v].zero - float(kLevelShift), count - i);
  }
  strip.each([&](Floats value, Index c, Index v) {
    uint8_t* to = out.bytes + c * out.stride + column + v * kLanes;
    store_some(to, grids[v].round(value), is_whole ? kLanes : count - v * kLanes);
  });
}

}  // namespace

// One range for each image, after GroupNorm and SiLU if asked. A convolution needs this, because
// it sums over several pixels.
EXPORT bool round_images(const Pool* pool, const Rounding* request) {
  const Rounding job = *request;
  const Levels out = job.out;
  const Index rows = out.images * out.channels, batch = ceil_div(kValuesInTask, out.pixels);
  auto each_row = [&](auto work) {
    return pool->run(ceil_div(rows, batch), [&](Index task) {
      for (Index row = task * batch; row < std::min(rows, (task + 1) * batch); ++row) work(row);
    });
  };
  Moments* moments = reinterpret_cast<Moments*>(job.moments);
  if (!each_row([&](Index row) { moments[row] = measure(job.x + row * out.pixels, out.pixels); }))
    return false;
  for (Index image = 0; image < out.images; ++image) {
    const Grid grid = plan_image(job, moments + image * out.channels);
    std::fill_n(out.scales + image * out.pixels, out.pixels, grid.scale[0]);
    std::fill_n(out.zeros + image * out.pixels, out.pixels, grid.zero[0] - kLevelShift);
  }
  return each_row([&](Index row) {
    const Index column = row / out.channels * out.pixels, count = out.pixels;
    const Grid grid(out.scales[column], out.zeros[column] + kLevelShift);
    const float gain = moments[row].gain, shift = moments[row].shift, *x = job.x + row * count;
    uint8_t* bytes = out.bytes + row % out.channels * out.stride + column;
    const bool activate = job.silu;
    for (Index i = 0; i < count; i += kLanes) {
      const Floats value = load_some(x + i, count - i) * gain + shift;
      store_some(bytes + i, grid.round(activate ? silu(value) : value), count - i);
    }
  });
}

// One range for each pixel or token, after LayerNorm if asked.
EXPORT bool round_columns(const Pool* pool, const Rounding* job) {
  const Index strips = ceil_div(job->out.pixels, kStrip);
  return pool->run(job->out.images * strips,
                   [&](Index task) { round_strip(*job, task / strips, task % strips * kStrip); });
}
