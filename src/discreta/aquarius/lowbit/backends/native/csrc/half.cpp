// A Linear whose weights stay in 16 bits, for the few rows of a time embedding. torch would first
// copy the whole weight to 32 bits, which takes several times as long as the product.
#include "runtime.h"

struct HalfProduct {
  const float* x;           // [count, inputs]
  const uint16_t* weights;  // [outputs, inputs], where inputs is a multiple of 32
  const float* bias;        // may be null
  float* out;               // [count, outputs]
  Index count, inputs, outputs;
};

EXPORT bool half_product(const Pool* pool, const HalfProduct* request) {
  const HalfProduct job = *request;
  constexpr Index kRowsInTask = 64;
  return pool->run(ceil_div(job.outputs, kRowsInTask), [&](Index task) {
    for (Index row = task * kRowsInTask; row < std::min(job.outputs, (task + 1) * kRowsInTask);
         ++row) {
      for (Index i = 0; i < job.count; ++i) {
        const float* x = job.x + i * job.inputs;
        const uint16_t* weights = job.weights + row * job.inputs;
        Floats even{}, odd{};
        for (Index k = 0; k < job.inputs; k += 2 * kLanes) {
          even += load_halves(weights + k) * load(x + k);
          odd += load_halves(weights + k + kLanes) * load(x + k + kLanes);
        }
        job.out[i * job.outputs + row] = sum_of(even + odd) + (job.bias ? job.bias[row] : 0);
      }
    }
  });
}
