// The first kernel of the chunked delta rule: one block writes one Record.
#include "../common/scan.cuh"
#include "inverse.cuh"

namespace moeloom {

// Stronger decay than this is 0 in effect. Clamping keeps γ small enough to subtract accurately.
constexpr float kLowestLogDecay = -60.0f;

template <int kWidth>
struct PrepareMemory {
  union {
    alignas(128) uint16_t tiles[2][kChunk * kWidth];
    System system;
  };
  alignas(16) float gamma[kChunk], beta[kChunk], key_scale[kChunk], query_scale[kChunk];
};

// One warp loads the chunk's controls and sums the decay. Tokens past the end do nothing.
template <int kWidth>
__device__ __forceinline__ void load_controls(const DeltaParams& p, PrepareMemory<kWidth>& memory,
                                              uint32_t first_token, uint32_t tokens,
                                              uint32_t head) {
  float log_decay[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t token = 2 * lane_index() + i;
    const uint64_t control = (uint64_t{first_token} + token) * p.value_heads + head;
    const float value = token < tokens ? p.log_decay[control] : 0.0f;
    log_decay[i] = value < kLowestLogDecay ? kLowestLogDecay : value;
    memory.beta[token] = token < tokens ? p.beta[control] : 0.0f;
  }
  const float sum = warp_inclusive_sum(log_decay[0] + log_decay[1]);
  memory.gamma[2 * lane_index()] = sum - log_decay[1];
  memory.gamma[2 * lane_index() + 1] = sum;
}

// Writes `factor` over the square root of each diagonal entry.
__device__ __forceinline__ void store_inverse_norms(const SumBlock& products, float factor,
                                                    float* scales) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (SumBlock::row(i) == SumBlock::column(i)) {
      scales[SumBlock::row(i)] = factor * inverse_norm(products[i]);
    }
  }
}

// Warp w has token block w. It multiplies its queries by the keys of blocks 0 to w, and its keys
// by the keys of blocks w to 3, so that every warp has five products.
template <typename T, int kWidth>
__device__ __forceinline__ void prepare(const DeltaParams& p) {
  __shared__ PrepareMemory<kWidth> memory;
  const uint32_t head = blockIdx.x % p.value_heads, index = blockIdx.x / p.value_heads;
  const uint32_t warp = threadIdx.x / 32;
  wait_for_inputs();
  if (!p.sequences.are_valid()) return;
  const uint32_t sequence =
      p.sequences.last_where([&](uint32_t n) { return first_record(p.sequences, n) <= index; });
  const uint32_t begin = p.sequences.start(sequence), end = p.sequences.start(sequence + 1);
  const uint64_t skipped = uint64_t{index - first_record(p.sequences, sequence)} * kChunk;
  if (skipped >= end - begin) return;
  const uint32_t first_token = begin + skipped, tokens = end - first_token;
  const Tile<kWidth> q = {shared_address(memory.tiles[0])}, k = {shared_address(memory.tiles[1])};
  fill_queries_and_keys<T, 128>(p, threadIdx.x, q, k, first_token, tokens, p.key_head(head));
  commit_copies();
  if (warp == 0) load_controls(p, memory, first_token, tokens, head);
  wait_for_copies<0>();
  __syncthreads();

  SumBlock by_query[kChunkBlocks] = {}, by_key[kChunkBlocks] = {}, query_squares = {};
#pragma unroll
  for (int column = 0; column < kWidth / 16; ++column) {
    uint32_t queries[4], keys[4], right[4];
    q.left(queries, warp, column);
    k.left(keys, warp, column);
    Tile<kWidth>::as_right(right, queries);
    mma_block<T>(query_squares, queries, right);
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      k.right(right, block, column);
      if (block <= warp) mma_block<T>(by_query[block], queries, right);
      if (block >= warp) mma_block<T>(by_key[block], keys, right);
    }
  }
  store_inverse_norms(query_squares, p.query_scale, memory.query_scale + 16 * warp);
#pragma unroll
  for (int block = 0; block < kChunkBlocks; ++block) {
    if (block == warp) store_inverse_norms(by_key[block], 1.0f, memory.key_scale + 16 * warp);
  }
  __syncthreads();

  Record& record = *record_at(p, index, head);
#pragma unroll
  for (int block = 0; block < kChunkBlocks; ++block) {
    if (block <= warp) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const uint32_t i = 16 * warp + SumBlock::row(e), j = 16 * block + SumBlock::column(e);
        const float factor =
            memory.query_scale[i] * memory.key_scale[j] * __expf(memory.gamma[i] - memory.gamma[j]);
        by_query[block][e] = j <= i ? by_query[block][e] * factor : 0.0f;
      }
      record.scores.store<T>(warp, block, by_query[block]);
    }
    if (block >= warp) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const uint32_t j = 16 * warp + SumBlock::row(e), i = 16 * block + SumBlock::column(e);
        by_key[block][e] *= memory.beta[i] * memory.key_scale[i] * memory.key_scale[j] *
                            __expf(memory.gamma[i] - memory.gamma[j]);
        if (e % 2 == 1) {
          *reinterpret_cast<float2*>(&memory.system.columns[j][i - 1]) = {by_key[block][e - 1],
                                                                          by_key[block][e]};
        }
      }
    }
  }
  if (const uint32_t i = threadIdx.x; i < kChunk) {
    const float gamma = memory.gamma[i], decay = expf(gamma);
    record.recall_factor[i] = decay * memory.key_scale[i];
    record.query_factor[i] = decay * memory.query_scale[i];
    record.update_factor[i] = expf(memory.gamma[kChunk - 1] - gamma) * memory.key_scale[i];
    if (i == kChunk - 1) record.decay = decay;
  }
  memory.system.invert_diagonal_block(warp);
  __syncthreads();
  memory.system.for_each_inverse_block(warp, [&](int column, SumBlock block) {
#pragma unroll
    for (int e = 0; e < 8; ++e) block[e] *= memory.beta[16 * column + SumBlock::column(e)];
    record.solve.store<T>(warp, column, block);
  });
}

MOELOOM_KERNEL(prepare_64_f16, DeltaParams, (128, 5), prepare<f16, 64>(p))
MOELOOM_KERNEL(prepare_64_bf16, DeltaParams, (128, 5), prepare<bf16, 64>(p))
MOELOOM_KERNEL(prepare_128_f16, DeltaParams, (128, 5), prepare<f16, 128>(p))
MOELOOM_KERNEL(prepare_128_bf16, DeltaParams, (128, 5), prepare<bf16, 128>(p))

}  // namespace moeloom
