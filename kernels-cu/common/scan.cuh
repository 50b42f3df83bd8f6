// Prefix sums across a warp.
#pragma once

#include "warp.cuh"

namespace moeloom {

// The sum of `value` over this lane and those below it.
template <typename T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(kFullWarp, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

}  // namespace moeloom
