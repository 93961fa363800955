// The loops around the microkernels. A task is a block of columns by a block of rows. For each
// block of depths it packs its columns once, and they stay in the second-level cache while one
// panel of weights after another is expanded, and multiplied with them all.
#include "loud.h"
#include "transpose.h"

namespace {

constexpr Index kMostRowsInTask = 640, kLeastRowsInTask = 96;
constexpr Index kPanelSums = kPanelRows * kSumsStride;

bool is_folded(const Product& job) { return kCanFold && job.weights.is_folded; }

template <Gate gate>
inline Floats apply(Floats first, Floats second) {
  return gate == Gate::kGeglu ? first * gelu(second) : silu(first) * second;
}

// Turns a panel's sums over levels into outputs. With `channels_last` they replace the sums.
template <Gate gate>
__attribute__((noinline)) void finish(const Product& job, const Patches& patches, const Rows& rows,
                                      float* sums, const float* loud_sums) {
  constexpr bool kIsGated = gate != Gate::kNone;
  const Index pixels = job.channels_last ? job.columns() : job.pixels();
  const float *scales = patches.scales, *zeros = patches.zeros;
  const bool are_integers = is_folded(job);
  Index image = patches.first / pixels, pixel = patches.first % pixels;
  for (Index begin = 0, end; begin < patches.count; begin = end, ++image, pixel = 0) {
    end = std::min(patches.count, begin + pixels - pixel);
    auto values_of = [&](Index slot) {
      const Index row = rows.of_slot[slot], start = slot * kSumsStride;
      const float unit = job.weights.unit(row), total = job.weights.sum(row);
      float bias = job.bias ? job.bias[row] : 0;
      if (job.shift) bias += job.shift[image * job.shift_stride + row - job.first_row];
      return [=](Index j) __attribute__((always_inline)) {
        const Ints bits = load<Ints>(sums + start + j);
        const Floats quiet =
            (are_integers ? to_floats(bits) : Floats(bits)) - load(zeros + j) * total;
        const Floats loud = loud_sums ? load(loud_sums + start + j) : Floats{};
        return (quiet * load(scales + j) + loud) * unit + bias;
      };
    };
    for (Index slot = 0; slot < rows.outputs; ++slot) {
      const auto first = values_of(slot), second = values_of(slot + kIsGated * kPanelRows / 2);
      const Index output = rows.first_output + slot;
      const Index at = (image * job.outputs + output) * pixels + pixel;
      const float gain = job.gain ? job.gain[image * job.gain_stride + output] : 1;
      const float* residual = job.residual ? job.residual + at : nullptr;
      float* out = job.channels_last ? sums + slot * kSumsStride : job.out + at;
      auto write = [&](Index j, Index count) __attribute__((always_inline)) {
        const Floats value = kIsGated ? apply<gate>(first(j), second(j)) : first(j);
        const Floats added = residual ? load_some(residual + j - begin, count) : Floats{};
        store_some(out + j - begin, value * gain + added, count);
      };
      Index j = begin;
      for (; j + kLanes <= end; j += kLanes) write(j, kLanes);
      if (j < end) write(j, end - j);
    }
  }
}

// Writes `values` [rows, kSumsStride] to `out` [columns, stride].
void write_transposed(const float* values, Index rows, Index columns, float* out, Index stride) {
  for (Index column = 0; column < columns; column += kLanes) {
    for (Index row = 0; row < rows; row += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(values + (row + i) * kSumsStride + column);
      transpose(square);
      for (Index i = 0; i < std::min(Index{kLanes}, columns - column); ++i)
        store_some(out + (column + i) * stride + row, square[i], rows - row);
    }
  }
}

// Asks for the memory of one strip of a panel's outputs, which lies in many distant lines. Unless
// it is inlined, g++ takes a function that only prefetches for one without effect, and drops it.
__attribute__((always_inline)) inline void prefetch_outputs(const Product& job, const Rows& rows,
                                                            Index column) {
  const Index pixels = job.pixels(), pixel = column % pixels;
  Index at = (column - pixel) * job.outputs + rows.first_output * pixels + pixel;
  Index lines = rows.outputs, length = std::min(kStripColumns, pixels - pixel), stride = pixels;
  if (job.channels_last) {
    at = column * job.outputs + rows.first_output;
    lines = std::min(kStripColumns, job.columns() - column);
    length = rows.outputs;
    stride = job.outputs;
  }
  for (; lines > 0; --lines, at += stride) {
    for (Index j = 0; j < length; j += 16) {
      __builtin_prefetch(job.out + at + j, 1, 2);
      if (job.residual) __builtin_prefetch(job.residual + at + j, 0, 2);
    }
  }
}

class Task {
 public:
  Task(const Product& job, Index first_column, Index columns)
      : job_(job),
        patches_(job, first_column, columns, scratch_),
        loud_(job, patches_, scratch_),
        strip_bytes_(job.weights.block * kStripColumns + 64),  // off a power of two
        strips_(scratch_.take<uint8_t>(patches_.padded / kStripColumns * strip_bytes_)),
        panel_(*scratch_.take<Panel>(1)) {}

  void run(Index first_panel, Index panels) {
    const Weights& weights = job_.weights;
    // With one block of depths a panel is finished at once, so all can use the same sums.
    const bool keeps_sums = weights.width > weights.block || job_.channels_last;
    const Index panel_stride = keeps_sums ? kPanelSums : 0;
    float* all_sums = scratch_.take<float>(panels * panel_stride + 2 * kPanelSums);
    const auto finisher = job_.gate == Gate::kNone    ? finish<Gate::kNone>
                          : job_.gate == Gate::kGeglu ? finish<Gate::kGeglu>
                                                      : finish<Gate::kSwiglu>;
    for (Index depth = 0; depth < weights.width; depth += weights.block) {
      patches_.pack(depth, weights.block, strips_, strip_bytes_);
      for (Index i = 0; i < panels; ++i) {
        const Rows rows(job_, first_panel + i);
        float* sums = all_sums + i * panel_stride;
        for (Index pass = 0; pass < weights.passes; ++pass) multiply(rows, pass, depth, sums);
        if (is_last(depth)) finisher(job_, patches_, rows, sums, loud_.multiply(rows));
      }
    }
    if (job_.channels_last) {
      const Index first = first_panel * kPanelRows, stride = job_.outputs;
      write_transposed(all_sums, std::min(panels * kPanelRows, stride - first), patches_.count,
                       job_.out + patches_.first * stride + first, stride);
    }
  }

 private:
  bool is_last(Index depth) const { return depth + job_.weights.block >= job_.weights.width; }

  // Expands one panel, and multiplies it with every strip.
  void multiply(const Rows& rows, Index pass, Index depth, float* sums) {
    const Block block(job_.weights, pass, depth);
    const Index span = job_.weights.span, strips = ceil_div(patches_.count, kStripColumns);
    const bool folds = is_folded(job_);
    Lookahead ahead(block, rows, Rows::outputs_in_panel(job_));
    const Index requests = ceil_div(ahead.requests_left() - strips * block.length / 64, rows.slots);
    for (Index slot = 0; slot < rows.slots; ++slot) {
      for (Index i = 0; i < requests; ++i) ahead.request();
      if (folds)
        panel_.fold(block, span, rows.of_slot[slot], slot);
      else
        panel_.expand(block, rows.of_slot[slot], slot);
    }
    for (Index strip = 0, column = 0; strip < strips; ++strip, column += kStripColumns) {
      if (is_last(depth)) prefetch_outputs(job_, rows, patches_.first + column);
      const uint8_t* levels = strips_ + strip * strip_bytes_;
      microkernel(folds, rows.slots, patches_.count - column)(
          {panel_, levels, rows.slots, block.length, span, sums + column, depth + pass == 0},
          ahead);
    }
  }

  const Product& job_;
  Scratch scratch_;
  const Patches patches_;
  const LoudProduct loud_;
  const Index strip_bytes_;
  uint8_t* const strips_;
  Panel& panel_;
#if defined(PATH_AMX)
  const Tiles tiles_;
#endif
};

}  // namespace

EXPORT int can_fold() { return kCanFold; }

EXPORT bool product(const Pool* pool, const Product* request) {
  const Product job = *request;
  const Index columns = job.columns(), panels = ceil_div(job.outputs, Rows::outputs_in_panel(job));
  const Index width = round_up(ceil_div(columns, ceil_div(columns, kColumnBlock)), kVectorBytes);
  const Index across = ceil_div(columns, width);
  // Each block of rows packs the columns again, so rows are split only as far as the sums need, or
  // to give every thread the same work. Where the products are fastest, packing weighs most.
  const Index tasks = pool->threads == 1 ? 1 : pool->threads * (kLanes == 16 ? 1 : 4);
  Index down = std::max(ceil_div(tasks, across), ceil_div(panels, kMostRowsInTask / kPanelRows));
  while (across * down < 4 * tasks && across * down % pool->threads) ++down;
  down = std::min(down, ceil_div(panels, kLeastRowsInTask / kPanelRows));
  expect_writes(job.out, columns * job.outputs);
  return pool->run(across * down, [&](Index task) {
    const Index column = task / down * width, part = task % down;
    const Index first = panels * part / down, last = panels * (part + 1) / down;
    Task(job, column, std::min(width, columns - column)).run(first, last - first);
  });
}
