// The loops around the tile. A task is a block of columns by a block of rows. For each block of
// depths it packs its columns once, and they stay in the second-level cache while one panel of
// weights after another is expanded, and multiplied with them all.
#include "panel.h"
#include "patches.h"

namespace {

constexpr Index kColumnBlock = kLanes == 16 ? 256 : 192;  // by the size of the second-level cache
constexpr Index kMostTilesInTask = 528 / kRows, kLeastTilesInTask = 96 / kRows;
constexpr Index kStripBytes = kDepthBlock / 4 * kStepBytes + 64;  // off a power of two
constexpr Index kSumsStride = kColumnBlock + kLanes;

Index output_rows(const Product& job) { return job.gated ? job.rows / 2 : job.rows; }
Index outputs_in_tile(const Product& job) { return job.gated ? kRows / 2 : kRows; }

// Returns the weight's row for a slot of a tile. A gated tile holds its own gates, in its second
// half. Slots past the last row repeat that row, and are not stored.
inline Index row_of(const Product& job, Index tile, Index slot) {
  const Index width = outputs_in_tile(job), rows = output_rows(job), half = slot >= width;
  return half * rows + std::min((tile - half) * width + slot, rows - 1);
}

// Adds one span's product with one strip of columns to `sums`. Inside a loop over the spans, the
// compiler would run out of registers.
template <bool IsFirst, int Vectors>
__attribute__((noinline)) void multiply(const uint8_t* levels, const int8_t* codes,
                                        const float* scales, Index length, float* sums) {
  Tile<Ints, kRows, Vectors> tile;
  tile.template multiply<dot_bytes, true>(levels, codes, Panel::kRowBytes, length / 4);
  tile.each([&](int row, int column, Ints sum) {
    float* to = sums + row * kSumsStride + column;
    const Floats term = to_floats(widen(sum)) * load<float>(scales + row);
    store(to, IsFirst ? term : load(to) + term);
  });
}

// The deepest layers have few pixels, so a strip may fill only some of a tile's vectors.
template <bool IsFirst>
auto multiplier(Index columns) {
  if (columns <= kLanes) return multiply<IsFirst, 1>;
  return columns <= 2 * kLanes ? multiply<IsFirst, 2> : multiply<IsFirst, kVectors>;
}

// Turns a tile's sums over levels into outputs.
template <bool Gated>
__attribute__((noinline)) void finish(const Product& job, const Patches& patches, Index tile,
                                      const float* sums) {
  const Index pixels = job.pixels(), rows = output_rows(job), width = outputs_in_tile(job);
  const float *scales = patches.scales, *zeros = patches.zeros, *residual = job.residual;
  float* out = job.out;
  Index image = patches.first / pixels, pixel = patches.first % pixels;
  for (Index begin = 0, end; begin < patches.count; begin = end, ++image, pixel = 0) {
    end = std::min(patches.count, begin + pixels - pixel);
    auto values_of = [&](Index slot) {
      const Index row = row_of(job, tile, slot);
      const float bias = job.bias ? job.bias[image * job.bias_stride + row] : 0,
                  total = job.row_sums[row];
      const float* from = sums + slot * kSumsStride;
      return [=](Index j) {
        return (load(from + j) - load(zeros + j) * total) * load(scales + j) + bias;
      };
    };
    for (Index slot = 0; slot < std::min(width, rows - tile * width); ++slot) {
      const auto value = values_of(slot), gate = values_of(Gated ? slot + width : slot);
      const Index at = (image * rows + tile * width + slot) * pixels + pixel - begin;
      auto write = [&](Index j, Index count) __attribute__((always_inline)) {
        Floats result = Gated ? value(j) * gelu(gate(j)) : value(j);
        if (residual) result += load_some(residual + at + j, count);
        store_some(out + at + j, result, count);
      };
      Index j = begin;
      for (; j + kLanes <= end; j += kLanes) write(j, kLanes);
      if (j < end) write(j, end - j);
    }
  }
}

// Asks for the memory of one strip of a tile's outputs, which lies in a distant line for each row.
void prefetch_outputs(const Product& job, Index at, Index rows) {
  for (Index row = 0, pixels = job.pixels(); row < rows; ++row, at += pixels) {
    for (Index j = 0; j < kColumns; j += 16) {
      __builtin_prefetch(job.out + at + j, 1, 2);
      if (job.residual) __builtin_prefetch(job.residual + at + j, 0, 2);
    }
  }
}

// Asks for a tile's weights while the one before it is multiplied.
void prefetch_weights(const Product& job, Index tile, Index depth) {
  for (Index slot = 0; slot < kRows; ++slot) {
    const Index row = row_of(job, tile, slot), start = row * job.depth() + depth;
    const Index bytes = std::min(kDepthBlock, job.depth() - depth) / 4;
    for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(job.codes + start / 4 + i);
    __builtin_prefetch(job.codes + start / 4 + bytes);
    __builtin_prefetch(job.scales + start / job.group_size);
  }
}

void run_task(const Product& job, Index first_column, Index columns, Index first_tile,
              Index tiles) {
  Scratch scratch;
  const Patches patches(job, first_column, columns, scratch);
  const Spans spans(job);
  const Index strip_count = patches.padded / kColumns;
  // With one block of depths a tile is finished at once, so all can use the same sums.
  const Index tile_stride = job.depth() > kDepthBlock ? kRows * kSumsStride : 0;
  float* all_sums = scratch.take<float>((tiles - 1) * tile_stride + kRows * kSumsStride);
  uint8_t* strips = scratch.take<uint8_t>(strip_count * kStripBytes);
  const Index pixel = first_column % job.pixels(),
              corner = (first_column - pixel) * output_rows(job) + pixel;
  Panel& panel = *scratch.take<Panel>(1);
  for (Index depth = 0; depth < job.depth(); depth += kDepthBlock) {
    const Index count = ceil_div(std::min(kDepthBlock, job.depth() - depth), spans.length);
    const bool is_last = depth + kDepthBlock >= job.depth();
    patches.pack(depth, count * spans.length / 4, strips, kStripBytes);
    for (Index tile = first_tile; tile < first_tile + tiles; ++tile) {
      const Index row = tile * outputs_in_tile(job),
                  rows = std::min(outputs_in_tile(job), output_rows(job) - row);
      float* sums = all_sums + (tile - first_tile) * tile_stride;
      for (Index pass = 0; pass < spans.passes; ++pass) {
        for (int slot = 0; slot < kRows; ++slot) {
          panel.expand(job, spans, slot, row_of(job, tile, slot) * job.depth() + depth, count,
                       pass);
        }
        prefetch_weights(job, tile + 1, depth);
        for (Index strip = 0; strip < strip_count; ++strip) {
          if (is_last && pixel + (strip + 1) * kColumns <= job.pixels())
            prefetch_outputs(job, corner + row * job.pixels() + strip * kColumns, rows);
          const Index left = columns - strip * kColumns;
          auto add = depth + pass == 0 ? multiplier<true>(left) : multiplier<false>(left);
          for (Index span = 0, at = 0; span < count; ++span, at += spans.length) {
            add(strips + strip * kStripBytes + at * kColumns, panel.codes() + at,
                panel.scales(span), spans.length, sums + strip * kColumns);
            add = multiplier<false>(left);
          }
        }
      }
      if (is_last) (job.gated ? finish<true> : finish<false>)(job, patches, tile, sums);
    }
  }
}

}  // namespace

EXPORT bool product(const Pool* pool, const Product* request) {
  const Product job = *request;
  const Index columns = job.columns(), tiles = ceil_div(output_rows(job), outputs_in_tile(job));
  const Index width = round_up(ceil_div(columns, ceil_div(columns, kColumnBlock)), kColumns);
  const Index across = ceil_div(columns, width);
  // Each block of rows packs the columns again, so rows are split only to give every thread work.
  const Index wanted = pool->threads > 1 ? ceil_div(4 * pool->threads, across) : 1;
  const Index height = std::clamp(ceil_div(tiles, wanted), kLeastTilesInTask, kMostTilesInTask);
  const Index down = ceil_div(tiles, height);
  expect_writes(job.out, columns * output_rows(job));
  return pool->run(across * down, [&](Index task) {
    const Index column = task / down * width, part = task % down;
    const Index first = tiles * part / down, last = tiles * (part + 1) / down;
    run_task(job, column, std::min(width, columns - column), first, last - first);
  });
}
