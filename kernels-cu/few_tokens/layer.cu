// The layer for a few tokens, in three launches that overlap: router, SwiGLU, then down with the
// sum over slots. Each rounds where the large kernels do.
#include "../common/launch.cuh"
#include "../gemm/activation.cuh"
#include "../rows/slot_sum.cuh"
#include "stream.cuh"

namespace moeloom {

extern __shared__ __align__(128) char shared[];

constexpr uint32_t kRouterThreads = 256, kRouterSpanBytes = 4096;

// A block takes 8 experts and up to 16 tokens. The sum is one long chain in one warp, so the
// others only help to load it, all at once.
template <typename T>
__device__ __forceinline__ void few_router(const FewTokensParams& p) {
  const uint32_t first = 8 * blockIdx.x, row_bytes = 2 * p.hidden, lane = lane_index();
  const auto expert_row = [&](uint32_t row) {
    return p.router.data + min(first + row, p.experts - 1) * p.router.pitch;
  };
  // L2 is coherent, so a prefetch need not wait for the predecessor.
  for (uint32_t offset = 128 * lane; offset < row_bytes; offset += 128 * 32) {
    prefetch_to_l2(expert_row(threadIdx.x / 32) + offset);
  }
  wait_for_inputs();

  const uint32_t rows = shared_address(shared);
  float sums[4] = {};
  for (uint32_t done = 0; done < row_bytes; done += kRouterSpanBytes) {
    const uint32_t offset = done + 16 * threadIdx.x;
    const uint32_t valid = offset < row_bytes ? 16 : 0, start = valid ? offset : 0;
    const auto target = [&](uint32_t row) {
      return rows + swizzled(row, threadIdx.x, kRouterSpanBytes);
    };
    for (uint32_t token = 0; token < p.token_count; ++token) {
      copy_async(target(8 + token), p.tokens + token * p.token_pitch + start, valid);
    }
#pragma unroll
    for (uint32_t row = 0; row < 8; ++row) copy_async(target(row), expert_row(row) + start, valid);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    if (threadIdx.x < 32) {
      const uint32_t token = 8 + min(lane % 16, p.token_count - 1);
      const uint32_t steps = (min(row_bytes - done, kRouterSpanBytes) + 255) / 256;
      uint32_t tokens[8][4], experts[4][4];
      const auto load = [&](uint32_t step, int pair) {
        const uint32_t chunk = 16 * step + 4 * pair;
        load_matrices(experts[pair], rows + swizzled(lane % 8, chunk + lane / 8, kRouterSpanBytes));
        load_matrices(tokens[2 * pair],
                      rows + swizzled(token, chunk + lane / 16, kRouterSpanBytes));
        load_matrices(tokens[2 * pair + 1],
                      rows + swizzled(token, chunk + 2 + lane / 16, kRouterSpanBytes));
      };
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) load(0, pair);
      for (uint32_t step = 0; step < steps; ++step) {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          mma<T>(sums, tokens[2 * pair], experts[pair][0], experts[pair][1]);
          mma<T>(sums, tokens[2 * pair + 1], experts[pair][2], experts[pair][3]);
          load(min(step + 1, steps - 1), pair);
        }
      }
    }
    if (done + kRouterSpanBytes < row_bytes) __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t token = lane / 4 + i / 2 * 8, expert = first + lane % 4 * 2 + i % 2;
    if (threadIdx.x < 32 && token < p.token_count && expert < p.experts)
      p.logits[token * p.logits_stride + expert] = sums[i];
  }
}

constexpr int kSwiGluStages = 5;

// A block takes 32 features of one job. A warp's 16 rows are 8 of gate and the same 8 of up.
template <typename T>
__device__ __forceinline__ void few_swiglu(const FewTokensParams& p) {
  __shared__ JobList list;
  wait_for_predecessor();
  if (p.knob & 1) release_successor();
  list.build(p);
  const uint32_t feature = 32 * blockIdx.x + threadIdx.x / 32 * 8;
  if (blockIdx.y >= list.count || feature >= p.width) return;
  const Job job = list.jobs[blockIdx.y];
  const char* gate = p.gate.data + job.expert * p.gate.expert_pitch + feature * p.gate.pitch;
  const char* up = p.up.data + job.expert * p.up.expert_pitch + feature * p.up.pitch;

  const WeightStream<T, kSwiGluStages> stream(shared, p.input_rows, p.hidden);
  const auto load = [&](uint32_t stage, uint32_t step) {
    if (step < stream.steps()) {
      stream.load_weights(stage, step, 0, gate, p.gate.pitch);
      stream.load_weights(stage, step, 1, up, p.up.pitch);
      stream.load_inputs(stage, step, job,
                         [&](uint32_t slot) { return p.tokens + slot / p.top_k * p.token_pitch; });
    }
    commit_copies();
    // Once this stream has nothing more to ask for, the next kernel's can take its place.
    if (step + 1 + (p.knob >> 1) >= stream.steps()) release_successor();
  };
  for (uint32_t step = 0; step < kSwiGluStages; ++step) load(step, step);
  float sums[4] = {};
  for (uint32_t step = 0; step < stream.steps(); ++step) {
    stream.multiply(sums, step % kSwiGluStages, job);
    load(step % kSwiGluStages, step + kSwiGluStages);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t index = lane_index() % 4 * 2 + i;
    if (index >= job.count) continue;
    const float value =
        swiglu(to_float(from_float<T>(sums[i])), to_float(from_float<T>(sums[i + 2]))).value;
    reinterpret_cast<T*>(p.activations)[job.slot(index) * p.width + feature + lane_index() / 4] =
        from_float<T>(value);
  }
}

constexpr int kDownStages = 3;

// A block takes 16 output features of every job, and its warps share out the jobs.
template <typename T>
__device__ __forceinline__ void few_down(const FewTokensParams& p) {
  __shared__ JobList list;
  __shared__ T products[kMaxSlots][16];
  // The routing and the weights were complete before the predecessor let this kernel start.
  list.build(p);
  const WeightStream<T, kDownStages> stream(shared, p.input_rows, p.width);
  const uint32_t feature = 16 * blockIdx.x, warps = blockDim.x / 32, lane = lane_index();

  struct Place {
    uint32_t job, step;
  };
  const auto advance = [&](Place& place) {
    if (++place.step == stream.steps()) place = {place.job + warps, 0};
  };
  Place weights_at = {threadIdx.x / 32, 0}, inputs_at = weights_at, sums_at = weights_at;
  const auto load_weights = [&](uint32_t stage) {
    if (weights_at.job >= list.count) return;
    const char* rows = p.down.data + list.jobs[weights_at.job].expert * p.down.expert_pitch +
                       feature * p.down.pitch;
    stream.load_weights(stage, weights_at.step, 0, rows, p.down.pitch);
    stream.load_weights(stage, weights_at.step, 1,
                        rows + (feature + 8 < p.hidden ? 8 * p.down.pitch : 0), p.down.pitch);
    advance(weights_at);
  };
  const auto load_inputs = [&](uint32_t stage) {
    if (inputs_at.job < list.count) {
      stream.load_inputs(stage, inputs_at.step, list.jobs[inputs_at.job],
                         [&](uint32_t slot) { return p.activations + slot * 2 * p.width; });
      advance(inputs_at);
    }
    commit_copies();
  };
  for (uint32_t stage = 0; stage < kDownStages; ++stage) load_weights(stage);
  wait_for_inputs();
  for (uint32_t stage = 0; stage < kDownStages; ++stage) load_inputs(stage);

  for (uint32_t stage = 0; sums_at.job < list.count; sums_at.job += warps) {
    const Job job = list.jobs[sums_at.job];
    float sums[4] = {};
    for (uint32_t step = 0; step < stream.steps(); ++step, stage = (stage + 1) % kDownStages) {
      stream.multiply(sums, stage, job);
      load_weights(stage);
      load_inputs(stage);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t index = lane % 4 * 2 + i % 2;
      if (index < job.count)
        products[job.slot(index)][i / 2 * 8 + lane / 4] = from_float<T>(sums[i]);
    }
  }
  __syncthreads();

  const uint32_t column = threadIdx.x % 16;
  for (uint32_t token = threadIdx.x / 16; token < p.token_count && feature + column < p.hidden;
       token += 2 * warps) {
    SlotSum<T, 1> sum;
#pragma unroll 4
    for (uint32_t slot = token * p.top_k; slot < (token + 1) * p.top_k; ++slot) {
      sum.add(list.weights[slot], list.ids[slot] < p.experts
                                      ? Vector<T, 1>::load(&products[slot][column])
                                      : Vector<T, 1>{});
    }
    sum.rounded().store(static_cast<T*>(p.output) + token * p.output_stride + feature + column);
  }
}

MOELOOM_HALF_KERNELS(few_router, FewTokensParams, kRouterThreads, 2)
MOELOOM_HALF_KERNELS(few_swiglu, FewTokensParams, kMaxSlots, 2)
MOELOOM_HALF_KERNELS(few_down, FewTokensParams, 256, 2)

}  // namespace moeloom
