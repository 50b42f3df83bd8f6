// Sequences packed one after another along the tokens.
#pragma once

#include <cstdint>

namespace moeloom {

struct Sequences {
  const uint32_t* cu_seqlens;  // [count + 1], or null for sequences of equal length
  uint32_t count;
  uint32_t tokens;

  // The first token of a sequence, or for `count` the end of the last.
  __device__ __forceinline__ uint32_t start(uint32_t sequence) const {
    return cu_seqlens ? cu_seqlens[sequence] : sequence * (tokens / count);
  }

  // Whether the starts rise from 0 to `tokens`. The whole block must call it. If they do not, a
  // kernel writes NaN outputs and leaves the states alone.
  __device__ __forceinline__ bool are_valid() const {
    if (!cu_seqlens) return true;
    bool valid = cu_seqlens[0] == 0 && cu_seqlens[count] == tokens;
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      valid &= cu_seqlens[i] <= cu_seqlens[i + 1];
    }
    return __syncthreads_and(valid);
  }

  // The last sequence for which `is_at_or_before(sequence)` holds. It must hold for sequence 0.
  template <typename Predicate>
  __device__ __forceinline__ uint32_t last_where(Predicate is_at_or_before) const {
    uint32_t low = 0, high = count;
    while (high - low > 1) {
      const uint32_t middle = low + (high - low) / 2;
      if (is_at_or_before(middle)) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace moeloom
