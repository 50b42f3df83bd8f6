// Causal attention for prefill on Hopper: TMA loads, and two warpgroups of 64 queries that take
// turns at the tensor cores, so that one's softmax runs under the other's products.
//
// Tiles of keys are counted back from the last key that the block sees. Nothing past the context
// is then ever read, and the earliest tile's overhang below key 0 arrives as zeros.
#include "../common/launch.cuh"
#include "../common/tma.cuh"
#include "../common/wgmma.cuh"
#include "problem.cuh"
#include "softmax.cuh"

namespace moeloom {

// Each map is [width, token, head].
struct HopperAttentionParams {
  TensorMap q, k, v, output;
  AttentionParams problem;
  // Whether blocks are in clusters of two heads of one group, which share their loads.
  uint32_t paired;
};

constexpr uint32_t kStages = 2;
constexpr uint32_t kConsumers = 2;
constexpr uint32_t kBlockQueries = 64 * kConsumers;

template <int kWidth>
struct SharedLayout {
  static constexpr uint32_t kKeys = kWidth == 256 ? 80 : 128;
  static constexpr uint32_t kBoxes = kWidth / kBoxSide;
  static constexpr uint32_t kKeyBoxBytes = kKeys * 128;
  static constexpr uint32_t kQueryBytes = kBoxes * kBoxBytes;
  static constexpr uint32_t kTileBytes = kBoxes * kKeyBoxBytes;
  // Keys and values alternate in one ring: load 2i is tile i's keys, and 2i + 1 its values.
  static constexpr uint32_t kSlots = 2 * kStages;

  uint32_t base;

  __device__ uint32_t queries(uint32_t consumer) const { return base + consumer * kQueryBytes; }
  __device__ uint32_t slot(uint32_t load) const {
    return queries(kConsumers) + load % kSlots * kTileBytes;
  }
  __device__ Barrier barrier(uint32_t index) const {
    return {queries(kConsumers) + kSlots * kTileBytes + 8 * index};
  }
  __device__ Barrier filled(uint32_t load) const { return barrier(load % kSlots); }
  __device__ Barrier freed(uint32_t load) const { return barrier(kSlots + load % kSlots); }
  __device__ Barrier queries_filled() const { return barrier(2 * kSlots); }
  __device__ static uint32_t parity(uint32_t load) { return load / kSlots % 2; }
};

// A block's queries and keys. Later queries see more keys, so they are scheduled first.
struct QueryTile {
  int32_t head, first_token, context, keys, tiles;

  __device__ __forceinline__ QueryTile(const AttentionParams& p, uint32_t tile_keys) {
    const uint32_t heads = p.kv_heads * p.group;
    head = blockIdx.x % heads;
    first_token = ((p.tokens - 1) / kBlockQueries - blockIdx.x / heads) * kBlockQueries;
    context = p.context();
    keys = p.visible(context, first_token + kBlockQueries - 1);
    tiles = max((keys + tile_keys - 1) / tile_keys, 1u);
  }
};

template <int kWidth>
__device__ __forceinline__ void produce(const HopperAttentionParams& p, SharedLayout<kWidth> shared,
                                        const QueryTile& tile) {
  using Shared = SharedLayout<kWidth>;
  const uint64_t policy = cache_policy(Keep::kNormal);
  shared.queries_filled().arrive_expecting(kConsumers * Shared::kQueryBytes);
  for (int32_t box = 0; box < kConsumers * Shared::kBoxes; ++box) {
    const int32_t x = box % Shared::kBoxes * 64, y = tile.first_token + box / Shared::kBoxes * 64;
    load_box(shared.queries(0) + box * kBoxBytes, {&p.q, x, y, tile.head}, shared.queries_filled(),
             cache_policy(Keep::kBriefly));
  }
  const int32_t kv_head = tile.head / p.problem.group;
  const auto fill = [&](uint32_t load) {
    shared.freed(load).wait(Shared::parity(load) ^ 1);
    shared.filled(load).arrive_expecting(Shared::kTileBytes);
    const int32_t first_key = tile.keys - static_cast<int32_t>((load / 2 + 1) * Shared::kKeys);
#pragma unroll
    for (int32_t box = 0; box < Shared::kBoxes; ++box) {
      const Box source = {load % 2 ? &p.v : &p.k, box * 64, first_key, kv_head};
      const uint32_t target = shared.slot(load) + box * Shared::kKeyBoxBytes;
      if (!p.paired) {
        load_box(target, source, shared.filled(load), policy);
      } else if ((box + load) % 2 == cluster_rank()) {
        load_box_for_pair(target, source, shared.filled(load), policy);
      }
    }
  };
  // In the order of use: a tile's keys come before the previous tile's values.
  fill(0);
  for (int32_t index = 0; index < tile.tiles; ++index) {
    if (index + 1 < tile.tiles) fill(2 * index + 2);
    fill(2 * index + 1);
  }
}

// sums[64,kWidth] += weights[64,16] · values[16,kWidth], with the weights in registers.
template <typename T, int kWidth>
__device__ __forceinline__ void add_weighted(float* sums, const uint32_t (&weights)[4],
                                             uint64_t values) {
  // clang-format off
  // Operands 0 to 2 only keep the sums at the numbers that the shared macros give them.
#define MOELOOM_WEIGHTED(n, type, operands)                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {"             \
               MOELOOM_SUMS_##n(MOELOOM_NAMES, MOELOOM_MORE_NAMES) "}, " operands               \
               ", %0, 1, 1, 1, 1;"                                                              \
               : "+l"(values), "=r"(unused[0]), "=r"(unused[1])                                 \
                 MOELOOM_SUMS_##n(MOELOOM_BIND, MOELOOM_BIND)                                   \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]))
#define MOELOOM_WEIGHTED_OF(n, operands)                                                        \
  if constexpr (kWidth == n && std::is_same_v<T, f16>) MOELOOM_WEIGHTED(n, "f16", operands);    \
  if constexpr (kWidth == n && std::is_same_v<T, bf16>) MOELOOM_WEIGHTED(n, "bf16", operands);
  [[maybe_unused]] uint32_t unused[2];
  MOELOOM_WEIGHTED_OF(64, "{%35,%36,%37,%38}")
  MOELOOM_WEIGHTED_OF(128, "{%67,%68,%69,%70}")
  MOELOOM_WEIGHTED_OF(256, "{%131,%132,%133,%134}")
  // clang-format on
}

// One warpgroup's 64 queries.
template <typename T, int kWidth>
struct Consumer {
  using Shared = SharedLayout<kWidth>;
  static constexpr int kKeyBlocks = Shared::kKeys / 16;

  const HopperAttentionParams& p;
  const Shared shared;
  const QueryTile& tile;
  const uint32_t index;
  RunningSoftmax softmax = {};
  SumBlock sums[kWidth / 16] = {};
  SumBlock scores[kKeyBlocks] = {};
  uint32_t weights[kKeyBlocks][4] = {};

  __device__ __forceinline__ uint32_t first_token() const { return tile.first_token + 64 * index; }

  __device__ __forceinline__ void wait_for_turn() const { sync_threads(1 + index, 256); }

  __device__ __forceinline__ void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(2 - index) : "memory");
  }

  __device__ __forceinline__ void release(uint32_t load) const {
    // Thread 0 tells block 0 of the cluster, and thread 64 tells block 1 if there is one.
    const uint32_t thread = threadIdx.x % 128;
    Barrier{in_block(shared.freed(load).address, thread / 64 & p.paired)}.arrive_in_cluster(
        thread == 0 || thread == 64 * p.paired);
  }

  __device__ __forceinline__ void start_scores(uint32_t load) {
    const uint64_t q = operand_descriptor(shared.queries(index));
    const uint64_t k = operand_descriptor(shared.slot(load));
    shared.filled(load).wait(Shared::parity(load));
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      const uint32_t box = step / 4, slice = step % 4 * kSliceBytes<Major::kDepth>;
      wgmma<T, Shared::kKeys, Major::kDepth, Major::kDepth>(
          &scores[0][0], q + ((box * kBoxBytes + slice) >> 4),
          k + ((box * Shared::kKeyBoxBytes + slice) >> 4), step > 0);
    }
    commit_wgmma();
  }

  __device__ __forceinline__ void start_sums(uint32_t load) {
    // These boxes are taller than the ones that operand_descriptor assumes.
    constexpr uint64_t kTallerBoxes = ((Shared::kKeyBoxBytes - kBoxBytes) >> 4) << 16;
    const uint64_t v = operand_descriptor(shared.slot(load)) + kTallerBoxes;
    shared.filled(load).wait(Shared::parity(load));
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kKeyBlocks; ++step) {
      add_weighted<T, kWidth>(&sums[0][0], weights[step],
                              v + ((step * kSliceBytes<Major::kExtent>) >> 4));
    }
    commit_wgmma();
  }

  __device__ __forceinline__ void absorb_scores(int32_t key_tile) {
    pin_registers<8 * kKeyBlocks>(&scores[0][0]);
    release(2 * key_tile);
    const int32_t first_key = tile.keys - (key_tile + 1) * static_cast<int32_t>(Shared::kKeys);
    // Only the tiles on the diagonal and the one below key 0 hide anything.
    if (first_key < 0 || key_tile * Shared::kKeys < kBlockQueries - 64 * index) {
      const auto end = [&](int i) -> int32_t {
        const uint32_t token = first_token() + threadIdx.x % 128 / 32 * 16 + SumBlock::row(i);
        return p.problem.visible(tile.context, token) - first_key;
      };
      softmax.mask(scores, -first_key, {end(0), end(2)});
    }
    softmax.absorb(scores, p.problem.scale);
  }

  __device__ __forceinline__ void round_weights() {
#pragma unroll
    for (int i = 0; i < kKeyBlocks; ++i) scores[i].template round_into<T>(weights[i]);
  }

  __device__ __forceinline__ void finish_sums(uint32_t load) {
    wait_for_wgmma<0>();
    pin_registers<kWidth / 2>(&sums[0][0]);
    release(load);
  }

  // Through the warpgroup's own queries, which are no longer needed.
  __device__ __forceinline__ void store() {
    softmax.normalize(sums);
    const uint32_t row = threadIdx.x % 128 / 32 * 16 + lane_index() % 16;
#pragma unroll
    for (int block = 0; block < kWidth / 16; ++block) {
      uint32_t rounded[4];
      sums[block].template round_into<T>(rounded);
      const uint32_t box = shared.queries(index) + block / 4 * kBoxBytes;
      store_matrices<false>(box + swizzled(row, block % 4 * 2 + lane_index() / 16), rounded);
    }
    fence_async_proxy();
    sync_threads(3 + index, 128);
    if (threadIdx.x % 128 == 0) {
      for (int32_t box = 0; box < Shared::kBoxes; ++box) {
        store_box({&p.output, box * 64, static_cast<int32_t>(first_token()), tile.head},
                  shared.queries(index) + box * kBoxBytes);
      }
      wait_for_store_reads<0>();
    }
    __syncwarp();
  }

  __device__ __forceinline__ void run() {
    if (index == 1) pass_turn();
    shared.queries_filled().wait(0);
    start_scores(0);
    wait_for_wgmma<0>();
    absorb_scores(0);
    round_weights();
#pragma unroll 1
    for (int32_t key_tile = 1; key_tile < tile.tiles; ++key_tile) {
      wait_for_turn();
      start_scores(2 * key_tile);
      start_sums(2 * key_tile - 1);
      pass_turn();
      wait_for_wgmma<1>();
      absorb_scores(key_tile);
      finish_sums(2 * key_tile - 1);
      round_weights();
      softmax.correct(sums);
    }
    wait_for_turn();
    start_sums(2 * tile.tiles - 1);
    if (index == 0) pass_turn();
    finish_sums(2 * tile.tiles - 1);
    store();
  }
};

template <typename T, int kWidth>
__device__ __forceinline__ void prefill(const HopperAttentionParams& p) {
  using Shared = SharedLayout<kWidth>;
  extern __shared__ char memory[];
  const Shared shared = {(shared_address(memory) + 1023) & ~1023u};
  if (threadIdx.x == 0) {
    for (uint32_t load = 0; load < Shared::kSlots; ++load) {
      shared.filled(load).init(1);
      shared.freed(load).init(p.paired ? 2 * kConsumers : kConsumers);
    }
    shared.queries_filled().init(1);
    prefetch_map(p.q), prefetch_map(p.k), prefetch_map(p.v);
  }
  __syncthreads();
  sync_cluster();
  wait_for_inputs();
  const QueryTile tile(p.problem, Shared::kKeys);
  // The shuffle tells the compiler that the role is the same across a warp.
  const uint32_t warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<24>();
    if (warp == 0 && elect_lane()) {
      produce(p, shared, tile);
      // The other block's last arrivals must land while this block's memory still exists.
      for (uint32_t load = max(2 * tile.tiles - 4, 0); p.paired && load < 2 * tile.tiles; ++load) {
        shared.freed(load).wait(Shared::parity(load));
      }
    }
  } else {
    grow_registers<240>();
    Consumer<T, kWidth>{p, shared, tile, warp / 4 - 1}.run();
  }
}

#define MOELOOM_PREFILL(type, width) \
  MOELOOM_KERNEL(prefill_##width##_##type, HopperAttentionParams, (384, 1), prefill<type, width>(p))

MOELOOM_PREFILL(f16, 64)
MOELOOM_PREFILL(f16, 128)
MOELOOM_PREFILL(f16, 256)
MOELOOM_PREFILL(bf16, 64)
MOELOOM_PREFILL(bf16, 128)
MOELOOM_PREFILL(bf16, 256)

}  // namespace moeloom
