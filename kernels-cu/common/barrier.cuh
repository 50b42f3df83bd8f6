// Shared-memory barriers (mbarrier) and clusters, for sm_90 and later.
#pragma once

#include "shared_memory.cuh"

namespace moeloom {

__device__ __forceinline__ uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The address, in block `rank` of the cluster, of what is at `address` in this block.
__device__ __forceinline__ uint32_t in_block(uint32_t address, uint32_t rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// Waits for every thread of the cluster, and makes initialised barriers visible across it.
__device__ __forceinline__ void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n"
      "barrier.cluster.wait;" ::
          : "memory");
}

// Orders this thread's earlier shared-memory accesses before later ones by TMA or wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An mbarrier, by its address. A phase ends once all arrivals and all expected bytes are in.
struct Barrier {
  uint32_t address;

  __device__ __forceinline__ void init(uint32_t arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives if `wanted`, with no branch. The address may be another block's, from `in_block`.
  __device__ __forceinline__ void arrive_in_cluster(bool wanted) const {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, "
        "[%0];\n}" ::"r"(address),
        "r"(uint32_t{wanted})
        : "memory");
  }

  // Arrives, and makes the phase wait for `bytes` more bytes of bulk copies.
  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier cp.async copies have landed.
  __device__ __forceinline__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Waits for the end of the phase with this parity. A new barrier counts as having ended parity 1.
  // Only a bug can keep a block's own pipeline from advancing, so the deadline traps.
  __device__ __forceinline__ void wait(uint32_t parity) const {
    asm volatile(
        "{\n"
        ".reg .pred ended, again;\n"
        ".reg .u32 tries;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@ended bra DONE;\n"
        "mov.u32 tries, 0;\n"
        "RETRY:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@ended bra DONE;\n"
        "add.u32 tries, tries, 1;\n"
        "setp.lt.u32 again, tries, 0x10000000;\n"
        "@again bra RETRY;\n"
        "trap;\n"
        "DONE:\n"
        "}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Writes 16 bytes at `target` in block `rank`, and arrives on that block's `barrier` with them.
__device__ __forceinline__ void send_to_block(uint32_t rank, uint32_t target, uint4 bits,
                                              Barrier barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%5], 16;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, "
      "[%5];" ::"r"(in_block(target, rank)),
      "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(in_block(barrier.address, rank))
      : "memory");
}

// A position in a ring of barriers: the slot, and the parity of its phase.
struct RingCursor {
  uint32_t slot = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(uint32_t slots) {
    if (++slot == slots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

}  // namespace moeloom
