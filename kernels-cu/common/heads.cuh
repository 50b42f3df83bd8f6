// Tensors of shape [tokens, heads, width] whose last dimension is dense.
#pragma once

#include <cstdint>

namespace moeloom {

struct Heads {
  void* values;
  uint64_t token_stride;
  uint64_t head_stride;

  template <typename T>
  __device__ __forceinline__ T* at(uint64_t token, uint64_t head) const {
    return static_cast<T*>(values) + token * token_stride + head * head_stride;
  }
};

}  // namespace moeloom
