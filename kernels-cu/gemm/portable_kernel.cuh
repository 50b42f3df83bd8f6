// The GEMM for f32, for unaligned operands and for cards other than Hopper: one block for each
// tile, fed by a three-stage cp.async pipeline.
#pragma once

#include "../common/launch.cuh"
#include "portable_forms.cuh"

namespace moeloom {

constexpr uint32_t kPortableStages = 3, kPortableStageBytes = 2 * kOperandBytes;
static_assert(kPortableStages * kPortableStageBytes + 1024 <= 99 * 1024,
              "must fit sm_86 and sm_89");
static_assert(kPortableStages * kPortableStageBytes >=
                  kPortableSide * kPortableSide * sizeof(float),
              "the stages double as the staging area");

// The main loop. kFewRows: the tile has at most 16.
template <bool kWhole, bool kFewRows, typename Form, typename Sums>
__device__ __forceinline__ void multiply(const PortableParams& p, Form& form, Sums& sums,
                                         uint32_t stages) {
  constexpr uint32_t kAhead = kPortableStages - 1;
  uint32_t filling = stages;
  const auto copy = [&](int pass) {
    form.rows.template copy<kWhole>(pass, filling, p.alignment);
    form.features.template copy<kWhole>(pass, filling + kOperandBytes, p.alignment);
  };
#pragma unroll 1
  for (uint32_t step = 0; step < kAhead; ++step, filling += kPortableStageBytes) {
    form.seek(step);
    copy_all(copy);
    commit_copies();
  }
  const uint32_t steps = form.steps(), last = filling;
#pragma unroll 1
  for (uint32_t step = 0; step < steps; ++step) {
    const uint32_t oldest = filling == last ? stages : filling + kPortableStageBytes;
    form.seek(step + kAhead);
    wait_for_copies<kAhead - 1>();
    __syncthreads();
    if constexpr (kWhole) {
      sums.template add_step<kFewRows>(oldest, oldest + kOperandBytes, copy);
    } else {
      copy_all(copy);
      sums.template add_step<kFewRows>(oldest, oldest + kOperandBytes, [](int) {});
    }
    commit_copies();
    filling = oldest;
  }
  wait_for_copies<0>();
  __syncthreads();
}

template <typename Staged, typename Sums>
__device__ __forceinline__ void stage_sums(const Sums& sums, char* staging) {
  sums.for_each([=]<int N>(uint32_t row, uint32_t feature, const float (&values)[N]) {
    constexpr int kWidth = kVectorWidth<Staged>;
    char* chunk = staging + swizzled(row, feature / kWidth, kPortableSide * sizeof(Staged));
    Vector<Staged, N>::rounded([&](int i) {
      return values[i];
    }).store(reinterpret_cast<Staged*>(chunk) + feature % kWidth);
  });
  __syncthreads();
}

template <typename Staged, bool kOnlyStores, bool kAligned>
__device__ __forceinline__ void finish_tile(const PortableParams& p, const Tile& tile,
                                            uint32_t staging, float* row_weights) {
  const StagedTile<Staged, kPortableSide, kPortableThreads, kAligned> staged = {
      p.output, p.tiling, tile, staging, threadIdx.x};
  if (!kOnlyStores && p.output.kind == Epilogue::kSwiGlu) {
    staged.swiglu_forward();
  } else if (!kOnlyStores && p.output.kind == Epilogue::kSwiGluBackward) {
    staged.fetch_row_weights(row_weights);
    __syncthreads();
    staged.swiglu_backward(row_weights);
  } else {
    staged.store();
  }
}

template <typename T, typename Form>
__device__ __forceinline__ void portable_gemm(const PortableParams& p) {
  extern __shared__ __align__(128) char shared[];
  __shared__ Tile found;
  __shared__ float row_weights[kPortableSide];
  wait_for_inputs();
  if (threadIdx.x < 32) {
    const Tile tile = TileWalker(p.tiling).find(blockIdx.x);
    if (threadIdx.x == 0) found = tile;
  }
  __syncthreads();
  const Tile tile = found;
  if (!tile.exists) return;

  Form form(p, tile);
  TileSums<T, Form::kRows, Form::kFeatures> sums;
  const uint32_t stages = shared_address(shared);
  // Each case has a loop of its own: a branch inside one would have the sums copied at every step.
  if (!Form::kIsGradient && tile.rows <= 16) {
    p.whole_chunks ? multiply<true, true>(p, form, sums, stages)
                   : multiply<false, true>(p, form, sums, stages);
  } else {
    p.whole_chunks ? multiply<true, false>(p, form, sums, stages)
                   : multiply<false, false>(p, form, sums, stages);
  }

  const auto finish = [&]<typename Staged>() {
    constexpr bool kOnlyStores = Form::kIsGradient || !std::is_same_v<Staged, T>;
    stage_sums<Staged>(sums, shared);
    p.output.aligned ? finish_tile<Staged, kOnlyStores, true>(p, tile, stages, row_weights)
                     : finish_tile<Staged, kOnlyStores, false>(p, tile, stages, row_weights);
  };
  if (sizeof(T) == 2 &&
      (p.output.kind == Epilogue::kStoreF32 || p.output.kind == Epilogue::kAddF32)) {
    finish.template operator()<float>();
  } else {
    finish.template operator()<T>();
  }
}

#define MOELOOM_PORTABLE_KERNEL(name, T, ...) \
  MOELOOM_KERNEL(name, PortableParams, (kPortableThreads, 2), portable_gemm<T, __VA_ARGS__>(p))

#define MOELOOM_PORTABLE_KERNELS(suffix, T)                                                   \
  MOELOOM_PORTABLE_KERNEL(portable_project_##suffix, T, PortableProjection<T, Major::kDepth>) \
  MOELOOM_PORTABLE_KERNEL(portable_project_transposed_##suffix, T,                            \
                          PortableProjection<T, Major::kExtent>)                              \
  MOELOOM_PORTABLE_KERNEL(portable_gradient_##suffix, T, PortableGradient<T>)

}  // namespace moeloom
