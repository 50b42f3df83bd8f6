// The second kernel of the chunked delta rule, which walks a sequence's chunks in order.
//
// A warp keeps 16 rows of a state as tensor-core sums and works on the transposed equations. Each
// result is then already laid out as the next product's left operand, and nothing passes between
// warps. The block's last two warps only load.
#include "record.cuh"

namespace moeloom {

constexpr int kLoaders = 64;

// A chunk in shared memory: queries, keys, the Record, and the block's columns of the values.
template <int kWidth>
struct Stage {
  static constexpr uint32_t kTileBytes = kChunk * Tile<kWidth>::kPitch;

  Tile<kWidth> q, k;
  const Record& record;
  uint32_t values;
  // The odd 16 bytes keep neighbouring tokens in different banks.
  uint32_t value_pitch;

  __device__ __forceinline__ static Stage at(char* memory, uint32_t index, uint32_t warps) {
    const uint32_t pitch = 32 * warps + 16;
    char* first = memory + index * (2 * kTileBytes + sizeof(Record) + kChunk * pitch);
    const uint32_t address = shared_address(first);
    return {{address},
            {address + kTileBytes},
            *reinterpret_cast<const Record*>(first + 2 * kTileBytes),
            address + 2 * kTileBytes + static_cast<uint32_t>(sizeof(Record)),
            pitch};
  }

  template <typename T>
  __device__ __forceinline__ void fill(const DeltaParams& p, const StateSlice& slice,
                                       const Record* source, uint32_t first_token,
                                       uint32_t tokens) const {
    const uint32_t thread = threadIdx.x % kLoaders;
    fill_queries_and_keys<T, kLoaders>(p, thread, q, k, first_token, tokens,
                                       p.key_head(slice.head));
#pragma unroll
    for (uint32_t first = 0; first < sizeof(Record); first += 16 * kLoaders) {
      const uint32_t byte = first + 16 * thread;
      copy_async(shared_address(&record) + byte, reinterpret_cast<const char*>(source) + byte, 16);
    }
    // 4 or 8.
    const uint32_t chunks = value_pitch / 16 - 1, chunk = thread & (chunks - 1);
    const uint32_t rows = slice.first_row + 8 * chunk < p.value_width ? tokens : 0;
    const T* first = p.v.at<T>(first_token, slice.head) + slice.first_row + 8 * chunk;
#pragma unroll 4
    for (uint32_t token = thread / chunks; token < kChunk; token += kLoaders / chunks) {
      copy_chunk_async(values + token * value_pitch + 16 * chunk, first + token * p.v.token_stride,
                       token < rows);
    }
  }
};

// A lane's factors for the columns of one block of tokens.
struct TokenFactors {
  float2 halves[2];

  __device__ __forceinline__ TokenFactors(const float* factors, int block) {
    const float* first = factors + 16 * block + SumBlock::column(0);
    halves[0] = *reinterpret_cast<const float2*>(first);
    halves[1] = *reinterpret_cast<const float2*>(first + 8);
  }

  __device__ __forceinline__ float operator[](int i) const {
    return i % 2 ? halves[i / 4].y : halves[i / 4].x;
  }

  __device__ __forceinline__ void scale(SumBlock& block) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) block[i] *= (*this)[i];
  }
};

// sums += left · triangleᵀ.
template <typename T>
__device__ __forceinline__ void add_triangular(SumBlock (&sums)[kChunkBlocks],
                                               const uint32_t (&left)[kChunkBlocks][4],
                                               const Triangle& triangle) {
#pragma unroll
  for (int column = 0; column < kChunkBlocks; ++column) {
#pragma unroll
    for (int row = column; row < kChunkBlocks; ++row) {
      uint32_t right[4];
      triangle.load(row, column, right);
      mma_block<T>(sums[row], left[column], right);
    }
  }
}

// One warp's 16 rows of a state.
template <typename T, int kWidth>
struct StateRows {
  SumBlock state[kWidth / 16];

  // Calls visit(a pair of this lane's sums, their place in memory) for those inside the state.
  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(const DeltaParams& p, float* saved, uint32_t rows,
                                                Visit visit) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 2) {
      const uint32_t row = SumBlock::row(i % 8), column = i / 8 * 16 + SumBlock::column(i % 8);
      if (row < rows && column < p.key_width) {
        visit(&state[i / 8][i % 8], *reinterpret_cast<float2*>(saved + row * p.key_width + column));
      }
    }
  }

  // Advances the state by one chunk, and gives the transposed outputs.
  __device__ __forceinline__ void advance(const Stage<kWidth>& stage,
                                          SumBlock (&outputs)[kChunkBlocks]) {
    const Record& record = stage.record;
    SumBlock recalled[kChunkBlocks] = {}, updates[kChunkBlocks] = {};
    uint32_t left[kChunkBlocks][4], right[4];
#pragma unroll
    for (int column = 0; column < kWidth / 16; ++column) {
      state[column].template round_into<T>(left[0]);
#pragma unroll
      for (int block = 0; block < kChunkBlocks; ++block) {
        stage.k.right(right, block, column);
        mma_block<T>(recalled[block], left[0], right);
        stage.q.right(right, block, column);
        mma_block<T>(outputs[block], left[0], right);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) state[column][i] *= record.decay;
    }

    const uint32_t lane = lane_index();
    const uint32_t values = stage.values + (lane % 8 + lane / 16 * 8) * stage.value_pitch +
                            threadIdx.x / 32 * 32 + lane / 8 % 2 * 16;
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      Vector<T, 8> v;
      load_matrices<true>(v.words, values + 16 * block * stage.value_pitch);
      const TokenFactors factors(record.recall_factor, block);
#pragma unroll
      for (int i = 0; i < 8; ++i) recalled[block][i] = fmaf(-factors[i], recalled[block][i], v[i]);
      recalled[block].template round_into<T>(left[block]);
      TokenFactors(record.query_factor, block).scale(outputs[block]);
    }
    add_triangular<T>(updates, left, record.solve);
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block)
      updates[block].template round_into<T>(left[block]);
    add_triangular<T>(outputs, left, record.scores);
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      add_updates(stage.k, block, updates[block], left[block], {record.update_factor, block});
    }
  }

  // state += (updates ⊙ factors) · keys, for one block of tokens. `left` is `updates` rounded.
  __device__ __forceinline__ void add_updates(Tile<kWidth> keys, int block, SumBlock& updates,
                                              uint32_t (&left)[4], TokenFactors factors) {
    // A short key has a factor of up to 1000, which could overflow an f16 update but not the key.
    constexpr bool kScalesKeys = std::is_same_v<T, f16>;
    if constexpr (!kScalesKeys) {
      factors.scale(updates);
      updates.template round_into<T>(left);
    }
#pragma unroll
    for (int column = 0; column < kWidth / 16; ++column) {
      uint32_t right[4];
      keys.right_transposed(right, block, column);
      if constexpr (kScalesKeys) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t pair = pack_pair<f16>(factors.halves[i % 2].x, factors.halves[i % 2].y);
          asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(right[i]) : "r"(pair));
        }
      }
      mma_block<T>(state[column], left, right);
    }
  }
};

// Stores 16 channels of a chunk's outputs, of which the first `channels` exist.
template <typename T>
__device__ __forceinline__ void store_outputs(const SumBlock (&transposed)[kChunkBlocks], T* first,
                                              uint64_t token_stride, uint32_t tokens,
                                              uint32_t channels) {
#pragma unroll
  for (int block = 0; block < kChunkBlocks; ++block) {
    uint32_t pairs[4];
    transposed[block].round_into<T>(pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs[i]));
      const uint32_t token = 16 * block + i / 2 * 8 + lane_index() / 4;
      const uint32_t channel = i % 2 * 8 + lane_index() % 4 * 2;
      if (token < tokens && channel < channels) {
        *reinterpret_cast<uint32_t*>(first + token * token_stride + channel) = pairs[i];
      }
    }
  }
}

// The block has 2 or 4 warps besides the loaders, and p.stages stages of shared memory.
template <typename T, int kWidth>
__device__ __forceinline__ void scan(const DeltaParams& p) {
  extern __shared__ __align__(128) char memory[];
  const uint32_t warps = (blockDim.x - kLoaders) / 32, warp = threadIdx.x / 32;
  const StateSlice slice(p, 16 * warps);
  wait_for_inputs();
  if (!p.sequences.are_valid()) return p.spoil_output<T>();
  const uint32_t begin = p.sequences.start(slice.sequence);
  const uint32_t end = p.sequences.start(slice.sequence + 1);
  if (begin == end) return;
  const uint32_t chunks = (end - begin - 1) / kChunk + 1;
  // Both roles meet once for each chunk: it has arrived, and the one before it is done with.
  // They do so from different instructions, which only the unaligned barrier allows.
  const auto meet = [] { asm volatile("barrier.sync 1;" ::: "memory"); };
  const auto next_slot = [&](uint32_t slot) { return slot + 1 == p.stages ? 0 : slot + 1; };

  if (warp >= warps) {
    const uint32_t records = first_record(p.sequences, slice.sequence);
    for (uint32_t chunk = 0, slot = 0; chunk < chunks + p.stages - 1; ++chunk) {
      if (chunk >= p.stages - 1) {
        p.stages == 3 ? wait_for_copies<1>() : wait_for_copies<0>();
        meet();
      }
      if (chunk < chunks) {
        const uint32_t first_token = begin + chunk * kChunk;
        Stage<kWidth>::at(memory, slot, warps)
            .template fill<T>(p, slice, record_at(p, records + chunk, slice.head), first_token,
                              end - first_token);
      }
      commit_copies();
      slot = next_slot(slot);
    }
    return;
  }

  const uint32_t first_row = slice.first_row + 16 * warp;
  const uint32_t rows = p.value_width - min(first_row, p.value_width);
  float* saved = p.state_row(slice.sequence, slice.head, first_row);
  StateRows<T, kWidth> own = {};
  own.for_each_pair(p, saved, rows,
                    [](float* sums, float2 pair) { sums[0] = pair.x, sums[1] = pair.y; });
#pragma unroll 1
  for (uint32_t chunk = 0, slot = 0; chunk < chunks; ++chunk, slot = next_slot(slot)) {
    meet();
    SumBlock outputs[kChunkBlocks] = {};
    own.advance(Stage<kWidth>::at(memory, slot, warps), outputs);
    const uint32_t first_token = begin + chunk * kChunk;
    store_outputs(outputs, p.output.at<T>(first_token, slice.head) + first_row,
                  p.output.token_stride, end - first_token, rows);
  }
  own.for_each_pair(p, saved, rows, [](float* sums, float2& pair) { pair = {sums[0], sums[1]}; });
}

MOELOOM_KERNEL(scan_64_f16, DeltaParams, (192, 1), scan<f16, 64>(p))
MOELOOM_KERNEL(scan_64_bf16, DeltaParams, (192, 1), scan<bf16, 64>(p))
MOELOOM_KERNEL(scan_128_f16, DeltaParams, (192, 1), scan<f16, 128>(p))
MOELOOM_KERNEL(scan_128_bf16, DeltaParams, (192, 1), scan<bf16, 128>(p))

}  // namespace moeloom
