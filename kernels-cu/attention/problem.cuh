// The arguments of causal attention, and how its work is laid out.
//
// A *row* is one query head of one token. The rows that share a KV head are numbered by token and
// then by head, so that a tile of rows reads its keys once for all of its heads.
#pragma once

#include "../common/heads.cuh"

namespace moeloom {

struct AttentionParams {
  Heads q, k, v, output;
  const uint32_t* length;  // null for the whole capacity
  // With a split context: [kv_heads, rows, splits, width] weighted sums, and for each a pair of its
  // maximum and its total.
  float* partial_sums;
  float2* partial_scales;
  uint32_t tokens;
  uint32_t capacity;
  uint32_t kv_heads;
  uint32_t group;  // query heads for each KV head
  uint32_t width;
  uint32_t splits;
  float scale;  // log2(e) / sqrt(width)

  __device__ __forceinline__ uint32_t rows() const { return tokens * group; }

  // It bypasses L1, so that a call before wait_for_predecessor leaves nothing stale there.
  __device__ __forceinline__ uint32_t context() const {
    return length ? min(*static_cast<const volatile uint32_t*>(length), capacity) : capacity;
  }

  // How many keys a token sees. The tokens are the context's last.
  __device__ __forceinline__ uint32_t visible(uint32_t context, uint32_t token) const {
    const uint32_t later = tokens - 1 - min(token, tokens - 1);
    return context > later ? context - later : 0;
  }

  template <typename T>
  __device__ __forceinline__ T* row_of(const Heads& heads, uint32_t kv_head, uint32_t row) const {
    return heads.at<T>(row / group, kv_head * group + row % group);
  }

  __device__ __forceinline__ uint64_t partial(uint32_t kv_head, uint32_t row,
                                              uint32_t split) const {
    return (uint64_t{kv_head} * rows() + row) * splits + split;
  }
};

// A block's rows and keys. Later rows see more keys, so they are scheduled first.
struct RowTile {
  uint32_t kv_head, split, first_row, rows;
  uint32_t context, first_key, end_key;

  // A split's keys are a multiple of `key_step`.
  __device__ __forceinline__ RowTile(const AttentionParams& p, uint32_t height, uint32_t key_step,
                                     uint32_t context)
      : context(context) {
    kv_head = blockIdx.x % p.kv_heads;
    split = blockIdx.x / p.kv_heads % p.splits;
    first_row = ((p.rows() - 1) / height - blockIdx.x / p.kv_heads / p.splits) * height;
    rows = min(height, p.rows() - first_row);
    const uint32_t keys = p.visible(context, (first_row + rows - 1) / p.group);
    const uint32_t share = ((keys + key_step - 1) / key_step + p.splits - 1) / p.splits * key_step;
    first_key = min(split * share, keys);
    end_key = min(first_key + share, keys);
  }

  // The end of the keys of this split that a row of the tile sees.
  __device__ __forceinline__ uint32_t end_for(const AttentionParams& p, uint32_t row) const {
    return min(end_key, p.visible(context, (first_row + row) / p.group));
  }
};

}  // namespace moeloom
