// Moving rows between token order and packed order. Work is laid out by token, so that a token's
// row crosses the memory bus once for all of its slots.
#include "../common/async_copy.cuh"
#include "../common/launch.cuh"
#include "../common/warp.cuh"
#include "slot_sum.cuh"

namespace moeloom {

struct Matrix {
  void* values;
  uint64_t stride;

  template <typename T>
  __device__ __forceinline__ T* at(uint64_t row, uint64_t column) const {
    return static_cast<T*>(values) + row * stride + column;
  }
};

struct RowsParams {
  Matrix packed;
  Matrix by_token;
  Matrix extra;  // the addend of sum_slots, or the rows' gradient of combine_backward
  const uint32_t* slot_rows;
  const uint32_t* real_rows;  // the last offset
  const float* weights;
  float* grad_weights;
  uint32_t tokens;
  uint32_t top_k;
  uint32_t width;
  uint32_t aligned;  // whether every row is whole 16-byte vectors
};

// Calls body(a zero Vector), of the widest type that the rows allow.
template <typename T, typename Body>
__device__ __forceinline__ void with_vector(const RowsParams& p, Body body) {
  if (p.aligned) {
    body(Vector<T>{});
  } else {
    body(Vector<T, 1>{});
  }
}

// Calls body(zero, token, column) with one thread for each vector of each token.
template <typename T, bool kReadsTokens = false, typename Body>
__device__ __forceinline__ void for_token_vector(const RowsParams& p, Body body) {
  with_vector<T>(p, [&]<int N>(Vector<T, N> zero) {
    const uint32_t vectors = p.width / N;
    const uint64_t token = grid_thread_index() / vectors;
    const uint32_t column = (grid_thread_index() - token * vectors) * N;
    if (kReadsTokens && token < p.tokens) prefetch_to_l2(p.by_token.at<T>(token, column));
    wait_for_inputs();
    if (token < p.tokens) body(zero, token, column);
  });
}

// Marks the line as the first to leave L2, so that it does not displace what is still to be read.
template <typename T, int N>
__device__ __forceinline__ void store_streaming(const Vector<T, N>& values, T* target) {
  if constexpr (sizeof(values) == 16) {
    __stcs(reinterpret_cast<uint4*>(target), reinterpret_cast<const uint4&>(values));
  } else {
    values.store(target);
  }
}

template <typename T>
__device__ __forceinline__ void gather(const RowsParams& p) {
  for_token_vector<T, true>(p, [&]<typename V>(V zero, uint64_t token, uint32_t column) {
    constexpr int kBatch = 8;
    const V values = V::load(p.by_token.at<T>(token, column));
    const uint32_t real_rows = *p.real_rows;
    for (uint32_t first = 0; first < p.top_k; first += kBatch) {
      const uint64_t slot = token * p.top_k + first;
      uint32_t rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        rows[i] = first + i < p.top_k ? p.slot_rows[slot + i] : kNoRow;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i] != kNoRow) store_streaming(values, p.packed.at<T>(rows[i], column));
      }
    }
    // There are as many rows as slots, so the same threads cover the padding rows.
    const uint64_t end = (token + 1) * p.top_k;
    for (uint64_t row = max(end - p.top_k, uint64_t{real_rows}); row < end; ++row) {
      zero.store(p.packed.at<T>(row, column));
    }
  });
}

template <typename T>
__device__ __forceinline__ void sum_slots(const RowsParams& p) {
  for_token_vector<T>(p, [&]<int N>(Vector<T, N> zero, uint64_t token, uint32_t column) {
    using V = Vector<T, N>;
    constexpr int kBatch = 8;
    const V addend = p.extra.values ? V::load(p.extra.at<T>(token, column)) : zero;
    SlotSum<T, N> sum;
    for (uint32_t first = 0; first < p.top_k; first += kBatch) {
      const uint64_t slot = token * p.top_k + first;
      uint32_t rows[kBatch];
      float weights[kBatch];
      V values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool chosen = first + i < p.top_k;
        rows[i] = chosen ? p.slot_rows[slot + i] : kNoRow;
        weights[i] = chosen && p.weights ? p.weights[slot + i] : 1.0f;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        values[i] = zero;
        if (rows[i] != kNoRow) values[i] = V::load(p.packed.at<T>(rows[i], column));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < p.top_k) sum.add(weights[i], values[i]);
      }
    }
    if (p.extra.values) sum.add(1.0f, addend);
    sum.rounded().store(p.by_token.at<T>(token, column));
  });
}

template <typename T, int N>
__device__ __forceinline__ float add_dot(float sum, Vector<T, N> left, Vector<T, N> right) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum = fmaf(left[i], right[i], sum);
  return sum;
}

template <typename T, int N>
__device__ __forceinline__ void zero_row(const RowsParams& p, Matrix matrix, uint64_t row) {
  for (uint64_t column = lane_index() * N; column < p.width; column += 32 * N) {
    Vector<T, N>{}.store(matrix.at<T>(row, column));
  }
}

// One warp for each slot. Without grad_weights, it leaves the dot products to serial_dots.
template <typename T>
__device__ __forceinline__ void combine_backward(const RowsParams& p) {
  const uint64_t slot = grid_warp_index();
  wait_for_inputs();
  if (slot >= uint64_t{p.tokens} * p.top_k) return;
  with_vector<T>(p, [&]<int N>(Vector<T, N> zero) {
    using V = Vector<T, N>;
    constexpr int kBatch = 4;
    const uint32_t row = p.slot_rows[slot], token = static_cast<uint32_t>(slot) / p.top_k;
    const float weight = p.weights[slot];
    if (slot >= *p.real_rows) zero_row<T, N>(p, p.extra, slot);
    const uint32_t width = row == kNoRow ? 0 : p.width;
    float dot = 0.0f;
    for (uint64_t first = lane_index() * N; first < width; first += kBatch * 32 * N) {
      V grads[kBatch], values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint64_t column = first + i * 32 * N;
        grads[i] = values[i] = zero;
        if (column < width) grads[i] = V::load(p.by_token.at<T>(token, column));
        if (column < width && p.grad_weights) values[i] = V::load(p.packed.at<T>(row, column));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint64_t column = first + i * 32 * N;
        const V scaled = V::rounded([&](int j) { return weight * grads[i][j]; });
        if (column < width) scaled.store(p.extra.at<T>(row, column));
        dot = add_dot(dot, values[i], grads[i]);
      }
    }
    dot = warp_sum(dot);
    if (p.grad_weights && lane_index() == 0) p.grad_weights[slot] = dot;
  });
}

// One thread for each slot, from left to right.
template <typename T>
__device__ __forceinline__ void serial_dots(const RowsParams& p) {
  const uint64_t slot = grid_thread_index();
  wait_for_inputs();
  if (slot >= uint64_t{p.tokens} * p.top_k) return;
  with_vector<T>(p, [&]<int N>(Vector<T, N>) {
    using V = Vector<T, N>;
    const uint32_t row = p.slot_rows[slot], token = static_cast<uint32_t>(slot) / p.top_k;
    const uint32_t width = row == kNoRow ? 0 : p.width;
    float dot = 0.0f;
#pragma unroll 4
    for (uint32_t column = 0; column < width; column += N) {
      dot = add_dot(dot, V::load(p.packed.at<T>(row, column)),
                    V::load(p.by_token.at<T>(token, column)));
    }
    p.grad_weights[slot] = dot;
  });
}

// Zeroes each packed row whose entry in `slot_rows` is kNoRow. A warp checks 32 rows.
template <typename T>
__device__ __forceinline__ void zero_padding(const RowsParams& p) {
  const uint64_t row = grid_thread_index();
  wait_for_inputs();
  const bool unused = row < uint64_t{p.tokens} * p.top_k && p.slot_rows[row] == kNoRow;
  with_vector<T>(p, [&]<int N>(Vector<T, N>) {
    for (uint32_t lanes = __ballot_sync(kFullWarp, unused); lanes; lanes &= lanes - 1) {
      zero_row<T, N>(p, p.packed, row - lane_index() + __ffs(lanes) - 1);
    }
  });
}

MOELOOM_FLOAT_KERNELS(gather, RowsParams, 256)
MOELOOM_FLOAT_KERNELS(sum_slots, RowsParams, 256)
MOELOOM_FLOAT_KERNELS(combine_backward, RowsParams, 256)
MOELOOM_FLOAT_KERNELS(serial_dots, RowsParams, 256)
MOELOOM_FLOAT_KERNELS(zero_padding, RowsParams, 256)

}  // namespace moeloom
