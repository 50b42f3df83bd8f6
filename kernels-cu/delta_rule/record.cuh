// The chunked delta rule, and what its first kernel leaves for its second.
//
// Within a chunk let γ be the running sum of log_decay, K and Q the unit keys and scaled queries,
// S the state before the chunk, and D[i][j] = exp(γi - γj) for j <= i and 0 above. Then
//
//   A = (I + strictly lower part of diag(β) · (D ⊙ K·Kᵀ))⁻¹ · diag(β)
//   U = A · (V - diag(exp γ) · K·Sᵀ)                  each token's update
//   O = diag(exp γ) · Q·Sᵀ + (D ⊙ Q·Kᵀ) · U
//   S ← exp(γ_last) · S + Uᵀ · diag(exp(γ_last - γ)) · K
//
// A and D ⊙ Q·Kᵀ do not depend on S, so all chunks prepare them at once. No exponent is positive.
#pragma once

#include "../common/tile.cuh"
#include "problem.cuh"

namespace moeloom {

constexpr int kChunk = 64;
constexpr int kChunkBlocks = kChunk / 16;

// The 16×16 blocks on and below the diagonal, each as every lane's right operands.
struct Triangle {
  uint4 blocks[kChunkBlocks * (kChunkBlocks + 1) / 2][32];

  template <typename T>
  __device__ __forceinline__ void store(int row, int column, const SumBlock& block) {
    uint32_t left[4];
    block.round_into<T>(left);
    blocks[row * (row + 1) / 2 + column][lane_index()] = {left[0], left[2], left[1], left[3]};
  }

  __device__ __forceinline__ void load(int row, int column, uint32_t (&right)[4]) const {
    const uint4 bits = blocks[row * (row + 1) / 2 + column][lane_index()];
    right[0] = bits.x, right[1] = bits.y, right[2] = bits.z, right[3] = bits.w;
  }
};

// One chunk of one value head. The factors include the norms, so they apply to raw keys and
// queries.
struct Record {
  Triangle solve;
  Triangle scores;
  float recall_factor[kChunk];
  float query_factor[kChunk];
  float update_factor[kChunk];
  float decay;
  float padding[kChunk - 1];
};
static_assert(sizeof(Record) == 11264);

// Where a sequence's records start. This leaves room for every partial chunk without a prefix sum.
__device__ __forceinline__ uint32_t first_record(const Sequences& sequences, uint32_t sequence) {
  return sequences.start(sequence) / kChunk + sequence;
}

__device__ __forceinline__ Record* record_at(const DeltaParams& p, uint32_t index, uint32_t head) {
  return static_cast<Record*>(p.records) + uint64_t{index} * p.value_heads + head;
}

// Starts loading a chunk's queries and keys, as thread `thread` of kThreads.
template <typename T, int kThreads, int kWidth>
__device__ __forceinline__ void fill_queries_and_keys(const DeltaParams& p, uint32_t thread,
                                                      Tile<kWidth> q, Tile<kWidth> k,
                                                      uint32_t first_token, uint32_t tokens,
                                                      uint32_t key_head) {
  const auto from = [&](Tile<kWidth> target, const Heads& source) {
    const T* first = source.at<T>(first_token, key_head);
    const auto row_at = [&](uint32_t token) { return first + token * source.token_stride; };
    target.template fill<kChunk, kThreads>(thread, row_at, tokens, p.key_width);
  };
  from(k, p.k), from(q, p.q);
}

}  // namespace moeloom
