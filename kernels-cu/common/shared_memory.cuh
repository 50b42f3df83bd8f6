// Shared memory by its 32-bit address, and the swizzle that tiles are kept in.
#pragma once

#include <cstdint>

namespace moeloom {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The offset of a row's 16-byte chunk in a tile whose rows are `pitch` bytes, a multiple of 128.
// Eight neighbouring rows never share a bank. With a pitch of 128 and a tile aligned to 1024 bytes
// it is the 128-byte swizzle of TMA and wgmma.
__device__ __forceinline__ uint32_t swizzled(uint32_t row, uint32_t chunk, uint32_t pitch = 128) {
  return row * pitch + ((chunk ^ (row & 7)) << 4);
}

__device__ __forceinline__ uint4 load_shared_chunk(uint32_t address) {
  uint4 bits;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "r"(address));
  return bits;
}

__device__ __forceinline__ void store_shared_chunk(uint32_t address, uint4 bits) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(bits.x), "r"(bits.y),
               "r"(bits.z), "r"(bits.w)
               : "memory");
}

// Synchronises `threads` threads, whole warps, on hardware barrier `id`. __syncthreads uses 0.
__device__ __forceinline__ void sync_threads(uint32_t id, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace moeloom
