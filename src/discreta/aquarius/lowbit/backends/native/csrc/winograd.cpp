// A 3 x 3 convolution with float weights, for the VAE's decoder, by Winograd's F(4 x 4, 3 x 3)
// (Lavin and Gray, 2016): 36 products give 16 outputs that would take 144.
//
// Images are channels-last here, so that both transforms work on whole vectors of channels.
#include "runtime.h"
#include "tile.h"

struct Winograd {
  const float* x;             // [images, height, width, inputs], or half as high and wide
  const float *gain, *shift;  // [images, inputs]; if given, x goes through them and then SiLU
  const float* kernels;       // [outputs, inputs, 3, 3]
  float* weights;         // room for them transformed: [36, outputs / kColumns, inputs, kColumns]
  const float* bias;      // [outputs]
  const float* residual;  // like the output, and added to it; may be null
  float* out;             // [images, height, width, outputs]
  Index images, height, width, inputs, outputs;
  Index upsample;  // 1 if each pixel of x stands for 2 x 2, and otherwise 0
};

struct ChannelSums {
  const float* x;  // [images, pixels, channels]
  float* out;      // [images, ceil(pixels / chunk), 2, channels]: sums, and sums of squares
  Index images, pixels, channels, chunk;
};

namespace {

constexpr Index kPatches = 72;  // in a task; the weights are read once for them all

struct Patch {
  Index image, top, left;  // of its 4 x 4 outputs

  Patch(const Winograd& job, Index number) {
    const Index across = ceil_div(job.width, 4), down = ceil_div(job.height, 4);
    image = number / (across * down), top = number / across % down * 4, left = number % across * 4;
  }
};

// The 36 matrices [kPatches, channels] between the transforms, with strides off a power of two.
struct Planes {
  Index row, plane;
  float* values;

  Planes(Index channels, Scratch& scratch)
      : row(channels + 16), plane(kPatches * row + 16), values(scratch.take<float>(36 * plane)) {}
};

// Bᵀ, on six values that lie `step` apart.
__attribute__((always_inline)) inline void spread(Floats* d, int step) {
  const Floats d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step],
               d5 = d[5 * step];
  const Floats a = d4 - 4 * d2, b = d3 - 4 * d1, c = d4 - d2, e = d3 - d1;
  d[0] = 4 * d0 - 5 * d2 + d4, d[5 * step] = 4 * d1 - 5 * d3 + d5;
  d[step] = a + b, d[2 * step] = a - b, d[3 * step] = c + 2 * e, d[4 * step] = c - 2 * e;
}

// Aᵀ, from six values that lie `step` apart to the first four.
__attribute__((always_inline)) inline void gather(Floats* m, int step) {
  const Floats a = m[step] + m[2 * step], b = m[step] - m[2 * step];
  const Floats c = m[3 * step] + m[4 * step], e = m[3 * step] - m[4 * step];
  m[0] += a + c, m[step] = b + 2 * e, m[2 * step] = a + 4 * c,
                 m[3 * step] = b + 8 * e + m[5 * step];
}

// G, from three values that lie `step` apart to six.
inline void widen_kernel(Floats* g, int step) {
  const Floats g0 = g[0], g1 = g[step], g2 = g[2 * step];
  const Floats a = (g0 + g2) * (-1.0f / 6), b = g1 * (-1.0f / 6),
               c = g0 * (1.0f / 24) + g2 * (1.0f / 6), e = g1 * (1.0f / 12);
  g[0] = g0 * 0.25f, g[5 * step] = g2;
  g[step] = a + b, g[2 * step] = a - b, g[3 * step] = c + e, g[4 * step] = c - e;
}

// Transformed weights are four times the size, so they are made for each call and not kept.
void transform_weights(const Winograd& job, Index first) {
  const Index inputs = job.inputs, plane = job.outputs * inputs;
  constexpr Index kRun = 16;  // inputs at a time: written singly, the 36 planes evict each other
  Floats g[kRun][kVectors][36];
  for (Index run = 0; run < inputs; run += kRun) {
    for (Index c = 0; c < kRun; ++c) {
      for (Index column = 0; column < kColumns; ++column) {
        const float* taps = job.kernels + ((first + column) * inputs + run + c) * 9;
        for (int i = 0; i < 9; ++i)
          g[c][column / kLanes][i / 3 * 6 + i % 3][column % kLanes] = taps[i];
      }
      for (Floats* points : g[c]) {
        for (int i = 0; i < 3; ++i) widen_kernel(points + i, 6);
        for (int i = 0; i < 6; ++i) widen_kernel(points + 6 * i, 1);
      }
    }
    for (int i = 0; i < 36; ++i) {
      float* to = job.weights + i * plane + first * inputs + run * kColumns;
      for (Index at = 0; at < kRun * kVectors; ++at)
        store(to + at * kLanes, g[at / kVectors][at % kVectors][i]);
    }
  }
}

void transform_input(const Winograd& job, Patch patch, float* to, Index plane) {
  const float* pixels[36];
  for (int i = 0; i < 36; ++i) {
    const Index y = patch.top + i / 6 - 1, x = patch.left + i % 6 - 1, up = job.upsample;
    const Index pixel =
        (patch.image * (job.height >> up) + (y >> up)) * (job.width >> up) + (x >> up);
    const bool inside = y >= 0 && y < job.height && x >= 0 && x < job.width;
    pixels[i] = inside ? job.x + pixel * job.inputs : nullptr;
  }
  for (Index c = 0; c < job.inputs; c += kLanes) {
    Floats d[36];
    if (job.gain) {
      const Floats gain = load(job.gain + patch.image * job.inputs + c),
                   shift = load(job.shift + patch.image * job.inputs + c);
      for (int i = 0; i < 36; ++i)
        d[i] = pixels[i] ? silu(load(pixels[i] + c) * gain + shift) : Floats{};
    } else {
      for (int i = 0; i < 36; ++i) d[i] = pixels[i] ? load(pixels[i] + c) : Floats{};
    }
    for (int i = 0; i < 6; ++i) spread(d + i, 6);
    for (int i = 0; i < 6; ++i) spread(d + 6 * i, 1);
    for (int i = 0; i < 36; ++i) store(to + i * plane + c, d[i]);
  }
}

void transform_output(const Winograd& job, Patch patch, const float* from, Index plane) {
  const Index down = std::min(Index{4}, job.height - patch.top),
              across = std::min(Index{4}, job.width - patch.left);
  const Index outputs = job.outputs, line = job.width * outputs;
  const Index corner = (patch.image * job.height + patch.top) * line + patch.left * outputs;
  const float* residual = job.residual;
  float* out = job.out;
  for (Index c = 0; c < outputs; c += kLanes) {
    Floats m[36];
    for (int i = 0; i < 36; ++i) m[i] = load(from + i * plane + c);
    for (int i = 0; i < 6; ++i) gather(m + i, 6);
    const Floats bias = load(job.bias + c);
    for (Index y = 0; y < down; ++y) {
      gather(m + 6 * y, 1);
      for (Index x = 0, at = corner + y * line + c; x < across; ++x, at += outputs) {
        store(out + at, m[6 * y + x] + bias + (residual ? load(residual + at) : Floats{}));
      }
    }
  }
}

// One of the 36 products, for an even `count` of patches.
void multiply(const Winograd& job, Index point, Index count, Planes in, Planes out) {
  const Index inputs = job.inputs, strip = inputs * kColumns,
              ahead = ceil_div(strip, count / kRows + 1);
  for (Index first = 0; first < job.outputs; first += kColumns) {
    const float* weights = job.weights + (point * job.outputs + first) * inputs;
    const bool is_last = point == 35 && first + kColumns == job.outputs;
    Index fetched = is_last ? strip : 0;
    for_tiles<Floats>(count, [&](Index patch, auto tile) {
      // The next strip comes from memory, a part with each tile.
      for (const Index end = std::min(strip, fetched + ahead); fetched < end; fetched += 16) {
        __builtin_prefetch(weights + strip + fetched, 0, 2);
      }
      tile.template multiply<multiply_add>(weights, in.values + point * in.plane + patch * in.row,
                                           4 * in.row, inputs);
      float* to = out.values + point * out.plane + patch * out.row + first;
      tile.each([&](int row, int column, Floats sum) { store(to + row * out.row + column, sum); });
    });
  }
}

}  // namespace

EXPORT bool winograd(const Pool* pool, const Winograd* request) {
  const Winograd job = *request;
  const Index patches = job.images * ceil_div(job.height, 4) * ceil_div(job.width, 4);
  const Index tasks = std::min(patches, round_up(ceil_div(patches, kPatches), pool->threads));
  expect_writes(job.weights, 36 * job.outputs * job.inputs);
  expect_writes(job.out, job.images * job.height * job.width * job.outputs);
  const bool ready = pool->run(job.outputs / kColumns,
                               [&](Index strip) { transform_weights(job, strip * kColumns); });
  return ready && pool->run(tasks, [&](Index task) {
    const Index first = patches * task / tasks, count = patches * (task + 1) / tasks - first;
    Scratch scratch;
    const Planes in(job.inputs, scratch), out(job.outputs, scratch);
    for (Index i = 0; i < round_up(count, 2); ++i) {
      transform_input(job, Patch(job, first + std::min(i, count - 1)), in.values + i * in.row,
                      in.plane);
    }
    for (Index point = 0; point < 36; ++point) multiply(job, point, round_up(count, 2), in, out);
    for (Index i = 0; i < count; ++i)
      transform_output(job, Patch(job, first + i), out.values + i * out.row, out.plane);
  });
}

// What GroupNorm needs of an image. Short chunks keep the float sums accurate.
EXPORT bool channel_sums(const Pool* pool, const ChannelSums* request) {
  const ChannelSums job = *request;
  const Index chunks = ceil_div(job.pixels, job.chunk);
  return pool->run(job.images * chunks, [&](Index task) {
    const Index first = task % chunks * job.chunk, count = std::min(job.chunk, job.pixels - first),
                channels = job.channels;
    const float* x = job.x + (task / chunks * job.pixels + first) * channels;
    float *sums = job.out + task * 2 * channels, *squares = sums + channels;
    std::fill_n(sums, 2 * channels, 0.0f);
    for (Index pixel = 0; pixel < count; ++pixel, x += channels) {
      for (Index c = 0; c < channels; c += kLanes) {
        const Floats value = load(x + c);
        store(sums + c, load(sums + c) + value);
        store(squares + c, load(squares + c) + value * value);
      }
    }
  });
}
