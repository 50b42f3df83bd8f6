// Bulk copies by the tensor memory accelerator (sm_90 and later).
#pragma once

#include "barrier.cuh"

namespace moeloom {

// From `CudaDevice::tensor_map`. It must stay in a __grid_constant__ kernel argument.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// True in exactly one lane of a converged warp. The compiler then issues TMA without a lane loop.
__device__ __forceinline__ bool elect_lane() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The place of a box in its tensor, dense dimension first. It may lie partly or wholly outside.
struct Box {
  const TensorMap* map;
  int32_t x, y, z;
};

// How long L2 should keep what a copy reads.
enum class Keep : uint32_t { kNormal, kBriefly };

__device__ __forceinline__ uint64_t cache_policy(Keep keep) {
  uint64_t normal, brief;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(brief));
  return keep == Keep::kBriefly ? brief : normal;
}

// Copies a box to `target` and counts all of its bytes on `barrier`.
__device__ __forceinline__ void load_box(uint32_t target, Box box, Barrier barrier,
                                         uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2,%3,%4}], [%5], %6;" ::"r"(target),
      "l"(box.map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier.address), "l"(policy)
      : "memory");
}

// Like load_box, to the same place in both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_pair(uint32_t target, Box box, Barrier barrier,
                                                  uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2,%3,%4}], [%5], %6, %7;" ::"r"(target),
      "l"(box.map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier.address), "h"(uint16_t{3}),
      "l"(policy)
      : "memory");
}

// Copies shared memory to a box, whose coordinates must not be negative, as a group of its own.
__device__ __forceinline__ void store_box(Box box, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1,%2,%3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(box.map),
      "r"(box.x), "r"(box.y), "r"(box.z), "r"(source)
      : "memory");
}

// Like store_box, adding to what is there.
__device__ __forceinline__ void add_box(Box box, uint32_t source) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1,%2,%3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(box.map),
      "r"(box.x), "r"(box.y), "r"(box.z), "r"(source)
      : "memory");
}

// Waits until all but the last kPending of this thread's stores have read their shared memory.
template <int kPending>
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace moeloom
