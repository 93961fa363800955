// One range for each image, after GroupNorm and SiLU if asked. A convolution needs this, because
// it sums over several pixels.
#include <cmath>

#include "rounding.h"
#include "runtime.h"

namespace {

constexpr Index kValuesInTask = 1 << 14;

struct Moments {
  float mean, variance, low, high;
  float gain = 1, shift = 0;  // the affine map that the norm comes to for this channel
};

Moments measure(const float* x, Index count) {
  const float origin = x[0];  // sums around a value of the row do not cancel
  Floats sum[2] = {}, squares[2] = {}, low[2] = {splat(origin), splat(origin)};
  Floats high[2] = {low[0], low[0]};
  auto include = [&](Floats value, int chain) {
    const Floats centred = value - origin;
    sum[chain] += centred;
    squares[chain] += centred * centred;
    low[chain] = min(low[chain], value);
    high[chain] = max(high[chain], value);
  };
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    include(load(x + i), 0);
    include(load(x + i + kLanes), 1);
  }
  for (; i < count; i += kLanes) include(load_some(x + i, count - i, origin), 0);
  const float mean = sum_of(sum[0] + sum[1]) / count, power = sum_of(squares[0] + squares[1]);
  const float least = min_of(min(low[0], low[1])), most = max_of(max(high[0], high[1]));
  // Squares overflow long before their values do, but they are NaN only if a value is.
  const bool finite = !std::isnan(power) && std::isfinite(least) && std::isfinite(most);
  return {origin + mean, power / count - mean * mean, least, finite ? most : NAN};
}

// Turns one group's statistics into the gain and shift of each of its channels.
void normalise(const Rounding& job, Moments* group, Index first, Index count) {
  double mean = 0, variance = 0;
  for (Index c = 0; c < count; ++c) mean += group[c].mean;
  mean /= count;
  for (Index c = 0; c < count; ++c)
    variance += group[c].variance + (group[c].mean - mean) * (group[c].mean - mean);
  const double inverse = 1 / std::sqrt(std::max(variance / count, 0.0) + job.epsilon);
  for (Index c = 0; c < count; ++c) {
    group[c].gain = float(job.gain[first + c] * inverse);
    group[c].shift = float(job.shift[first + c] - mean * group[c].gain);
  }
}

// Returns the first half of the lanes, each twice.
template <int... Lane>
Floats each_twice(Floats values, std::integer_sequence<int, Lane...>) {
  return SHUFFLE(Ints, values, values, (Lane / 2)...);
}

// Calls write(values, pixel, how many pixels may follow) for each vector of a channel, after the
// norm and SiLU.
template <class Write>
void transform(const Rounding& job, const float* x, Moments moments, Write write) {
  const Index count = job.pixels(), width = job.half_width;
  const bool activate = job.silu;
  auto read = [&](Index i) {
    const Floats value = load_some(x + i, count - i) * moments.gain + moments.shift;
    return activate ? silu(value) : value;
  };
  if (!width) {
    for (Index i = 0; i < count; i += kLanes) write(read(i), i, count - i);
    return;
  }
  for (Index row = 0; row < count; row += width) {
    for (Index i = 0; i < width; i += kLanes / 2) {
      const Floats values = each_twice(read(row + i), kEachLane);
      for (const Index start : {4 * row, 4 * row + 2 * width})
        write(values, start + 2 * i, 2 * (width - i));
    }
  }
}

// Sets an image's loud channels aside, and gives it a range. The extremes of each channel give
// those after the norm and SiLU, without another pass.
void plan_image(const Rounding& job, Index image, Moments* moments) {
  const Levels out = job.out;
  const Index channels = out.channels, size = channels / job.groups, column = image * out.pixels;
  for (Index c = 0; job.gain && c < channels; c += size)
    normalise(job, moments + c, image * job.gain_stride + c, size);
  const Index padded = round_up(channels, kLanes);
  float *lows = Scratch().take<float>(3 * padded), *highs = lows + padded, *peaks = highs + padded;
  std::fill_n(lows, 2 * padded, 0.0f);
  for (Index c = 0; c < channels; ++c) {
    lows[c] = moments[c].low * moments[c].gain + moments[c].shift;
    highs[c] = moments[c].high * moments[c].gain + moments[c].shift;
  }
  Floats poison{};
  for (Index c = 0; c < channels; c += kLanes) {
    const Floats a = load(lows + c), b = load(highs + c);
    const Floats low = job.silu ? max(min(a, b), splat(kLeastSilu)) : min(a, b);
    const Floats high = job.silu ? silu(max(a, b)) : max(a, b);
    poison += a * 0 + b * 0;
    store(lows + c, low);
    store(highs + c, high);
    store(peaks + c, max(magnitude(low), magnitude(high)));
  }
  Loud& loud = out.loud_at(image, 0);
  find_loud(peaks, channels, job.loud_ratio, loud);
  for (Index place = 0; place < loud.count; ++place) {
    const Index c = loud.channels[place];
    float* to = out.loud_values + place * out.stride + column;
    transform(job, job.channel(image, c), moments[c],
              [&](Floats values, Index i, Index count) { store_some(to + i, values, count); });
    lows[c] = highs[c] = moments[c].gain = moments[c].shift = 0;
  }
  Floats low{}, high{};
  for (Index c = 0; c < channels; c += kLanes) {
    low = min(low, load(lows + c));
    high = max(high, load(highs + c));
  }
  const Grid grid(splat(min_of(low)), splat(max_of(high)), splat(sum_of(poison)));
  std::fill_n(out.scales + column, out.pixels, grid.scale[0]);
  std::fill_n(out.zeros + column, out.pixels, grid.zero[0] - kLevelShift);
}

bool round_image(const Pool& pool, const Rounding& job, Index image) {
  const Levels out = job.out;
  const Index batch = ceil_div(kValuesInTask, out.pixels), column = image * out.pixels;
  auto each_channel = [&](auto work) {
    return pool.run(ceil_div(out.channels, batch), [&](Index task) {
      for (Index c = task * batch; c < std::min(out.channels, (task + 1) * batch); ++c) work(c);
    });
  };
  Moments* moments = reinterpret_cast<Moments*>(job.moments) + image * out.channels;
  if (!each_channel([&](Index c) { moments[c] = measure(job.channel(image, c), job.pixels()); }) ||
      !pool.run(1, [&](Index) { plan_image(job, image, moments); }))
    return false;
  const Grid grid(out.scales[column], out.zeros[column] + kLevelShift);
  return each_channel([&](Index c) {
    transform(
        job, job.channel(image, c), moments[c],
        [grid, bytes = out.bytes + c * out.stride + column](Floats values, Index i, Index count) {
          store_some(bytes + i, grid.round(values), count);
        });
  });
}

}  // namespace

EXPORT bool round_images(const Pool* pool, const Rounding* job) {
  // If there are enough images, each has one thread, and stays in its cache between the passes.
  const Pool alone{nullptr, 1};
  const bool are_many =
      job->out.images >= 4 * pool->threads || job->out.images % pool->threads == 0;
  return (are_many ? *pool : alone).run(job->out.images, [&](Index image) {
    if (!round_image(are_many ? alone : *pool, *job, image)) throw std::bad_alloc();
  });
}
