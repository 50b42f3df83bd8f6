// The experts for a few tokens, in two launches that overlap: SwiGLU, then down with the sum over
// slots. Each rounds where the large kernels do.
#pragma once

#include "../common/launch.cuh"
#include "../gemm/activation.cuh"
#include "../rows/slot_sum.cuh"
#include "jobs.cuh"
#include "stream.cuh"

namespace moeloom {

extern __shared__ __align__(128) char shared[];

// A unit is 8 features of one job: 8 rows of gate, and the same 8 of up.
template <typename T, int kSwiGluStages, typename Format>
__device__ __forceinline__ void few_swiglu(const FewTokensParams& p) {
  __shared__ JobList list;
  wait_for_inputs();
  list.build<false>(p, shared);
  // Neighbouring units go to different blocks, which spreads a short list over the whole card.
  const uint32_t per_job = p.width / 8;
  const Units units = {warp_index() * gridDim.x + blockIdx.x, blockDim.x / 32 * gridDim.x,
                       list.count * per_job, 2 * p.hidden};
  auto weights = read_weights<Format>(units, [&](uint32_t unit, uint32_t row) {
    const uint32_t expert = list.jobs[unit / per_job].expert, index = unit % per_job * 8 + row % 8;
    return QuantizedRow{(row < 8 ? p.gate : p.up).row(expert, index),
                        (row < 8 ? p.gate_scales : p.up_scales).row(expert, index)};
  });
  auto inputs = read_inputs<Format, 4>(units, [&](uint32_t unit, uint32_t index) {
    const Job job = list.jobs[unit / per_job];
    return index < job.count ? p.tokens + job.slot(index) / p.top_k * p.token_pitch : nullptr;
  });
  const Ring<T, kSwiGluStages, Format> ring(shared, p.input_rows);
  ring.run(units, weights, inputs, [&](uint32_t unit, const float (&sums)[4]) {
    const Job job = list.jobs[unit / per_job];
    T* column = reinterpret_cast<T*>(p.activations) + unit % per_job * 8 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t index = lane_index() % 4 * 2 + i;
      const float gate = to_float(from_float<T>(sums[i])),
                  up = to_float(from_float<T>(sums[i + 2]));
      if (index < job.count)
        column[job.slot(index) * p.width] = from_float<T>(swiglu(gate, up).value);
    }
  });
}

constexpr int kDownStages = 3;

// A block takes 16 output features, and a unit is those of one job.
template <typename T, typename Format = Plain>
__device__ __forceinline__ void few_down(const FewTokensParams& p) {
  __shared__ JobList list;
  __shared__ T products[kMaxSlots][16];
  // The routing and the weights were complete before the predecessor let this kernel start.
  list.build<true>(p, shared);
  const uint32_t feature = 16 * blockIdx.x, warps = blockDim.x / 32, lane = lane_index();
  const Units units = {warp_index(), warps, list.count, 2 * p.width};
  auto weights = read_weights<Format>(units, [&](uint32_t unit, uint32_t row) {
    const uint32_t expert = list.jobs[unit].expert, index = min(feature + row, p.hidden - 1);
    return QuantizedRow{p.down.row(expert, index), p.down_scales.row(expert, index)};
  });
  auto inputs = read_inputs<Format, 4>(units, [&](uint32_t unit, uint32_t index) -> const char* {
    const Job job = list.jobs[unit];
    return index < job.count ? p.activations + job.slot(index) * 2 * p.width : nullptr;
  });
  const Ring<T, kDownStages, Format> ring(shared, p.input_rows);

#pragma unroll 1
  for (uint32_t stage = 0; stage < kDownStages; ++stage) weights.load(ring.weights(stage));

  wait_for_inputs();
  const auto load_inputs = [&](uint32_t stage) {
    inputs.load(ring.inputs(stage));
    commit_copies();
  };
#pragma unroll 1
  for (uint32_t stage = 0; stage < kDownStages; ++stage) load_inputs(stage);
  const auto refill = [&](uint32_t stage) {
    weights.load(ring.weights(stage));
    load_inputs(stage);
  };
  ring.multiply(units, refill, [&](uint32_t unit, const float (&sums)[4]) {
    const Job job = list.jobs[unit];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t index = lane % 4 * 2 + i % 2;
      if (index < job.count)
        products[job.slot(index)][i / 2 * 8 + lane / 4] = from_float<T>(sums[i]);
    }
  });
  __syncthreads();

  const uint32_t column = threadIdx.x % 16;
#pragma unroll 1
  for (uint32_t token = threadIdx.x / 16; token < p.token_count && feature + column < p.hidden;
       token += 2 * warps) {
    SlotSum<T, 1> sum;
#pragma unroll 8
    for (uint32_t slot = token * p.top_k; slot < (token + 1) * p.top_k; ++slot) {
      const auto product = Vector<T, 1>::load(&products[slot][column]);
      sum.add(list.weights[slot], list.ids[slot] < p.experts ? product : Vector<T, 1>{});
    }
    sum.rounded().store(static_cast<T*>(p.output) + token * p.output_stride + feature + column);
  }
}

// Four warps with deep rings suit one token's units, and eight with shallow ones a longer list.
template <typename T, typename Format = Plain>
__device__ __forceinline__ void few_swiglu_4(const FewTokensParams& p) {
  few_swiglu<T, 5, Format>(p);
}

template <typename T, typename Format = Plain>
__device__ __forceinline__ void few_swiglu_8(const FewTokensParams& p) {
  few_swiglu<T, 3, Format>(p);
}

}  // namespace moeloom
