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
#if defined(PATH_AVX2) || defined(PATH_AVX_VNNI)  // compilers make a long job of the plain form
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
constexpr Index kStrip = 32, kStripVectors = kStrip / kLanes;

// Applies LayerNorm to a strip [channels, kStrip] in place.
void layer_norm(const Rounding& job, Floats* strip) {
  const Index channels = job.out.channels;
  Floats mean[kStripVectors] = {}, spread[kStripVectors] = {};
  auto each = [&](auto visit) {
    for (Index c = 0; c < channels; ++c) {
      for (Index v = 0; v < kStripVectors; ++v) visit(strip[c * kStripVectors + v], c, v);
    }
  };
  each([&](Floats x, Index, Index v) { mean[v] += x; });
  for (Floats& sum : mean) sum /= float(channels);
  each([&](Floats x, Index, Index v) { spread[v] += (x - mean[v]) * (x - mean[v]); });
  for (Floats& squares : spread) {
    for (int lane = 0; lane < kLanes; ++lane) {
      squares[lane] = 1 / std::sqrt(squares[lane] / channels + float(job.epsilon));
    }
  }
  each([&](Floats& x, Index c, Index v) {
    x = (x - mean[v]) * spread[v] * job.gain[c] + job.shift[c];
  });
}

void round_strip(const Rounding& job, Index image, Index first) {
  const Levels out = job.out;
  const Index count = std::min(kStrip, out.pixels - first), column = image * out.pixels + first;
  Floats* strip = Scratch().take<Floats>(out.channels * kStripVectors);
  for (Index c = 0; c < out.channels; ++c) {
    const float* x = job.x + (image * out.channels + c) * out.pixels + first;
    if (c + 8 < out.channels) {  // the channels lie too far apart for the CPU to foresee
      __builtin_prefetch(x + 8 * out.pixels);
      __builtin_prefetch(x + 8 * out.pixels + count - 1);
    }
    for (Index i = 0; i < kStrip; i += kLanes) {
      strip[c * kStripVectors + i / kLanes] = i < count ? load_some(x + i, count - i) : Floats{};
    }
  }
  if (job.gain) layer_norm(job, strip);
  for (Index i = 0; i < count; i += kLanes) {
    const Floats* values = strip + i / kLanes;
    Floats low{}, high{}, poison{};
    for (Index c = 0; c < out.channels; ++c) {
      const Floats x = values[c * kStripVectors];
      low = min(low, x), high = max(high, x), poison = Floats(Ints(poison) | Ints(x * 0));
    }
    const Grid grid(low, high, poison);
    store_some(out.scales + column + i, grid.scale, count - i);
    store_some(out.zeros + column + i, grid.zero - float(kLevelShift), count - i);
    for (Index c = 0; c < out.channels; ++c) {
      store_some(out.bytes + c * out.stride + column + i, grid.round(values[c * kStripVectors]),
                 count - i);
    }
  }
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
