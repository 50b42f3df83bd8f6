// The arguments of kernels that stream rows.
#pragma once

#include "element.cuh"
#include "heads.cuh"

namespace moeloom {

// Contiguous parameters, stored either as f32 or in the kernel's element type.
struct Parameters {
  const void* values;
  uint64_t is_f32;

  // N neighbours from `index` on, which are aligned as a Vector of their stored type.
  template <typename T, int N>
  __device__ __forceinline__ Vector<float, N> load(uint64_t index) const {
    if (sizeof(T) == 4 || is_f32) {
      return Vector<float, N>::load(static_cast<const float*>(values) + index);
    }
    const auto stored = Vector<T, N>::load(static_cast<const T*>(values) + index);
    return Vector<float, N>::rounded([&](int i) { return stored[i]; });
  }
};

// Starts to bring the whole 16-byte chunks of a range into L2 (sm_90 and later). L2 is coherent,
// so this may come before wait_for_inputs, and hide the latency of memory behind the predecessor.
__device__ __forceinline__ void prefetch_range(const void* first, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  const uint64_t address = reinterpret_cast<uint64_t>(first);
  const uint64_t start = (address + 15) / 16 * 16, end = (address + bytes) / 16 * 16;
  if (start < end) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start),
                 "r"(static_cast<uint32_t>(end - start)));
  }
#endif
}

}  // namespace moeloom
