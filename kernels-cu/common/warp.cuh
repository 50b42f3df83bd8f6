// Warp-wide primitives, for one-dimensional blocks of whole warps.
#pragma once

#include <cstdint>

namespace moeloom {

constexpr uint32_t kFullWarp = 0xffffffffu;

__device__ __forceinline__ uint32_t lane_index() { return threadIdx.x % 32; }

__device__ __forceinline__ uint64_t grid_warp_index() {
  return static_cast<uint64_t>(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
}

// The sum over each aligned group of kLanes lanes, with the same bits in all of them.
template <int kLanes = 32>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
}

// The maximum over each aligned group of kLanes lanes, ignoring NaN.
template <int kLanes = 32>
__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
}

}  // namespace moeloom
