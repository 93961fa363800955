// Attention that never holds its scores, with both products in 16-bit integers.
//
// Queries lie across the lanes, so the softmax needs no sum over lanes. It is the online one: each
// block of keys is weighted by its own largest score, and then merged into a running result.
#include <cmath>

#include "runtime.h"
#include "tile.h"

struct Attention {
  const float *queries, *keys, *values;  // [images, heads * width, tokens]
  const float* bias;                     // [images, key_count], added to the scores; may be null
  float* out;                            // like the queries
  // Room for each head's keys and values in 16 bits, and their scales: see `Head`.
  int16_t* rounded;
  float* scales;
  Index images, heads, width, query_count, key_count;
  double scale;
};

namespace {

// The sum over a block, of weights times values, must fit 32 bits: 128 * 32,000 * 511 < 2^31.
constexpr Index kKeyBlock = 128;
constexpr float kLargestWeight = 32000, kLargestValue = 511;
constexpr Index kStripsInTask = 128 / kColumns;  // they share each block of keys while it is cached
constexpr float kNoScore = -1e30f;

struct Head {
  Index width, keys_padded;  // rounded up to a pair, and to a block
  int16_t* keys;             // [keys_padded, width]
  int16_t* values;           // [blocks, width, kKeyBlock]
  float* scales;             // of each channel of the values, and then of the keys

  Head(const Attention& job, Index head)
      : width(round_up(job.width, 2)),
        keys_padded(round_up(job.key_count, kKeyBlock)),
        keys(job.rounded + 2 * head * keys_padded * width),
        values(keys + keys_padded * width),
        scales(job.scales + head * (width + 1)) {}

  // The largest query or key for which a score fits 32 bits.
  float largest() const { return std::min(32000.0f, std::sqrt(2e9f / width)); }
};

// Returns the scale that takes the largest of the values to `largest`, or NaN if one is not finite.
Floats scale_for(Floats magnitude, Floats poison, float largest) {
  return max(magnitude / largest, splat(1e-30f)) + poison;
}

float scale_for(const float* x, Index count, float largest) {
  Floats magnitude{}, poison{};
  for (Index i = 0; i < count; i += kLanes) {
    const Floats value = load_some(x + i, count - i);
    magnitude = max(magnitude, max(value, -value)), poison += value * 0;
  }
  return max_of(scale_for(magnitude, Floats{}, largest)) + sum_of(poison);
}

// Returns the rounded values in the low 16 bits of each lane.
Words round_to_shorts(Floats x) { return Words(x + kRounder) & 0xFFFF; }

void round_head(const Attention& job, Index number) {
  const Head head(job, number);
  const Index count = job.key_count, start = number * job.width * count;
  std::fill_n(head.keys, 2 * head.keys_padded * head.width, 0);
  std::fill_n(head.scales, head.width, 0.0f);
  const float key_scale = head.scales[head.width] =
      scale_for(job.keys + start, job.width * count, head.largest());
  for (Index c = 0; c < job.width; ++c)
    head.scales[c] = scale_for(job.values + start + c * count, count, kLargestValue);
  for (Index i = 0; i < count; i += kLanes) {
    for (Index c = 0; c < job.width; ++c) {
      const Index at = start + c * count + i;
      const Words keys = round_to_shorts(load_some(job.keys + at, count - i) / key_scale);
      const Floats values = load_some(job.values + at, count - i) / head.scales[c];
      for (int lane = 0; lane < kLanes; ++lane)
        head.keys[(i + lane) * head.width + c] = int16_t(keys[lane]);
      using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
      store(head.values + (i / kKeyBlock * head.width + c) * kKeyBlock + i % kKeyBlock,
            __builtin_convertvector(round_to_shorts(values), Shorts));
    }
  }
}

// kColumns queries, with their running result.
struct Strip {
  Words* queries;  // [width / 2, kVectors]: pairs of channels
  Floats* result;  // [width, kVectors]
  Floats scale[kVectors], peak[kVectors], total[kVectors];
};

void start_strip(const Attention& job, const Head& head, const float* queries, Index count,
                 Strip& strip) {
  std::fill_n(strip.result, head.width * kVectors, Floats{});
  for (int v = 0; v < kVectors; ++v) {
    auto channel = [&](Index c) {
      const bool present = c < job.width && v * kLanes < count;
      return present ? load_some(queries + c * job.query_count + v * kLanes, count - v * kLanes)
                     : Floats{};
    };
    Floats magnitude{}, poison{};
    for (Index c = 0; c < job.width; ++c) {
      const Floats x = channel(c);
      magnitude = max(magnitude, max(x, -x)), poison += x * 0;
    }
    const Floats scale = scale_for(magnitude, poison, head.largest()), inverse = 1 / scale;
    for (Index c = 0; c < head.width; c += 2) {
      strip.queries[c / 2 * kVectors + v] =
          round_to_shorts(channel(c) * inverse) | round_to_shorts(channel(c + 1) * inverse) << 16;
    }
    strip.scale[v] = scale * (head.scales[head.width] * float(job.scale) * kLog2E);
    strip.peak[v] = splat(kNoScore);
    strip.total[v] = strip.scale[v] * 0;  // a NaN leaves by way of the total
  }
}

Floats weight(Floats score_below_peak) { return exp2(max(score_below_peak, splat(-100))); }

// Merges the block of `count` keys from `first` on, an even number, into the strip's result.
void attend(const Head& head, Index first, Index count, const float* bias, Strip& strip) {
  Floats scores[kKeyBlock][kVectors], peak[kVectors], scale[kVectors];
  std::fill_n(peak, kVectors, splat(kNoScore));
  std::copy_n(strip.scale, kVectors, scale);
  for_tiles<Ints>(count, [&](Index key, auto tile) {
    tile.template multiply<dot_shorts>(strip.queries, head.keys + (first + key) * head.width,
                                       2 * head.width, head.width / 2);
    tile.each([&](int row, int column, Ints sum) {
      const int v = column / kLanes;
      peak[v] = max(peak[v], scores[key + row][v] = to_floats(sum) * scale[v] + bias[key + row]);
    });
  });

  Words weights[kKeyBlock / 2][kVectors];
  Floats kept[kVectors], added[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const Floats block_peak = peak[v];
    Ints total{};
    for (Index key = 0; key < count; key += 2) {
      auto rounded = [&](Index k) {
        return Words(exp2<false>(max(scores[k][v] - block_peak, splat(-30))) * kLargestWeight +
                     kRounder);
      };
      weights[key / 2][v] = (rounded(key) & 0xFFFF) | rounded(key + 1) << 16;
      total = dot_shorts(total, Ints(weights[key / 2][v]), 0x00010001 - Ints{});
    }
    const Floats highest = max(strip.peak[v], block_peak);
    kept[v] = weight(strip.peak[v] - highest), added[v] = weight(block_peak - highest);
    strip.total[v] = strip.total[v] * kept[v] + to_floats(total) * added[v];
    strip.peak[v] = highest;
  }

  Floats* results = strip.result;
  for_tiles<Ints>(head.width, [&](Index channel, auto tile) {
    tile.template multiply<dot_shorts>(
        weights, head.values + first * head.width + channel * kKeyBlock, 2 * kKeyBlock, count / 2);
    tile.each([&](int row, int column, Ints sum) {
      const int v = column / kLanes;
      Floats& result = results[(channel + row) * kVectors + v];
      result = result * kept[v] + to_floats(sum) * added[v];
    });
  });
}

void run_task(const Attention& job, Index number, Index first_query) {
  const Head head(job, number);
  const Index count = std::min(kStripsInTask * kColumns, job.query_count - first_query);
  const Index start = number * job.width * job.query_count + first_query,
              used = ceil_div(count, kColumns);
  Scratch scratch;
  Words* queries = scratch.take<Words>(used * head.width / 2 * kVectors);
  Floats* results = scratch.take<Floats>(used * head.width * kVectors);
  Strip strips[kStripsInTask];
  for (Index s = 0; s < used; ++s) {
    strips[s].queries = queries + s * head.width / 2 * kVectors;
    strips[s].result = results + s * head.width * kVectors;
    start_strip(job, head, job.queries + start + s * kColumns, count - s * kColumns, strips[s]);
  }
  float poison = 0;
  for (Index first = 0; first < job.key_count; first += kKeyBlock) {
    const Index keys = std::min(kKeyBlock, job.key_count - first);
    float bias[kKeyBlock + 1] = {};
    for (Index k = 0; job.bias && k < keys; ++k) {
      bias[k] =
          std::max(job.bias[number / job.heads * job.key_count + first + k] * kLog2E, kNoScore);
      poison += bias[k] * 0;
    }
    bias[keys] = 2 * kNoScore;  // for the key that makes an odd count even
    for (Index s = 0; s < used; ++s) attend(head, first, round_up(keys, 2), bias, strips[s]);
  }
  for (Index c = 0; c < job.width; ++c) {
    for (Index j = 0; j < count; j += kLanes) {
      const Strip& strip = strips[j / kColumns];
      const Index v = j % kColumns / kLanes;
      const Floats mean = strip.result[c * kVectors + v] / strip.total[v];
      store_some(job.out + start + c * job.query_count + j, mean * head.scales[c] + poison,
                 count - j);
    }
  }
}

}  // namespace

EXPORT bool attention(const Pool* pool, const Attention* job) {
  const Index heads = job->images * job->heads, width = kStripsInTask * kColumns;
  const Index across = ceil_div(job->query_count, width);
  return pool->run(heads, [&](Index head) { round_head(*job, head); }) &&
         pool->run(heads * across,
                   [&](Index task) { run_task(*job, task / across, task % across * width); });
}
