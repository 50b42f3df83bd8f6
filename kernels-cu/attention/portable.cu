// Causal attention on mma.sync: prefill for cards other than Hopper, and decoding on every card.
// Heads narrower than kWidth are padded with zeros as they are loaded.
#include "../common/launch.cuh"
#include "../common/operands.cuh"
#include "problem.cuh"
#include "softmax.cuh"

namespace moeloom {

// One warp's 16 rows.
template <typename T, int kWidth>
struct WarpRows {
  static constexpr int kColumnBlocks = kWidth / 16;

  RunningSoftmax softmax;
  SumBlock sums[kColumnBlocks] = {};
  int32_t end_key[2];

  __device__ __forceinline__ WarpRows(const AttentionParams& p, const RowTile& tile, uint32_t first)
      : end_key{static_cast<int32_t>(tile.end_for(p, first + SumBlock::row(0))),
                static_cast<int32_t>(tile.end_for(p, first + SumBlock::row(2)))} {}

  // Takes in the 16 · kKeyBlocks keys from `first_key` on.
  template <int kKeyBlocks>
  __device__ __forceinline__ void attend(Tile<kWidth> q, Tile<kWidth> k, Tile<kWidth> v,
                                         int32_t first_key, float scale) {
    SumBlock scores[kKeyBlocks] = {};
    uint32_t left[4], right[4];
#pragma unroll
    for (int column = 0; column < kColumnBlocks; ++column) {
      q.left(left, 0, column);
#pragma unroll
      for (int keys = 0; keys < kKeyBlocks; ++keys) {
        k.right(right, keys, column);
        mma_block<T>(scores[keys], left, right);
      }
    }
    if (first_key + 16 * kKeyBlocks > end_key[0]) {
      softmax.mask(scores, 0, {end_key[0] - first_key, end_key[1] - first_key});
    }
    softmax.absorb(scores, scale);
    softmax.correct(sums);
#pragma unroll
    for (int keys = 0; keys < kKeyBlocks; ++keys) {
      scores[keys].template round_into<T>(left);
#pragma unroll
      for (int column = 0; column < kColumnBlocks; ++column) {
        v.right_transposed(right, keys, column);
        mma_block<T>(sums[column], left, right);
      }
    }
  }
};

// A tile of keys, followed by the tile of their values.
template <typename T, int kWidth, int kKeys>
struct KeyStage {
  static constexpr uint32_t kBytes = 2 * kKeys * Tile<kWidth>::kPitch;

  Tile<kWidth> k, v;

  __device__ __forceinline__ KeyStage(uint32_t first_stage, uint32_t index)
      : k{first_stage + index * kBytes}, v{k.address + kBytes / 2} {}

  // Always commits a group, so that waits can count them.
  template <int kThreads>
  __device__ __forceinline__ void fill(const AttentionParams& p, const RowTile& tile,
                                       uint32_t first_key) const {
    const auto from = [&](Tile<kWidth> target, const Heads& source) {
      const T* first = source.at<T>(first_key, tile.kv_head);
      const auto row_at = [&](uint32_t key) { return first + key * source.token_stride; };
      target.template fill<kKeys, kThreads>(threadIdx.x % kThreads, row_at,
                                            tile.end_key - first_key, p.width);
    };
    if (first_key < tile.end_key) from(k, p.k), from(v, p.v);
    commit_copies();
  }
};

// The whole block starts loading the tile's queries. Rows past its last are left as they are,
// which no other row depends on.
template <typename T, int kWidth>
__device__ __forceinline__ void fill_queries(const AttentionParams& p, const RowTile& tile,
                                             Tile<kWidth> q) {
  const uint32_t chunk = threadIdx.x % q.kChunks;
#pragma unroll 1
  for (uint32_t row = threadIdx.x / q.kChunks; row < tile.rows; row += blockDim.x / q.kChunks) {
    const T* source = p.row_of<T>(p.q, tile.kv_head, tile.first_row + row) + 8 * chunk;
    copy_chunk_async(q.address + swizzled(row, chunk, q.kPitch), source, 8 * chunk < p.width);
  }
}

// Four warps with 16 rows each share two stages of keys. The context is not split.
template <typename T, int kWidth>
__device__ __forceinline__ void prefill(const AttentionParams& p) {
  constexpr int kKeys = kWidth == 256 ? 32 : 64;
  using Stage = KeyStage<T, kWidth, kKeys>;
  static_assert(64 * Tile<kWidth>::kPitch + 2 * Stage::kBytes <= 99 * 1024);
  extern __shared__ __align__(128) char memory[];
  const uint32_t first = threadIdx.x / 32 * 16;
  const Tile<kWidth> q = {shared_address(memory) + first * Tile<kWidth>::kPitch};
  const uint32_t stages = shared_address(memory) + 64 * Tile<kWidth>::kPitch;
  wait_for_inputs();
  const RowTile tile(p, 64, kKeys, p.context());
  fill_queries<T, kWidth>(p, tile, {shared_address(memory)});
  Stage(stages, 0).template fill<128>(p, tile, 0);
  WarpRows<T, kWidth> rows(p, tile, first);
  for (uint32_t key = 0; key < tile.end_key; key += kKeys) {
    wait_for_copies<0>();
    __syncthreads();
    const Stage stage(stages, key / kKeys % 2);
    Stage(stages, (key / kKeys + 1) % 2).template fill<128>(p, tile, key + kKeys);
    rows.template attend<kKeys / 16>(q, stage.k, stage.v, key, p.scale);
  }
  wait_for_copies<0>();
  rows.softmax.normalize(rows.sums);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = first + SumBlock::row(2 * half);
    T* output = p.row_of<T>(p.output, tile.kv_head, tile.first_row + row);
#pragma unroll
    for (int i = 2 * half; i < kWidth / 2; i += 4) {
      const uint32_t column = i / 8 * 16 + SumBlock::column(i % 8);
      const SumBlock& block = rows.sums[i / 8];
      if (row < tile.rows && column < p.width) {
        Vector<T, 2>::rounded([&](int j) { return block[i % 8 + j]; }).store(output + column);
      }
    }
  }
}

// Asks for the keys and values of each warp's first stage.
template <typename T>
__device__ __forceinline__ void prefetch_first_keys(const AttentionParams& p, const RowTile& tile) {
  const uint32_t key = tile.first_key + threadIdx.x;
  if (key < min(tile.end_key, tile.first_key + blockDim.x / 2)) {
    prefetch_range(p.k.at<T>(key, tile.kv_head), p.width * sizeof(T));
    prefetch_range(p.v.at<T>(key, tile.kv_head), p.width * sizeof(T));
  }
}

// The warps share 16 rows and take turns at 16 keys, each with a pipeline of its own. The block
// writes its split's partial result. Shared memory: the queries, then kStages stages for each warp.
template <typename T, int kWidth>
__device__ __forceinline__ void decode(const AttentionParams& p) {
  constexpr uint32_t kStages = 3, kSumPitch = kWidth + 8;
  using Stage = KeyStage<T, kWidth, 16>;
  constexpr uint32_t kQueryBytes = 16 * Tile<kWidth>::kPitch, kWarpBytes = kStages * Stage::kBytes;
  extern __shared__ __align__(128) char memory[];
  const uint32_t warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const Tile<kWidth> q = {shared_address(memory)};
  const uint32_t stages = q.address + kQueryBytes + warp * kWarpBytes;
  const uint32_t stride = 16 * warps;
  // The length is read while the previous kernel may still be running, and loads start on that
  // guess. They are repeated if it proves out of date.
  RowTile tile(p, 16, 16, p.context());
  prefetch_first_keys<T>(p, tile);
  wait_for_inputs();
  const uint32_t context = p.context();
#pragma unroll 1
  while (true) {
#pragma unroll 1
    for (uint32_t stage = 0; stage < kStages; ++stage) {
      Stage(stages, stage).template fill<32>(p, tile, tile.first_key + 16 * warp + stage * stride);
      if (stage == 0) {
        fill_queries<T>(p, tile, q);
        commit_copies();
      }
    }
    if (tile.context == context) break;
    wait_for_copies<0>();
    tile = RowTile(p, 16, 16, context);
  }
  WarpRows<T, kWidth> rows(p, tile, 0);
  wait_for_copies<kStages - 1>();
  __syncthreads();
  for (uint32_t key = tile.first_key + 16 * warp, step = 0; key < tile.end_key;
       key += stride, ++step) {
    const Stage stage(stages, step % kStages);
    rows.template attend<1>(q, stage.k, stage.v, key, p.scale);
    __syncwarp();
    stage.template fill<32>(p, tile, key + kStages * stride);
    wait_for_copies<kStages - 1>();
    __syncwarp();
  }

  // Each warp leaves its sums in its own stages, with each row's maximum and total after the row.
  const auto sums_of = [&](uint32_t warp, uint32_t row) {
    return reinterpret_cast<float*>(memory + kQueryBytes + warp * kWarpBytes) + row * kSumPitch;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* sums = sums_of(warp, SumBlock::row(2 * half));
    const float total = warp_sum<4>(rows.softmax.total[half]);
    if (8 * half >= tile.rows) break;
    if (lane_index() % 4 == 0) sums[kWidth] = rows.softmax.maximum[half], sums[kWidth + 1] = total;
#pragma unroll
    for (int i = 2 * half; i < kWidth / 2; i += 4) {
      const SumBlock& block = rows.sums[i / 8];
      *reinterpret_cast<float2*>(sums + i / 8 * 16 + SumBlock::column(i % 8)) = {block[i % 8],
                                                                                 block[i % 8 + 1]};
    }
  }
  __syncthreads();
  // Sixteen threads merge each row.
  for (uint32_t row = threadIdx.x / 16; row < tile.rows; row += blockDim.x / 16) {
    float maximum = -INFINITY, total = 0.0f, merged[kWidth / 16] = {};
    for (uint32_t from = 0; from < warps; ++from)
      maximum = fmaxf(maximum, sums_of(from, row)[kWidth]);
    for (uint32_t from = 0; from < warps; ++from) {
      const float* sums = sums_of(from, row);
      const float weight = fast_exp2(sums[kWidth] - shift_for(maximum));
      total += weight * sums[kWidth + 1];
#pragma unroll
      for (int i = 0; i < kWidth / 16; i += 4) {
        const auto values = Vector<float>::load(sums + 16 * i + threadIdx.x % 16 * 4);
#pragma unroll
        for (int j = 0; j < 4; ++j) merged[i + j] += weight * values[j];
      }
    }
    const uint64_t partial = p.partial(tile.kv_head, tile.first_row + row, tile.split);
    if (threadIdx.x % 16 == 0) p.partial_scales[partial] = {maximum, total};
#pragma unroll
    for (int i = 0; i < kWidth / 16; i += 4) {
      const uint32_t column = 16 * i + threadIdx.x % 16 * 4;
      const auto values = Vector<float>::rounded([&](int j) { return merged[i + j]; });
      if (column < p.width) values.store(p.partial_sums + partial * p.width + column);
    }
  }
}

#define MOELOOM_ATTENTION(name, type, width) \
  MOELOOM_KERNEL(name##_##width##_##type, AttentionParams, (128), name<type, width>(p))
#define MOELOOM_ATTENTION_WIDTHS(name, type) \
  MOELOOM_ATTENTION(name, type, 64)          \
  MOELOOM_ATTENTION(name, type, 128)         \
  MOELOOM_ATTENTION(name, type, 256)

MOELOOM_ATTENTION_WIDTHS(prefill, f16)
MOELOOM_ATTENTION_WIDTHS(prefill, bf16)
MOELOOM_ATTENTION_WIDTHS(decode, f16)
MOELOOM_ATTENTION_WIDTHS(decode, bf16)

}  // namespace moeloom
