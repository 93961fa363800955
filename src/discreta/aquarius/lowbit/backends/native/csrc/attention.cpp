// Attention that never holds its scores, with both products in 8 or 16 bits.
//
// Queries lie across the lanes, so the softmax needs no sum over lanes. It is the online one: each
// block of keys is weighted by its own largest score, and then merged into a running result.
//
// Each channel of the keys and of the values is rounded on its own range, so that a loud channel
// drowns no other. A key's step moves into the queries, and its middle changes no softmax.
#include "attention_formats.h"
#include "tokens.h"

struct Range {
  float middle, radius;  // the radius is NaN if a value is not finite
};

struct Attention {
  Operand queries, keys, values, out;
  const float* bias;  // [images, keys], added to the scores; may be null
  // Room for each head's rounded keys and values, and their ranges: see `Head`.
  uint16_t* rounded;
  Range* ranges;
  Index images, heads, width;
  double scale, epsilon;
};

namespace {

constexpr Index kBlock = Tokens::kMost;
constexpr float kNoScore = -1e30f;
constexpr float kHiddenBelow = 5000;  // diffusers hides a key with a bias of -10,000

// Hidden keys at the end pad a text to its batch's longest. They are left out, or they would widen
// the ranges.
Index shown_keys(const Attention& job, Index image) {
  Index count = job.keys.tokens;
  if (!job.bias) return count;
  const float* bias = job.bias + image * count;
  const float least = *std::max_element(bias, bias + count) - kHiddenBelow;
  while (bias[count - 1] < least) --count;
  return count;
}

template <class Format>
struct Head {
  using Element = typename Format::Element;
  static constexpr Index kInWord = 4 / sizeof(Element);

  const Attention& job;
  const Index image, head, shown, width, blocks;  // the width is padded
  Element* const keys;                            // [blocks, kBlock, width]
  Element* const values;                          // [blocks, width, kBlock]
  Range *const key_ranges, *const value_ranges;

  Head(const Attention& request, Index number)
      : job(request),
        image(number / job.heads),
        head(number % job.heads),
        shown(shown_keys(job, image)),
        width(round_up(job.width, Format::kStep)),
        blocks(ceil_div(job.keys.tokens, kBlock)),
        keys(reinterpret_cast<Element*>(job.rounded) + 2 * number * blocks * kBlock * width),
        values(keys + blocks * kBlock * width),
        key_ranges(job.ranges + 2 * number * width),
        value_ranges(key_ranges + width) {}

  // Returns the words that hold element(0), element(1) and so on.
  template <class Get>
  __attribute__((always_inline)) static Words word_of(Get element) {
    Words word{};
#pragma GCC unroll 4
    for (int i = 0; i < kInWord; ++i) word |= Format::encode(element(i)) << i * 32 / kInWord;
    return word;
  }

  void round_keys() const {
    const float largest = Format::largest_key(width);
    round(job.keys, key_ranges, keys, largest, [&](const Tokens& block, Index first) {
      for (Index v = 0; v < block.vectors(); ++v) {
        for (Index c = 0; c < width; c += kLanes * kInWord) {
          const Index used = std::min<Index>(kLanes, (width - c) / kInWord);
          Words square[kLanes] = {};
          for (Index w = 0; w < used; ++w) {
            square[w] = word_of(
                [&](int i) { return block.at(c + w * kInWord + i, v) + Format::kKeyOffset; });
          }
          transpose(square);
          for (Index i = 0; i < kLanes; ++i) {
            Element* row = keys + (first + v * kLanes + i) * width + c;
            used == kLanes ? store(row, square[i]) : void(std::memcpy(row, square + i, 4 * used));
          }
        }
      }
    });
  }

  void round_values() const {
    round(job.values, value_ranges, values, Format::kLargestValue,
          [&](const Tokens& block, Index first) {
            typedef Element Narrow __attribute__((vector_size(kLanes * sizeof(Element))));
            for (Index c = 0; c < width; ++c) {
              for (Index v = 0; v < block.vectors(); ++v) {
                store(values + first * width + c * kBlock + v * kLanes,
                      __builtin_convertvector(Format::encode(block.at(c, v)), Narrow));
              }
            }
          });
  }

 private:
  // Finds each channel's range, and calls put(block, first token) with values of at most `largest`.
  template <class Put>
  void round(const Operand& x, Range* ranges, Element* rounded, float largest, Put put) const {
    Scratch scratch;
    Tokens block(job.width, job.epsilon, scratch);
    Floats *low = scratch.take<Floats>(width), *high = scratch.take<Floats>(width), poison{};
    for (Index first = 0; first < shown; first += kBlock) {
      block.read(x, image, head, first, shown);
      for (Index c = 0; c < width; ++c) {
        Floats least = first ? low[c] : block.at(c, 0), most = first ? high[c] : least, zero{};
        for (Index v = 0; v < block.vectors(); ++v) {
          const Floats value = block.at(c, v);
          least = min(least, value), most = max(most, value), zero += value * 0;
        }
        low[c] = least, high[c] = most, poison += zero;
      }
    }
    for (Index c = 0; c < width; ++c) {
      const float least = min_of(low[c]), most = max_of(high[c]), middle = least / 2 + most / 2;
      ranges[c] = {middle, std::max(most - middle, middle - least) + sum_of(poison)};
    }
    // The keys that pad the last block have no weight, but must be numbers.
    const Index last = (shown - 1) / kBlock * kBlock;
    std::fill_n(rounded + last * width, kBlock * width, 0);
    // Backwards, since the last block is at hand.
    for (Index first = last; first >= 0; first -= kBlock) {
      if (first < last) block.read(x, image, head, first, shown);
      for (Index c = 0; c < job.width; ++c) {
        const float middle = ranges[c].middle, gain = largest / std::max(ranges[c].radius, 1e-30f);
        for (Index v = 0; v < block.vectors(); ++v)
          block.at(c, v) = (block.at(c, v) - middle) * gain;
      }
      put(block, first);
    }
  }
};

Floats weight(Floats score_below_peak) { return exp2(max(score_below_peak, splat(-100))); }

// A few vectors of queries, with their running result.
template <class Format>
struct Strip {
  static constexpr Index kStrip = Format::kStrip, kInWord = Head<Format>::kInWord;

  Words* queries;  // [width / kInWord, kStrip]
  Floats* result;  // [width, kStrip]
  Floats scale[kStrip], peak[kStrip], total[kStrip];

  // Rounds the block's queries from vector `first` on.
  void start(const Head<Format>& head, const Tokens& block, Index first) {
    const float largest = Format::largest_key(head.width);
    std::fill_n(result, head.width * kStrip, Floats{});
    for (Index v = 0; v < kStrip; ++v) {
      const Index source = std::min(first + v, block.vectors() - 1);
      auto channel = [&](Index c) { return block.at(c, source) * head.key_ranges[c].radius; };
      Floats magnitude = splat(1e-30f), poison{};
      for (Index c = 0; c < head.width; ++c) {
        const Floats x = channel(c);
        magnitude = max(max(x, -x), magnitude), poison += x * 0;
      }
      const Floats gain = largest / magnitude;
      for (Index c = 0; c < head.width; c += kInWord)
        queries[c / kInWord * kStrip + v] =
            head.word_of([&](int i) { return channel(c + i) * gain; });
      scale[v] = magnitude * float(head.job.scale * kLog2E / largest / largest);
      peak[v] = splat(kNoScore);
      total[v] = poison;  // a NaN leaves by way of the total
    }
  }

  // Merges the block of `count` keys from `first` on into the result.
  __attribute__((noinline)) void attend(const Head<Format>& head, Index first, Index count,
                                        const float* bias) {
    const Index width = head.width;
    Floats scores[kBlock * kStrip], highest[kStrip], factor[kStrip];
    std::fill_n(highest, kStrip, splat(kNoScore));
    std::copy_n(scale, kStrip, factor);
    Format::template multiply<true>(
        queries, head.keys + first * width, width, width, count, scores,
        [&](Index key, int v, Floats sum) {
          highest[v] = max(highest[v], scores[key * kStrip + v] = sum * factor[v] + bias[key]);
        });

    Words weights[kBlock / kInWord * kStrip];
    Floats kept[kStrip], added[kStrip];
    for (int v = 0; v < kStrip; ++v) {
      const Floats block_peak = highest[v];
      typename Format::Sum sum{};
      for (Index key = 0; key < count; key += kInWord) {
        const Words word = head.word_of([&](int i) {
          const Floats below = max(scores[(key + i) * kStrip + v] - block_peak, splat(-30));
          return Format::dithered(exp2<false>(below) * Format::kLargestWeight, key + i);
        });
        weights[key / kInWord * kStrip + v] = word;
        sum = Format::add_up(sum, word);
      }
      const Floats both = max(peak[v], block_peak);
      kept[v] = weight(peak[v] - both), added[v] = weight(block_peak - both);
      total[v] = total[v] * kept[v] + __builtin_convertvector(sum, Floats) * added[v];
      peak[v] = both;
    }

    for (Index channel = 0; channel < width; channel += kBlock) {
      Floats* results = result + channel * kStrip;
      Format::template multiply<false>(
          weights, head.values + first * width + channel * kBlock, kBlock, count,
          std::min(kBlock, width - channel), scores, [&](Index c, int v, Floats sum) {
            results[c * kStrip + v] = results[c * kStrip + v] * kept[v] + sum * added[v];
          });
    }
  }
};

// The strips of a block of queries share each block of keys while it is in the cache.
template <class Format>
void run_task(const Head<Format> head, Index first_query) {
  constexpr Index kStrip = Format::kStrip;
  const Attention& job = head.job;
  [[maybe_unused]] const Format format{};
  Scratch scratch;
  Tokens block(job.width, job.epsilon, scratch);
  block.read(job.queries, head.image, head.head, first_query, job.queries.tokens);
  Strip<Format> strips[kBlock / kLanes / kStrip];
  const Index used = ceil_div(block.vectors(), kStrip);
  for (Index s = 0; s < used; ++s) {
    strips[s].queries = scratch.take<Words>(head.width / head.kInWord * kStrip);
    strips[s].result = scratch.take<Floats>(head.width * kStrip);
    strips[s].start(head, block, s * kStrip);
  }
  float live = job.bias ? 0 : 1, poison = 0;  // as in torch, a query with every key hidden gets 0
  for (Index first = 0; first < head.shown; first += kBlock) {
    const Index keys = std::min(kBlock, head.shown - first);
    float bias[kBlock] = {};
    for (Index k = 0; job.bias && k < keys; ++k) {
      const float given = job.bias[head.image * job.keys.tokens + first + k];
      if (given > -INFINITY) live = 1;
      bias[k] = std::max(given * kLog2E, kNoScore);
      poison += bias[k] * 0;
    }
    std::fill(bias + keys, bias + kBlock, 2 * kNoScore);
    for (Index s = 0; s < used; ++s)
      strips[s].attend(head, first, round_up(keys, Format::kStep), bias);
  }
  for (Index v = 0; v < block.vectors(); ++v) {
    const Strip<Format>& strip = strips[v / kStrip];
    const Floats inverse = 1 / (strip.total[v % kStrip] * Format::kLargestValue) + poison;
    for (Index c = 0; c < job.width; ++c) {
      const Floats mean = strip.result[c * kStrip + v % kStrip] * inverse;
      block.at(c, v) = (mean * head.value_ranges[c].radius + head.value_ranges[c].middle) * live;
    }
  }
  block.write(job.out, head.image, head.head, first_query);
}

template <class Format>
bool run(const Pool& pool, const Attention& job) {
  const Index heads = job.images * job.heads, across = ceil_div(job.queries.tokens, kBlock);
  auto round = [&](Index task) {
    const Head<Format> head(job, task / 2);
    task % 2 ? head.round_values() : head.round_keys();
  };
  auto attend = [&](Index task) { run_task<Format>({job, task / across}, task % across * kBlock); };
  expect_writes(job.out.data, heads * job.width * job.out.tokens);
  return pool.run(2 * heads, round) && pool.run(heads * across, attend);
}

}  // namespace

EXPORT bool attention(const Pool* pool, const Attention* job) {
#if defined(PATH_AMX)
  return run<InBfloats>(*pool, *job);
#elif defined(PATH_AVX2)  // whose products of bytes can saturate
  return run<InShorts>(*pool, *job);
#else
  // Among fewer keys, attention is a small part of a step, and bytes' errors average out less.
  return job->keys.tokens < 1024 ? run<InShorts>(*pool, *job) : run<InBytes>(*pool, *job);
#endif
}
