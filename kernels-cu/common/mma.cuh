// Warp-level tensor-core products and their fragment loads (sm_80 and later).
#pragma once

#include "element.cuh"
#include "shared_memory.cuh"

namespace moeloom {

// Loads four 8×8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and gets
// elements 2(l % 4) and the next of row l / 4 of each matrix, or of its transpose.
template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(uint32_t (&fragment)[4], uint32_t row_address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row_address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row_address));
  }
}

// sum[16,8] += a[16,16] · b[8,16]ᵀ. `a` is rows 0-7 then 8-15 of columns 0-7, then of columns 8-15.
// Lane l holds sum[l / 4][2(l % 4)] and the next column, then the same of row l / 4 + 8.
template <typename T>
__device__ __forceinline__ void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b_low,
                                    uint32_t b_high) {
#define MOELOOM_MMA(type)                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (std::is_same_v<T, __half>) {
    MOELOOM_MMA("f16");
  } else {
    MOELOOM_MMA("bf16");
  }
#undef MOELOOM_MMA
}

// Which dimension of an operand is dense: the one summed over, or the other.
enum class Major { kDepth, kExtent };

}  // namespace moeloom
