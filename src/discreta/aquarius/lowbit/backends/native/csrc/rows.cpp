// A Linear with float weights, for the few rows of a time embedding. torch would first copy 16-bit
// weights to 32 bits, and the last bits of its result depend on the number of rows.
#include "runtime.h"

struct RowsProduct {
  const float* x;       // [count, inputs]
  const void* weights;  // [outputs, inputs], where inputs is a multiple of 32
  const float* bias;    // may be null
  float* out;           // [count, outputs]
  Index count, inputs, outputs;
  Index is_half;  // whether the weights have 16 bits, or 32
};

namespace {

Floats widened(const uint16_t* from) { return load_halves(from); }
Floats widened(const float* from) { return load(from); }

template <class Weight>
bool multiply(const Pool& pool, const RowsProduct job) {
  constexpr Index kRowsInTask = 64;
  return pool.run(ceil_div(job.outputs, kRowsInTask), [&](Index task) {
    for (Index row = task * kRowsInTask; row < std::min(job.outputs, (task + 1) * kRowsInTask);
         ++row) {
      for (Index i = 0; i < job.count; ++i) {
        const float* x = job.x + i * job.inputs;
        const Weight* weights = static_cast<const Weight*>(job.weights) + row * job.inputs;
        Floats even{}, odd{};
        for (Index k = 0; k < job.inputs; k += 2 * kLanes) {
          even += widened(weights + k) * load(x + k);
          odd += widened(weights + k + kLanes) * load(x + k + kLanes);
        }
        job.out[i * job.outputs + row] = sum_of(even + odd) + (job.bias ? job.bias[row] : 0);
      }
    }
  });
}

}  // namespace

EXPORT bool rows_product(const Pool* pool, const RowsProduct* job) {
  return job->is_half ? multiply<uint16_t>(*pool, *job) : multiply<float>(*pool, *job);
}
