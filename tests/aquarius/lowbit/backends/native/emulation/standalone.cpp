// Checks a path's own instructions against scalar arithmetic: a whole Linear, folded and exact, and
// attention's 16-bit product. It needs no Python, so it runs under QEMU.
#include <cstdio>
#include <random>

#include "product.cpp"
#include "round_columns.cpp"

namespace {

std::mt19937 generator(0);
int between(int low, int high) { return low + int(generator() % (high - low + 1)); }

// The bits of a whole number from 1 to 127 in half precision.
uint16_t to_half(float value) { return uint16_t((load<uint32_t>(&value) >> 13) - (112 << 10)); }

struct Linear {
  static constexpr Index kOutputs = 29, kDepth = 640, kBlock = 384;
  std::vector<int> dense = std::vector<int>(kOutputs * kDepth);
  std::vector<uint8_t> codes = std::vector<uint8_t>(kOutputs * kDepth / 4);
  std::vector<uint16_t> scales;
  float row_terms[2][kOutputs] = {};

  explicit Linear(Index span) {
    Index at = 0;
    int scale = 0;
    for (Index block = 0; block < kDepth; block += kBlock) {
      for (Index row = 0; row < kOutputs; ++row) {
        for (Index depth = block; depth < std::min(block + kBlock, kDepth); ++depth, ++at) {
          if (depth % span == 0) scales.push_back(to_half(scale = between(1, 127)));
          const int code = between(-1, 1);
          codes[at / 64 * 16 + at % 16] |= (code + 1) << at / 16 % 4 * 2;
          row_terms[0][row] = 1;
          row_terms[1][row] += dense[row * kDepth + depth] = code * scale;
        }
      }
    }
    scales.resize(scales.size() + 16);
  }
};

// Each token is whole numbers that span 255, but for one loud channel, so it rounds to itself.
int wrong_outputs(Index tokens, Index span, bool is_folded) {
  constexpr Index kOutputs = Linear::kOutputs, kDepth = Linear::kDepth, kStride = 192;
  std::vector<float> x(tokens * kDepth), out(tokens * kOutputs);
  for (Index i = 0; i < tokens * kDepth; ++i) {
    const Index channel = i % kDepth;
    x[i] = channel < 100 ? -100 + channel % 2 * 255 : channel == 500 ? 999 : between(-100, 155);
  }
  std::vector<uint8_t> bytes((kDepth + 1) * kStride);
  std::vector<float> scales(tokens), zeros(tokens), loud_values(kMostLoud * kStride);
  Loud loud[2];
  const Pool pool{nullptr, 1};

  Rounding rounding{};
  rounding.x = x.data();
  rounding.out = {bytes.data(), scales.data(), zeros.data(), loud,  loud_values.data(), 1,
                  kDepth,       tokens,        kStride,      kWidth};
  rounding.channels_last = true;
  rounding.loud_ratio = 1.5;
  round_columns(&pool, &rounding);

  const Linear layer(span);
  Product job{};
  job.in = rounding.out;
  job.weights = {layer.codes.data(),
                 layer.scales.data(),
                 layer.row_terms[0],
                 kOutputs,
                 kDepth,
                 Linear::kBlock,
                 span,
                 1,
                 is_folded};
  job.out = out.data();
  job.y = {1, 1, 1, 1, 0, 1};
  job.x = {tokens, tokens, 1, 1, 0, 1};
  job.outputs = kOutputs;
  job.channels_last = true;
  product(&pool, &job);

  int wrong = loud[0].count != 1;
  for (Index i = 0; i < tokens * kOutputs; ++i) {
    int sum = 0;
    for (Index c = 0; c < kDepth; ++c)
      sum += int(x[i / kOutputs * kDepth + c]) * layer.dense[i % kOutputs * kDepth + c];
    wrong += out[i] != float(sum);
  }
  return wrong;
}

int wrong_shorts() {
  int16_t a[2 * kLanes], b[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; ++i) {
    a[i] = int16_t(between(-32000, 32000));
    b[i] = int16_t(between(-32000, 32000));
  }
  const Ints sums = dot_shorts(Ints{} + 7, load<Ints>(a), load<Ints>(b));
  int wrong = 0;
  for (int i = 0; i < kLanes; ++i)
    wrong += sums[i] != 7 + a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return wrong;
}

}  // namespace

int main() {
  int wrong = 0;
  for (Index tokens : {3, 70}) {
    for (Index span : {16, 32, 128})
      wrong += wrong_outputs(tokens, span, true) + wrong_outputs(tokens, span, false);
  }
  for (int trial = 0; trial < 1000; ++trial) wrong += wrong_shorts();
  std::printf("%d results are wrong\n", wrong);
  return wrong != 0;
}
