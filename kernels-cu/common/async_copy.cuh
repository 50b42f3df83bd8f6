// cp.async: copies from global to shared memory that bypass the registers (sm_80 and later).
#pragma once

#include "shared_memory.cuh"

namespace moeloom {

// Fills kBytes (4, 8 or 16) at `target` with the first `valid` bytes at `source`, then zeros.
// Both addresses are multiples of kBytes. Nothing is read when `valid` is 0.
template <int kBytes = 16>
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, uint32_t valid) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(valid)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                 "n"(kBytes), "r"(valid)
                 : "memory");
  }
}

// Like copy_async with all 16 bytes or none valid, which takes far fewer instructions. It does
// nothing unless `wanted`, without the branch that would keep copies from being issued in a burst.
__device__ __forceinline__ void copy_chunk_async(uint32_t target, const void* source, bool valid,
                                                 bool wanted = true) {
  asm volatile(
      "{\n.reg .pred zeros, wanted;\nsetp.eq.u32 zeros, %2, 0;\nsetp.ne.u32 wanted, %3, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeros;\n}" ::"r"(target),
      "l"(source), "r"(uint32_t{valid}), "r"(uint32_t{wanted})
      : "memory");
}

// Closes the group of this thread's copies since the last commit.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace moeloom
