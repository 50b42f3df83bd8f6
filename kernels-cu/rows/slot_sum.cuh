// The sum over a token's slots. Every kernel that needs it calls this, so that a token's output
// has the same bits on every path.
#pragma once

#include "../common/element.cuh"
#include "../packing/no_row.cuh"

namespace moeloom {

template <typename T, int N>
struct SlotSum {
  float sums[N] = {};

  // Adds the next slot. One with no row passes zeros, so that a NaN weight still shows.
  __device__ __forceinline__ void add(float weight, const Vector<T, N>& row) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = fmaf(weight, row[i], sums[i]);
  }

  __device__ __forceinline__ Vector<T, N> rounded() const {
    return Vector<T, N>::rounded([&](int i) { return sums[i]; });
  }
};

}  // namespace moeloom
