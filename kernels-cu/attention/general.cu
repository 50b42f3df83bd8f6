// Causal attention in f32 arithmetic, for any width and alignment, and the merge of split contexts.
#include "../common/launch.cuh"
#include "problem.cuh"
#include "softmax.cuh"

namespace moeloom {

constexpr int kThreads = 128;
constexpr int kWarpRows = 4;
constexpr int kRows = kWarpRows * kThreads / 32;
constexpr int kKeys = 32;
// Channels are staged this many at a time. Each block makes one such piece of the output.
constexpr int kPiece = 256;

// Stages `rows` rows from channel `first` on, with zeros beyond them and beyond the width.
template <int kHeight, typename RowAt, typename Place>
__device__ __forceinline__ void stage(RowAt row_at, uint32_t rows, uint32_t first,
                                      uint32_t channels, Place place) {
  for (uint32_t channel = threadIdx.x; channel < channels; channel += kThreads) {
#pragma unroll 16
    for (uint32_t row = 0; row < kHeight; ++row) {
      place(row, channel) = row < rows ? to_float(row_at(row)[first + channel]) : 0.0f;
    }
  }
}

// A lane scores one key for its warp's rows, then sums every 32nd channel of the values.
// blockIdx.y is the output's piece.
template <typename T>
__device__ __forceinline__ void attend(const AttentionParams& p) {
  // Queries are kept by channel, so that one load serves a warp's rows.
  extern __shared__ __align__(16) float memory[];
  const auto queries = reinterpret_cast<float (*)[kRows]>(memory);
  const auto staged = reinterpret_cast<float (*)[kPiece + 1]>(memory + kPiece * kRows);
  const auto query_place = [&](uint32_t row, uint32_t channel) -> float& {
    return queries[channel][row];
  };
  const auto key_place = [&](uint32_t key, uint32_t channel) -> float& {
    return staged[key][channel];
  };
  const uint32_t first_row = threadIdx.x / 32 * kWarpRows, first_channel = blockIdx.y * kPiece;
  const uint32_t output_channels = min(kPiece, p.width - first_channel);
  wait_for_inputs();
  const RowTile tile(p, kRows, kKeys, p.context());
  const auto query_at = [&](uint32_t row) {
    return p.row_of<T>(p.q, tile.kv_head, tile.first_row + row);
  };
  float maximum[kWarpRows], total[kWarpRows] = {}, sums[kWarpRows][kPiece / 32] = {};
  uint32_t end_key[kWarpRows];
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    maximum[row] = -INFINITY;
    end_key[row] = tile.end_for(p, first_row + row);
  }

  for (uint32_t first_key = tile.first_key; first_key < tile.end_key; first_key += kKeys) {
    const auto stage_keys = [&](const Heads& source, uint32_t first, uint32_t channels) {
      const auto key_at = [&](uint32_t key) { return source.at<T>(first_key + key, tile.kv_head); };
      stage<kKeys>(key_at, tile.end_key - first_key, first, channels, key_place);
    };
    float weights[kWarpRows] = {};
    for (uint32_t first = 0; first < p.width; first += kPiece) {
      const uint32_t channels = min(kPiece, p.width - first);
      __syncthreads();
      if (first_key == tile.first_key || p.width > kPiece) {
        stage<kRows>(query_at, tile.rows, first, channels, query_place);
      }
      stage_keys(p.k, first, channels);
      __syncthreads();
#pragma unroll 8
      for (uint32_t channel = 0; channel < channels; ++channel) {
        const auto query = Vector<float>::load(&queries[channel][first_row]);
#pragma unroll
        for (int row = 0; row < kWarpRows; ++row) {
          weights[row] = fmaf(query[row], staged[lane_index()][channel], weights[row]);
        }
      }
    }
    __syncthreads();
    stage_keys(p.v, first_channel, output_channels);
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const bool is_visible = first_key + lane_index() < end_key[row];
      const float score = is_visible ? weights[row] * p.scale : -INFINITY;
      const float raised = fmaxf(maximum[row], warp_max(score));
      const float correction = fast_exp2(maximum[row] - shift_for(raised));
      weights[row] = fast_exp2(score - shift_for(raised));
      maximum[row] = raised;
      total[row] = total[row] * correction + weights[row];
#pragma unroll
      for (int i = 0; i < kPiece / 32; ++i) sums[row][i] *= correction;
    }
    __syncthreads();
#pragma unroll 4
    for (int key = 0; key < kKeys; ++key) {
      float values[kPiece / 32];
#pragma unroll
      for (int i = 0; i < kPiece / 32; ++i) {
        const uint32_t channel = 32 * i + lane_index();
        values[i] = channel < output_channels ? staged[key][channel] : 0.0f;
      }
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        const float weight = __shfl_sync(kFullWarp, weights[row], key);
#pragma unroll
        for (int i = 0; i < kPiece / 32; ++i) sums[row][i] = fmaf(weight, values[i], sums[row][i]);
      }
    }
  }

#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    if (first_row + row >= tile.rows) break;
    const uint32_t index = tile.first_row + first_row + row;
    const uint64_t partial = p.partial(tile.kv_head, index, tile.split);
    const float whole = warp_sum(total[row]);
    if (p.partial_sums && blockIdx.y == 0 && lane_index() == 0) {
      p.partial_scales[partial] = {maximum[row], whole};
    }
    T* output = p.row_of<T>(p.output, tile.kv_head, index);
#pragma unroll
    for (int i = 0; i < kPiece / 32; ++i) {
      const uint32_t channel = first_channel + 32 * i + lane_index();
      if (channel >= p.width) break;
      if (p.partial_sums) {
        p.partial_sums[partial * p.width + channel] = sums[row][i];
      } else {
        output[channel] = from_float<T>(sums[row][i] * normalizer(whole));
      }
    }
  }
}

constexpr int kMergeWarps = 8;
constexpr int kWarpSplits = 16;

// A block merges 32 channels of one row, over at most kMergeWarps · kWarpSplits splits.
template <typename T>
__device__ __forceinline__ void merge_splits(const AttentionParams& p) {
  __shared__ float merged[kMergeWarps][32];
  const uint32_t pieces = (p.width + 31) / 32, warp = threadIdx.x / 32;
  const uint32_t channel = blockIdx.x % pieces * 32 + lane_index();
  const uint32_t row = blockIdx.x / pieces % p.rows(), kv_head = blockIdx.x / pieces / p.rows();
  const uint64_t first = p.partial(kv_head, row, 0);
  T* output = p.row_of<T>(p.output, kv_head, row) + channel;
  wait_for_inputs();
  // Every load is issued before any is used, as this kernel's time is all latency.
  constexpr int kLaneSplits = kMergeWarps * kWarpSplits / 32;
  float2 scales[kLaneSplits];
  float sums[kWarpSplits];
#pragma unroll
  for (int i = 0; i < kLaneSplits; ++i) {
    const uint32_t split = 32 * i + lane_index();
    scales[i] = split < p.splits ? p.partial_scales[first + split] : float2{-INFINITY, 0.0f};
  }
#pragma unroll
  for (int i = 0; i < kWarpSplits; ++i) {
    const uint32_t split = kMergeWarps * i + warp;
    const bool exists = split < p.splits && channel < p.width;
    sums[i] = exists ? p.partial_sums[(first + split) * p.width + channel] : 0.0f;
  }
  float maximum = -INFINITY, total = 0.0f, sum = 0.0f, weights[kLaneSplits];
#pragma unroll
  for (int i = 0; i < kLaneSplits; ++i) maximum = fmaxf(maximum, scales[i].x);
  const float shift = shift_for(warp_max(maximum));
#pragma unroll
  for (int i = 0; i < kLaneSplits; ++i) {
    weights[i] = fast_exp2(scales[i].x - shift);
    total += weights[i] * scales[i].y;
  }
#pragma unroll
  for (int i = 0; i < kWarpSplits; ++i) {
    const int split = kMergeWarps * i;
    sum += __shfl_sync(kFullWarp, weights[split / 32], split % 32 + warp) * sums[i];
  }
  merged[warp][lane_index()] = sum * normalizer(warp_sum(total));
  __syncthreads();
  if (warp > 0 || channel >= p.width) return;
  sum = 0.0f;
#pragma unroll
  for (int from = 0; from < kMergeWarps; ++from) sum += merged[from][lane_index()];
  *output = from_float<T>(sum);
}

MOELOOM_FLOAT_KERNELS(attend, AttentionParams, kThreads, 4)
MOELOOM_FLOAT_KERNELS(merge_splits, AttentionParams, 32 * kMergeWarps)

}  // namespace moeloom
