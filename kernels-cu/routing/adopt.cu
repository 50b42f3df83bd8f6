// Makes a caller's ids and weights safe to run: one thread for each slot.
#include <cmath>

#include "../common/launch.cuh"
#include "../packing/no_row.cuh"
#include "inputs.cuh"

namespace moeloom {

struct AdoptParams {
  ExpertIds ids;
  const void* weights;
  uint32_t* clean_ids;
  float* clean_weights;
  uint64_t slots;
  int64_t experts;
};

template <typename T>
__device__ __forceinline__ void adopt(const AdoptParams& p) {
  const uint64_t slot = grid_thread_index();
  wait_for_inputs();
  if (slot >= p.slots) return;
  const int64_t id = p.ids[slot];
  const float weight = to_float(static_cast<const T*>(p.weights)[slot]);
  const bool routed = id >= 0 && id < p.experts;
  p.clean_ids[slot] = routed ? id : kNoRow;
  p.clean_weights[slot] = routed ? weight : id == -1 || id == p.experts ? 0.0f : NAN;
}

MOELOOM_FLOAT_KERNELS(adopt, AdoptParams, 256)

}  // namespace moeloom
