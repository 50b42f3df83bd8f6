// The RMS norm of short rows, with or without a SiLU gate. Up to 32 threads share a row.

#include "../common/launch.cuh"
#include "../common/warp.cuh"
#include "../gemm/activation.cuh"
#include "norm_params.cuh"

namespace moeloom {

// The groups of 8 elements that a thread keeps in registers. Any more are read a second time.
constexpr int kKept = 2;
constexpr int kGroup = 8;

// Unaligned rows are moved an element at a time but summed alike, so a view has its copy's bits.
template <typename T, bool kAligned>
struct Groups {
  using Values = Vector<T, kGroup>;
  uint32_t width;

  // Zeros past the end of the row.
  __device__ __forceinline__ Values load(const T* row, uint64_t index) const {
    if constexpr (kAligned) return index < width ? Values::load(row + index) : Values{};
    return Values::rounded([&](int i) { return index + i < width ? to_float(row[index + i]) : 0; });
  }

  __device__ __forceinline__ Vector<float, kGroup> load(Parameters weight, uint64_t index) const {
    if constexpr (kAligned) return weight.load<T, kGroup>(index);
    return Vector<float, kGroup>::rounded(
        [&](int i) { return index + i < width ? weight.load<T, 1>(index + i)[0] : 0; });
  }

  __device__ __forceinline__ void store(Values values, T* row, uint64_t index) const {
    if constexpr (kAligned) {
      values.store(row + index);
    } else {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        if (index + i < width) row[index + i] = from_float<T>(values[i]);
      }
    }
  }
};

template <typename T, bool kAligned>
__device__ __forceinline__ void normalize_heads(const NormParams& p) {
  using Values = Vector<T, kGroup>;
  const uint64_t row_index = grid_thread_index() >> (__ffs(p.row_threads) - 1);
  const NormRow<T> row(p, row_index);
  // Threads past the last row still take part in the shuffles.
  const Groups<T, kAligned> groups{row_index < p.rows ? p.width : 0};
  const uint32_t first = (threadIdx.x & (p.row_threads - 1)) * kGroup,
                 step = p.row_threads * kGroup;
  const bool gated = p.extra.values;
  wait_for_inputs();

  Values values[kKept], gates[kKept];
#pragma unroll
  for (int kept = 0; kept < kKept; ++kept) {
    values[kept] = groups.load(row.input, first + kept * step);
    if (gated) gates[kept] = groups.load(row.extra, first + kept * step);
  }
  float squares = 0;
  const auto add_squares = [&](Values values) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) squares = fmaf(values[i], values[i], squares);
  };
#pragma unroll
  for (int kept = 0; kept < kKept; ++kept) add_squares(values[kept]);
#pragma unroll 1
  for (uint64_t index = first + kKept * step; index < groups.width; index += step) {
    add_squares(groups.load(row.input, index));
  }
  for (uint32_t distance = p.row_threads / 2; distance > 0; distance /= 2) {
    squares += __shfl_xor_sync(kFullWarp, squares, distance);
  }

  const float scale = norm_scale(p, squares);
  const auto store = [&](Values values, Values gate, uint64_t index) {
    if (index >= groups.width) return;
    const auto weight = groups.load(p.weight, index);
    const auto plain = [&](int i) { return values[i] * scale * weight[i]; };
    const auto with_gate = [&](int i) { return swiglu(gate[i], plain(i)).value; };
    groups.store(gated ? Values::rounded(with_gate) : Values::rounded(plain), row.output, index);
  };
#pragma unroll
  for (int kept = 0; kept < kKept; ++kept) store(values[kept], gates[kept], first + kept * step);
#pragma unroll 1
  for (uint64_t index = first + kKept * step; index < groups.width; index += step) {
    store(groups.load(row.input, index), gated ? groups.load(row.extra, index) : Values{}, index);
  }
}

template <typename T>
__device__ void head_norm_aligned(const NormParams& p) {
  normalize_heads<T, true>(p);
}

template <typename T>
__device__ void head_norm_unaligned(const NormParams& p) {
  normalize_heads<T, false>(p);
}

MOELOOM_FLOAT_KERNELS(head_norm_aligned, NormParams, 256)
MOELOOM_FLOAT_KERNELS(head_norm_unaligned, NormParams, 256)

}  // namespace moeloom
