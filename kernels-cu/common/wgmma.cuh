// Warpgroup tensor-core products from shared memory (sm_90a).
#pragma once

#include "mma.cuh"

namespace moeloom {

// Operands are boxes of 64 rows of 128 bytes, in the 128-byte swizzle.
constexpr uint32_t kBoxSide = 64;
constexpr uint32_t kBoxBytes = kBoxSide * 128;

// Describes the operand at `address`. A depth-major one is rows of 64 steps of the sum. An
// extent-major one is a row for each step, in one box for every 64 of its extent.
__device__ __forceinline__ uint64_t operand_descriptor(uint32_t address,
                                                       uint32_t eight_rows = 1024) {
  constexpr uint64_t kSwizzle128 = 1ull << 62;

  constexpr uint32_t kNextBox = (kBoxBytes >> 4) << 16;
  return kSwizzle128 | uint64_t{eight_rows >> 4} << 32 | (kNextBox | ((address & 0x3ffff) >> 4));
}

// The bytes between one wgmma's 16 steps of the sum and the next one's.
template <Major kMajor>
constexpr uint32_t kSliceBytes = kMajor == Major::kDepth ? 32 : 16 * 128;

// Must precede a batch of wgmma whose registers other instructions have touched.
__device__ __forceinline__ void begin_wgmma() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed batches are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of `sums` across a wait.
template <int kCount>
__device__ __forceinline__ void pin_registers(float* sums) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Moves registers between warpgroups. Each role must be one branch of a single if/else.
template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The inverse of load_matrices.
template <bool kTransposed>
__device__ __forceinline__ void store_matrices(uint32_t row_address,
                                               const uint32_t (&fragment)[4]) {
  if constexpr (kTransposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row_address),
        "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row_address),
                 "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
                 : "memory");
  }
}

// Inline PTX has no variadic operands, so each N lists its own: the index of four sums in the
// array, then their operand numbers.
// clang-format off
#define MOELOOM_SUMS_8(FIRST, NEXT) FIRST(0, 3, 4, 5, 6)
#define MOELOOM_SUMS_16(FIRST, NEXT) MOELOOM_SUMS_8(FIRST, NEXT) NEXT(4, 7, 8, 9, 10)
#define MOELOOM_SUMS_24(FIRST, NEXT) MOELOOM_SUMS_16(FIRST, NEXT) NEXT(8, 11, 12, 13, 14)
#define MOELOOM_SUMS_32(FIRST, NEXT) MOELOOM_SUMS_24(FIRST, NEXT) NEXT(12, 15, 16, 17, 18)
#define MOELOOM_SUMS_40(FIRST, NEXT) MOELOOM_SUMS_32(FIRST, NEXT) NEXT(16, 19, 20, 21, 22)
#define MOELOOM_SUMS_48(FIRST, NEXT) MOELOOM_SUMS_40(FIRST, NEXT) NEXT(20, 23, 24, 25, 26)
#define MOELOOM_SUMS_56(FIRST, NEXT) MOELOOM_SUMS_48(FIRST, NEXT) NEXT(24, 27, 28, 29, 30)
#define MOELOOM_SUMS_64(FIRST, NEXT) MOELOOM_SUMS_56(FIRST, NEXT) NEXT(28, 31, 32, 33, 34)
#define MOELOOM_SUMS_72(FIRST, NEXT) MOELOOM_SUMS_64(FIRST, NEXT) NEXT(32, 35, 36, 37, 38)
#define MOELOOM_SUMS_80(FIRST, NEXT) MOELOOM_SUMS_72(FIRST, NEXT) NEXT(36, 39, 40, 41, 42)
#define MOELOOM_SUMS_88(FIRST, NEXT) MOELOOM_SUMS_80(FIRST, NEXT) NEXT(40, 43, 44, 45, 46)
#define MOELOOM_SUMS_96(FIRST, NEXT) MOELOOM_SUMS_88(FIRST, NEXT) NEXT(44, 47, 48, 49, 50)
#define MOELOOM_SUMS_104(FIRST, NEXT) MOELOOM_SUMS_96(FIRST, NEXT) NEXT(48, 51, 52, 53, 54)
#define MOELOOM_SUMS_112(FIRST, NEXT) MOELOOM_SUMS_104(FIRST, NEXT) NEXT(52, 55, 56, 57, 58)
#define MOELOOM_SUMS_120(FIRST, NEXT) MOELOOM_SUMS_112(FIRST, NEXT) NEXT(56, 59, 60, 61, 62)
#define MOELOOM_SUMS_128(FIRST, NEXT) MOELOOM_SUMS_120(FIRST, NEXT) NEXT(60, 63, 64, 65, 66)
#define MOELOOM_SUMS_136(FIRST, NEXT) MOELOOM_SUMS_128(FIRST, NEXT) NEXT(64, 67, 68, 69, 70)
#define MOELOOM_SUMS_144(FIRST, NEXT) MOELOOM_SUMS_136(FIRST, NEXT) NEXT(68, 71, 72, 73, 74)
#define MOELOOM_SUMS_152(FIRST, NEXT) MOELOOM_SUMS_144(FIRST, NEXT) NEXT(72, 75, 76, 77, 78)
#define MOELOOM_SUMS_160(FIRST, NEXT) MOELOOM_SUMS_152(FIRST, NEXT) NEXT(76, 79, 80, 81, 82)
#define MOELOOM_SUMS_168(FIRST, NEXT) MOELOOM_SUMS_160(FIRST, NEXT) NEXT(80, 83, 84, 85, 86)
#define MOELOOM_SUMS_176(FIRST, NEXT) MOELOOM_SUMS_168(FIRST, NEXT) NEXT(84, 87, 88, 89, 90)
#define MOELOOM_SUMS_184(FIRST, NEXT) MOELOOM_SUMS_176(FIRST, NEXT) NEXT(88, 91, 92, 93, 94)
#define MOELOOM_SUMS_192(FIRST, NEXT) MOELOOM_SUMS_184(FIRST, NEXT) NEXT(92, 95, 96, 97, 98)
#define MOELOOM_SUMS_200(FIRST, NEXT) MOELOOM_SUMS_192(FIRST, NEXT) NEXT(96, 99, 100, 101, 102)
#define MOELOOM_SUMS_208(FIRST, NEXT) MOELOOM_SUMS_200(FIRST, NEXT) NEXT(100, 103, 104, 105, 106)
#define MOELOOM_SUMS_216(FIRST, NEXT) MOELOOM_SUMS_208(FIRST, NEXT) NEXT(104, 107, 108, 109, 110)
#define MOELOOM_SUMS_224(FIRST, NEXT) MOELOOM_SUMS_216(FIRST, NEXT) NEXT(108, 111, 112, 113, 114)
#define MOELOOM_SUMS_232(FIRST, NEXT) MOELOOM_SUMS_224(FIRST, NEXT) NEXT(112, 115, 116, 117, 118)
#define MOELOOM_SUMS_240(FIRST, NEXT) MOELOOM_SUMS_232(FIRST, NEXT) NEXT(116, 119, 120, 121, 122)
#define MOELOOM_SUMS_248(FIRST, NEXT) MOELOOM_SUMS_240(FIRST, NEXT) NEXT(120, 123, 124, 125, 126)
#define MOELOOM_SUMS_256(FIRST, NEXT) MOELOOM_SUMS_248(FIRST, NEXT) NEXT(124, 127, 128, 129, 130)
#define MOELOOM_NAMES(i, a, b, c, d) "%" #a ",%" #b ",%" #c ",%" #d
#define MOELOOM_MORE_NAMES(i, a, b, c, d) "," MOELOOM_NAMES(i, a, b, c, d)
#define MOELOOM_BIND(i, ...) , "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MOELOOM_WGMMA_AS(n, type, majors)                                                          \
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n"                                         \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {"                \
               MOELOOM_SUMS_##n(MOELOOM_NAMES, MOELOOM_MORE_NAMES) "}, %0, %1, p, 1, 1, " majors   \
               ";\n}" : "+l"(a), "+l"(b), "+r"(accumulate)                                         \
               MOELOOM_SUMS_##n(MOELOOM_BIND, MOELOOM_BIND))
#define MOELOOM_WGMMA_OF(n, type)                                                                  \
  if constexpr (kA == Major::kDepth) MOELOOM_WGMMA_AS(n, type, "0, 0");                            \
  else if constexpr (kB == Major::kDepth) MOELOOM_WGMMA_AS(n, type, "1, 0");                       \
  else MOELOOM_WGMMA_AS(n, type, "1, 1");
#define MOELOOM_WGMMA(n)                                                                           \
  if constexpr (kN == n && std::is_same_v<T, __half>) { MOELOOM_WGMMA_OF(n, "f16") }               \
  if constexpr (kN == n && std::is_same_v<T, __nv_bfloat16>) { MOELOOM_WGMMA_OF(n, "bf16") }

// sums[64,kN] = a[64,16] · b[kN,16]ᵀ, added to the old sums if `accumulate`. Warp w holds rows
// 16w on, with four sums for every 8 columns, laid out as in `mma`.
template <typename T, int kN, Major kA, Major kB>
__device__ __forceinline__ void wgmma(float* sums, uint64_t a, uint64_t b, uint32_t accumulate) {
  static_assert(kN % 8 == 0 && kN >= 8 && kN <= 256);
  static_assert(kA == Major::kExtent || kB == Major::kDepth, "this pair has no instruction here");
  MOELOOM_WGMMA(8) MOELOOM_WGMMA(16) MOELOOM_WGMMA(24) MOELOOM_WGMMA(32)
  MOELOOM_WGMMA(40) MOELOOM_WGMMA(48) MOELOOM_WGMMA(56) MOELOOM_WGMMA(64)
  MOELOOM_WGMMA(72) MOELOOM_WGMMA(80) MOELOOM_WGMMA(88) MOELOOM_WGMMA(96)
  MOELOOM_WGMMA(104) MOELOOM_WGMMA(112) MOELOOM_WGMMA(120) MOELOOM_WGMMA(128)
  MOELOOM_WGMMA(136) MOELOOM_WGMMA(144) MOELOOM_WGMMA(152) MOELOOM_WGMMA(160)
  MOELOOM_WGMMA(168) MOELOOM_WGMMA(176) MOELOOM_WGMMA(184) MOELOOM_WGMMA(192)
  MOELOOM_WGMMA(200) MOELOOM_WGMMA(208) MOELOOM_WGMMA(216) MOELOOM_WGMMA(224)
  MOELOOM_WGMMA(232) MOELOOM_WGMMA(240) MOELOOM_WGMMA(248) MOELOOM_WGMMA(256)
}
// clang-format on

}  // namespace moeloom
