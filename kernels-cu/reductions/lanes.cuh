// The defined order of the exact reductions. Lane j of 256 takes elements j, j + 256, ... by fused
// multiply-add; then lane j adds lane j + s, for s = 128, 64, ... 1.
//
// A thread owns N neighbouring lanes, so a row takes 256 / N threads.
#pragma once

#include "../common/element.cuh"
#include "../common/warp.cuh"

namespace moeloom {

constexpr int kLanes = 256;

// The total of the lanes, in every thread of the row. `shared` has a float for each lane.
template <int N>
__device__ __forceinline__ float sum_lanes(const float (&own)[N], float* shared) {
  Vector<float, N>::rounded([&](int i) { return own[i]; }).store(shared + threadIdx.x * N % kLanes);
  if constexpr (kLanes / N == 32) {
    __syncwarp();
  } else {
    __syncthreads();
  }
  float sums[kLanes / 32];
#pragma unroll
  for (int i = 0; i < kLanes / 32; ++i) sums[i] = shared[32 * i + lane_index()];
#pragma unroll
  for (int distance = kLanes / 64; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < distance; ++i) sums[i] = __fadd_rn(sums[i], sums[i + distance]);
  }
  return warp_sum(sums[0]);
}

}  // namespace moeloom
