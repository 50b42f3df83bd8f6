// The RMS norm of wide rows, summed in the defined order of lanes.cuh. A block takes a row.

#include "../common/launch.cuh"
#include "lanes.cuh"
#include "norm_params.cuh"

namespace moeloom {

// The first kKept steps of 256 elements stay in registers. Any more are read a second time.
template <typename T, int N, int kKept>
__device__ __forceinline__ void normalize(const NormParams& p) {
  using Values = Vector<T, N>;
  __shared__ alignas(16) float lanes[kLanes];
  const NormRow<T> row(p, blockIdx.x);
  const bool adds = p.extra.values;
  const uint32_t lane = threadIdx.x * N, kept = min(p.width, uint32_t{kKept * kLanes});
  if (threadIdx.x == 0) prefetch_range(row.input, kept * sizeof(T));
  if (threadIdx.x == 32 && blockIdx.x == 0) {
    prefetch_range(p.weight.values, kept * (p.weight.is_f32 ? 4 : sizeof(T)));
  }
  wait_for_inputs();

  const auto each_kept = [&](auto visit) {
#pragma unroll
    for (int step = 0; step < kKept; ++step) {
      if (static_cast<int>(kept - lane) > step * kLanes)
        visit(step, uint64_t{lane} + step * kLanes);
    }
  };
  const auto each_other = [&](auto visit) {
#pragma unroll 4
    for (uint64_t index = lane + kKept * kLanes; index < p.width; index += kLanes) visit(index);
  };
  const auto add_residual = [&](Values& values, Values residual, uint64_t index) {
    values = Values::rounded([&](int i) { return values[i] + residual[i]; });
    values.store(row.extra + index);
  };
  float squares[N] = {};
  const auto add_squares = [&](Values values) {
#pragma unroll
    for (int i = 0; i < N; ++i) squares[i] = fmaf(values[i], values[i], squares[i]);
  };

  Values values[kKept];
  each_kept([&](int step, uint64_t index) { values[step] = Values::load(row.input + index); });
  if (adds) {
    Values residuals[kKept];
    each_kept([&](int step, uint64_t index) { residuals[step] = Values::load(row.extra + index); });
    each_kept(
        [&](int step, uint64_t index) { add_residual(values[step], residuals[step], index); });
  }
  // Loaded before the sum, so that the two waits for memory overlap.
  Vector<float, N> weights[kKept];
  const auto load_weights = [&](Parameters weight) {
    each_kept([&](int step, uint64_t index) { weights[step] = weight.load<T, N>(index); });
  };
  sizeof(T) == 4 || p.weight.is_f32 ? load_weights({p.weight.values, true})
                                    : load_weights({p.weight.values, false});
  each_kept([&](int step, uint64_t) { add_squares(values[step]); });
  each_other([&](uint64_t index) {
    Values values = Values::load(row.input + index);
    if (adds) add_residual(values, Values::load(row.extra + index), index);
    add_squares(values);
  });

  const float scale = norm_scale(p, sum_lanes(squares, lanes));
  const auto store = [&](Values values, Vector<float, N> weight, uint64_t index) {
    Values::rounded([&](int i) { return values[i] * scale * weight[i]; }).store(row.output + index);
  };
  each_kept([&](int step, uint64_t index) { store(values[step], weights[step], index); });
  each_other([&](uint64_t index) {
    store(Values::load((adds ? row.extra : row.input) + index), p.weight.load<T, N>(index), index);
  });
}

// Where they are aligned, a thread takes 16-bit elements in pairs.
template <typename T, int kKept>
__device__ __forceinline__ void normalize_words(const NormParams& p) {
  if constexpr (sizeof(T) == 2) {
    if (p.row_threads < kLanes) return normalize<T, 2, kKept>(p);
  }
  normalize<T, 1, kKept>(p);
}

#define MOELOOM_NORM_KERNELS(kept, blocks)               \
  template <typename T>                                  \
  __device__ void rms_norm_##kept(const NormParams& p) { \
    normalize_words<T, kept>(p);                         \
  }                                                      \
  MOELOOM_FLOAT_KERNELS(rms_norm_##kept, NormParams, kLanes, blocks)

MOELOOM_NORM_KERNELS(8, 4)
MOELOOM_NORM_KERNELS(16, 3)
MOELOOM_NORM_KERNELS(24, 2)
MOELOOM_NORM_KERNELS(32, 2)

}  // namespace moeloom
