// A 1 x 1 convolution with float weights, and the copy between an image's two layouts. Each operand
// may have its pixels or its channels side by side.
#include "tile.h"
#include "tokens.h"

struct Pointwise {
  Operand x, other, out;  // the channels of `other`, if it has any, follow those of `x`
  const float* weights;   // [outputs, inputs + other_inputs]
  const float* bias;      // may be null
  Index images, inputs, other_inputs, outputs;
};

struct Copy {
  Operand from, to;
  Index images, channels;
};

namespace {

// Calls work(image, first pixel) for each block of pixels.
template <class Work>
bool each_block(const Pool& pool, Index images, Index pixels, Work work) {
  const Index blocks = ceil_div(pixels, Tokens::kMost);
  return pool.run(images * blocks,
                  [&](Index task) { work(task / blocks, task % blocks * Tokens::kMost); });
}

}  // namespace

EXPORT bool pointwise(const Pool* pool, const Pointwise* request) {
  const Pointwise job = *request;
  const Index pixels = job.out.tokens, depth = job.inputs + job.other_inputs;
  expect_writes(job.out.data, job.images * job.outputs * pixels);
  return each_block(*pool, job.images, pixels, [&](Index image, Index first) {
    Scratch scratch;
    Tokens x(job.inputs, 0, scratch), other(job.other_inputs, 0, scratch);
    Tokens out(job.outputs, 0, scratch);
    x.read(job.x, image, 0, first, pixels);
    if (job.other_inputs) other.read(job.other, image, 0, first, pixels);
    out.count = x.count;
    for (Index v = 0; v < x.vectors(); v += kVectors) {
      auto multiply = [&](Index row, auto tile) __attribute__((always_inline)) {
        auto add = [&](const Tokens& part, Index start,
                       Index channels) __attribute__((always_inline)) {
          tile.template multiply<multiply_add>(&part.at(0, v), job.weights + row * depth + start,
                                               sizeof(float) * depth, channels, Tokens::kRowBytes);
        };
        add(x, 0, job.inputs);
        if (job.other_inputs) add(other, job.inputs, job.other_inputs);
        tile.each([&](int r, int column, Floats sum) {
          out.at(row + r, v + column / kLanes) = sum + (job.bias ? job.bias[row + r] : 0);
        });
      };
      for_tiles<Floats>(job.outputs / 2 * 2, multiply);
      if (job.outputs % 2) multiply(job.outputs - 1, Tile<Floats, 1>{});
    }
    out.write(job.out, image, 0, first);
  });
}

EXPORT bool copy_pixels(const Pool* pool, const Copy* request) {
  const Copy job = *request;
  return each_block(*pool, job.images, job.to.tokens, [&](Index image, Index first) {
    Scratch scratch;
    Tokens block(job.channels, 0, scratch);
    block.read(job.from, image, 0, first, job.to.tokens);
    block.write(job.to, image, 0, first);
  });
}
