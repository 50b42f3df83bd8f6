// Adds up what several tiles each computed a part of, in a fixed order.
#include "../common/element.cuh"
#include "../common/launch.cuh"

namespace moeloom {

struct PartialSumParams {
  const float* parts;      // [count, length]
  const uint32_t* places;  // where each sum's terms are in a part, with ~0 for none; null: in order
  void* output;            // rows of `width`
  uint64_t length;
  uint64_t row_stride;
  uint32_t width;
  uint32_t count;
  uint32_t accumulate;
};

template <typename T>
__device__ __forceinline__ void sum_parts(const PartialSumParams& p) {
  const uint64_t index = grid_thread_index();
  wait_for_inputs();
  if (index >= p.length) return;
  const uint64_t place = p.places ? p.places[index] : index;
  float sum = 0.0f;
  if (!p.places || place != ~0u) {
#pragma unroll 8
    for (uint32_t part = 0; part < p.count; ++part) sum += p.parts[part * p.length + place];
  }
  T& target = static_cast<T*>(p.output)[index / p.width * p.row_stride + index % p.width];
  target = from_float<T>(p.accumulate ? to_float(target) + sum : sum);
}

MOELOOM_FLOAT_KERNELS(sum_parts, PartialSumParams, 256)

}  // namespace moeloom
