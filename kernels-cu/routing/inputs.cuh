// The inputs that the routing kernels share.
#pragma once

#include "../common/element.cuh"

namespace moeloom {

// A batch's logits, with how many experts each token takes.
struct Logits {
  const void* values;
  uint64_t stride;
  uint32_t tokens;
  uint32_t experts;
  uint32_t top_k;
  uint32_t renormalize;

  // A function from an expert's id to the token's logit for it.
  template <typename T>
  __device__ __forceinline__ auto of_token(uint64_t token) const {
    const T* row = static_cast<const T*>(values) + token * stride;
    return [row](uint32_t id) { return to_float(row[id]); };
  }
};

// Expert ids in any of the integer types that callers use.
struct ExpertIds {
  const void* values;
  uint64_t width;  // in bytes: 4 or 8

  // The id as 64 bits. Sign extension makes u32's maximum -1, and leaves large ids out of range.
  __device__ __forceinline__ int64_t operator[](uint64_t slot) const {
    return width == 8 ? static_cast<const int64_t*>(values)[slot]
                      : static_cast<const int32_t*>(values)[slot];
  }
};

}  // namespace moeloom
