// The gated delta rule one token at a time, in f32. The rows of a state are independent, and each
// stays in the registers of kLanes lanes, which take every kLanes-th group of four columns.
#include "../common/operands.cuh"
#include "../common/warp.cuh"
#include "problem.cuh"

namespace moeloom {

constexpr int kThreads = 128;

// A lane's share of one row of the keys, the queries or a state. Columns past the width are 0.
template <typename T, int kLanes, int kGroups>
struct RowShare {
  Vector<T, 4> groups[kGroups];

  __device__ __forceinline__ static uint32_t column(int group) {
    return (group * kLanes + threadIdx.x % kLanes) * 4;
  }

  __device__ __forceinline__ float operator[](int i) const { return groups[i / 4][i % 4]; }

  template <bool kAligned>
  __device__ __forceinline__ void load(const T* row, uint32_t width) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t first = column(group);
      if constexpr (kAligned) {
        groups[group] = {};
        if (first < width) groups[group] = Vector<T, 4>::load(row + first);
      } else {
        groups[group] = Vector<T, 4>::rounded(
            [&](int i) { return first + i < width ? to_float(row[first + i]) : 0.0f; });
      }
    }
  }

  template <bool kAligned>
  __device__ __forceinline__ void store(T* row, uint32_t width) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t first = column(group);
      if (kAligned && first < width) groups[group].store(row + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!kAligned && first + i < width) row[first + i] = groups[group][i];
      }
    }
  }
};

// In a large batch, the resident blocks alone keep too few loads in flight to fill the memory bus.
// So each block asks for the rows of one that starts a little later.
__device__ __forceinline__ void prefetch_later_state(const DeltaParams& p, uint32_t rows) {
  constexpr uint32_t kBlocksAhead = 768;
  if (blockIdx.x + kBlocksAhead >= gridDim.x) return;
  const StateSlice later(p, rows, blockIdx.x + kBlocksAhead);
  prefetch_range(p.state_row(later.sequence, later.head, later.first_row),
                 min(rows, p.value_width - later.first_row) * p.key_width * sizeof(float));
}

template <typename T, int kLanes, int kGroups, bool kAligned>
__device__ __forceinline__ void recurrent(const DeltaParams& p) {
  struct Token {
    RowShare<T, kLanes, kGroups> q, k;
    T v;
    float log_decay, beta;
  };
  const StateSlice slice(p, kThreads / kLanes);
  const uint32_t key_head = p.key_head(slice.head);
  // Lanes past the last row work on a copy of it, so that every lane can shuffle.
  const bool has_row = threadIdx.x / kLanes < p.value_width - slice.first_row;
  const uint32_t row = has_row ? slice.first_row + threadIdx.x / kLanes : p.value_width - 1;
  const uint32_t state_width = has_row ? p.key_width : 0;
  float* saved = p.state_row(slice.sequence, slice.head, row);
  const auto load_token = [&](uint32_t token) {
    const uint64_t control = uint64_t{token} * p.value_heads + slice.head;
    Token loaded = {
        {}, {}, p.v.at<T>(token, slice.head)[row], p.log_decay[control], p.beta[control]};
    loaded.q.template load<kAligned>(p.q.at<T>(token, key_head), p.key_width);
    loaded.k.template load<kAligned>(p.k.at<T>(token, key_head), p.key_width);
    return loaded;
  };

  wait_for_inputs();
  if (kAligned && threadIdx.x == 0) prefetch_later_state(p, kThreads / kLanes);
  RowShare<float, kLanes, kGroups> state;
  state.template load<kAligned>(saved, state_width);
  const uint32_t begin = p.sequences.start(slice.sequence);
  const uint32_t end = p.sequences.start(slice.sequence + 1);
  if (!p.sequences.are_valid()) return p.spoil_output<T>();
  if (begin == end) return;
  Token next = load_token(begin);
#pragma unroll 1
  for (uint32_t token = begin; token < end; ++token) {
    const Token now = next;
    if (token + 1 < end) next = load_token(token + 1);
    // Expanding the new state in S·q lets all five sums cross the lanes together.
    float kk = 0.0f, qq = 0.0f, kq = 0.0f, sk = 0.0f, sq = 0.0f;
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const float k = now.k[i], q = now.q[i];
      kk += k * k, qq += q * q, kq += k * q, sk += state[i] * k, sq += state[i] * q;
    }
    const float decay = expf(now.log_decay), key_scale = inverse_norm(warp_sum<kLanes>(kk));
    const float recalled = decay * key_scale * warp_sum<kLanes>(sk);
    const float update = now.beta * (to_float(now.v) - recalled) * key_scale;
    const float result = (decay * warp_sum<kLanes>(sq) + update * warp_sum<kLanes>(kq)) *
                         inverse_norm(warp_sum<kLanes>(qq)) * p.query_scale;
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      state.groups[i / 4].words[i % 4] = fmaf(update, now.k[i], decay * state[i]);
    }
    if (has_row && threadIdx.x % kLanes == 0) {
      p.output.at<T>(token, slice.head)[row] = from_float<T>(result);
    }
  }
  state.template store<kAligned>(saved, state_width);
}

// Each is named for the widest keys that it takes.
#define MOELOOM_RECURRENT(width, lanes)                                     \
  template <typename T>                                                     \
  __device__ __forceinline__ void recurrent_##width(const DeltaParams& p) { \
    recurrent<T, lanes, width / lanes / 4, true>(p);                        \
  }                                                                         \
  template <typename T>                                                     \
  __device__ __forceinline__ void unaligned_##width(const DeltaParams& p) { \
    recurrent<T, lanes, width / lanes / 4, false>(p);                       \
  }                                                                         \
  MOELOOM_FLOAT_KERNELS(recurrent_##width, DeltaParams, kThreads)           \
  MOELOOM_FLOAT_KERNELS(unaligned_##width, DeltaParams, kThreads)

MOELOOM_RECURRENT(64, 4)
MOELOOM_RECURRENT(128, 8)
MOELOOM_RECURRENT(256, 16)
MOELOOM_RECURRENT(1024, 32)

}  // namespace moeloom
