// The two forms of product that the Hopper kernel runs: which operand goes where, and how each
// step of 64 along the sum is loaded.
//
// Two blocks can work as a pair on one tile. They then split its narrow side, and each loads half
// of the wide operand for both, which keeps the traffic within what L2 can deliver.
#pragma once

#include "../common/tma.cuh"
#include "../common/wgmma.cuh"
#include "epilogue.cuh"

namespace moeloom {

constexpr int kGatherThreads = 64;

struct HopperParams {
  TensorMap m_maps[2];  // the operand on wgmma's M side; two tensors for SwiGLU or a split sum
  TensorMap n_map;
  TensorMap output_map;  // unless the form has an epilogue warpgroup
  Tiling tiling;
  Output output;
  const uint32_t* row_tokens;  // null unless an operand is gathered
  const char* gathered;
  uint32_t* counters;       // two sync words
  uint32_t gathered_pitch;  // bytes

  uint32_t depths[2];     // a projection's length of sum in each of `m_maps`
  uint32_t box_rows;      // of a projection's `n_map`
  uint32_t weight_lines;  // in a box of its `m_maps`
  uint32_t paired;
  uint32_t stages;
  uint32_t stage_bytes;
  uint32_t staging_bytes;
  uint32_t releases_early;  // frees each stage before starting on the next
  Keep keep_weights;
  uint32_t wave_patience;
};

// One step's shared memory, as the TMA warp sees it.
template <bool kPaired>
struct StageLoader {
  uint32_t address;
  Barrier filled;

  // Loads a box of an operand, for both blocks if there is a pair and they share the operand.
  template <bool kShared>
  __device__ __forceinline__ void load(uint32_t offset, Box box, uint64_t policy) const {
    if constexpr (kShared && kPaired) {
      load_box_for_pair(address + offset, box, filled, policy);
    } else {
      load_box(address + offset, box, filled, policy);
    }
  }
};

// Where `column` is in the row of the token that `holder`, of each eight lanes, has looked up.
// A step's addresses are all made before its wait, which gives each a register of its own. If
// copies shared one, each would stall until the one before had left the queue.
__device__ __forceinline__ const char* gather_source(const HopperParams& p, const char* column,
                                                     uint32_t token, int holder) {
  const char* source;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;"
               : "=l"(source)
               : "r"(__shfl_sync(kFullWarp, token, holder, 8)), "r"(p.gathered_pitch), "l"(column));
  return source;
}

// rows · weightsᵀ. The weights are on the M side, so that the instruction's N can follow the
// number of rows and a ragged group wastes few of them.
template <int kTileFeatures, int kTileRows, Major kWeights>
struct ProjectionForm {
  static constexpr int kM = kTileFeatures;
  static constexpr int kMaxN = kTileRows, kStepN = kM == 128 ? 16 : 8, kMinN = 8;
  static constexpr int kMaxGathered = 144;
  static constexpr Major kA = kWeights, kB = Major::kDepth;
  static constexpr bool kFeaturesOnM = true, kIsGradient = false;
  // With a fourth warpgroup, ptxas has too few registers for the widest instructions.
  static constexpr bool kHasEpilogue = kMaxN <= 192;

  __device__ __forceinline__ static Tile share(const HopperParams& p, Tile tile, uint32_t rank) {
    if (!p.paired) return tile;
    if (kM == 128) {
      tile.feature += rank * (p.tiling.tile_features / 2);
    } else {
      const uint32_t first = min(tile.rows, (tile.rows + 15) / 16 * 8);
      tile.row += rank * first;
      tile.rows = rank ? tile.rows - first : first;
    }
    return tile;
  }

  __device__ __forceinline__ static uint32_t steps_of(uint32_t depth) { return (depth + 63) / 64; }

  __device__ __forceinline__ static uint32_t steps(const HopperParams& p, const Tile&) {
    return steps_of(p.depths[0]) + steps_of(p.depths[1]);
  }

  __device__ __forceinline__ static uint32_t last_slices(const HopperParams&, const Tile&) {
    return 4;
  }

  __device__ __forceinline__ static uint32_t extent_n(const HopperParams&, const Tile& tile) {
    return tile.rows;
  }

  // `acquire()` waits for the next stage. The time from there to the last copy adds to the latency
  // that the stages must cover, so all that can be is worked out beforehand.
  template <bool kPaired, typename Acquire>
  __device__ __forceinline__ static void load_tile(const HopperParams& p, const Tile& tile,
                                                   uint32_t rank, Acquire acquire) {
    constexpr bool kSharesWeights = kM == 256;
    constexpr uint32_t kBoxesPerHalf = kA == Major::kDepth ? 1 : kM / 128;
    constexpr uint32_t kHalves = kPaired && kSharesWeights ? 1 : 2,
                       kTeam = kPaired && !kSharesWeights ? 2 : 1;
    const uint32_t rows = p.row_tokens ? 0 : (tile.rows + p.box_rows - 1) & -p.box_rows;
    const uint32_t first_half = kHalves == 1 ? rank : 0,
                   first_row = kTeam == 2 ? rank * p.box_rows : 0;
    const bool splits = p.output.kind == Epilogue::kSwiGlu;
    const uint64_t weights = cache_policy(p.keep_weights), inputs = cache_policy(Keep::kNormal);
#pragma unroll 1
    for (uint32_t part = 0; part < 2; ++part) {
      const TensorMap* maps[kHalves];
      int32_t features[kHalves];
#pragma unroll
      for (uint32_t i = 0; i < kHalves; ++i) {
        maps[i] = &p.m_maps[splits ? first_half + i : part];
        features[i] = tile.feature + (splits ? 0 : (first_half + i) * kM / 2);
      }
      // TMA is slow to fill in what lies outside a tensor, so whole boxes there are left out.
      const auto exists = [&](uint32_t half, uint32_t box) {
        return tile.feature + (splits ? 0 : half * kM / 2) + 64 * box < p.tiling.features;
      };
      uint32_t bytes = rows * 128;
#pragma unroll
      for (uint32_t i = 0; i < 2 * kBoxesPerHalf; ++i)
        bytes += exists(i / kBoxesPerHalf, i % kBoxesPerHalf) * p.weight_lines * 128;
      const int32_t group = tile.group, depths = p.depths[part], before = part * p.depths[0];
#pragma unroll 1
      for (int32_t depth = 0; depth < depths; depth += 64) {
        const StageLoader<kPaired> stage = acquire();
        if (!elect_lane()) continue;
        stage.filled.arrive_expecting(bytes);
#pragma unroll
        for (uint32_t i = 0; i < kHalves; ++i) {
#pragma unroll
          for (int32_t box = 0; box < kBoxesPerHalf; ++box) {
            const int32_t feature = features[i] + 64 * box;
            if (feature >= p.tiling.features) continue;
            stage.template load<kSharesWeights>((first_half + i) * kM * 64 + box * kBoxBytes,
                                                kA == Major::kDepth
                                                    ? Box{maps[i], depth, feature, group}
                                                    : Box{maps[i], feature, depth, group},
                                                weights);
          }
        }
#pragma unroll 1
        for (uint32_t row = first_row; row < rows; row += kTeam * p.box_rows) {
          stage.template load<!kSharesWeights>(
              (kM + row) * 128, {&p.n_map, before + depth, int32_t(tile.row + row), 0}, inputs);
        }
      }
    }
  }

  // Box `index` along N of a multiplying warpgroup's sums. The map starts 64 rows early and has a
  // second row coordinate of extent 64, which cuts the box off after the tile's last row.
  __device__ __forceinline__ static Box output_box(const HopperParams& p, const Tile& tile,
                                                   uint32_t group, uint32_t index) {
    const int32_t rows = min(tile.rows - 64 * index, 64);
    return {&p.output_map, int32_t(tile.feature + 64 * group), 64 - rows,
            int32_t(tile.row + 64 * index) + rows};
  }

  // Eight threads copy each row, and share out the tokens of their rows.
  class Gather {
   public:
    __device__ __forceinline__ Gather(const HopperParams& p, const Tile& tile, uint32_t thread)
        : offset_(kM * 128 + swizzled(thread / 8, thread % 8)),
          rows_(int32_t(tile.rows - thread / 8)),
          columns_(int32_t(p.depths[0] - thread % 8 * 8)),
          column_(p.gathered + thread % 8 * 16) {
#pragma unroll
      for (int i = 0; 8 * i < kPasses; ++i) {
        const int32_t row = 8 * (8 * i + thread % 8);
        tokens_[i] = row < rows_ ? p.row_tokens[tile.row + thread / 8 + row] : 0;
      }
    }

    __device__ __forceinline__ void prepare(const HopperParams& p, uint32_t step) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        sources_[pass] = gather_source(p, column_, tokens_[pass / 8], pass % 8);
    }

    __device__ __forceinline__ void copy(uint32_t stage) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        copy_chunk_async(stage + offset_ + pass * 1024, sources_[pass], columns_ > 0,
                         8 * pass < rows_);
      }
      columns_ -= 64, column_ += 128;
    }

   private:
    static constexpr int kPasses = kMaxGathered / 8;
    uint32_t offset_;
    int32_t rows_, columns_;  // left from this thread's first row, and from its next column
    const char *column_, *sources_[kPasses];
    uint32_t tokens_[(kPasses + 7) / 8];
  };
};

// leftᵀ · right over a group's rows. The operand that may be gathered is on the narrow M side.
//
// Another group's rows could be NaN, so none may be multiplied, even by zero. The rows are padded
// at the front instead, and the last step stops where they end. The maps have a second row
// coordinate of extent 64 for this: TMA fills in zeros where it starts below 0.
template <bool kRightOnM>
struct GradientForm {
  static constexpr int kM = 128, kMaxN = 256, kStepN = 64, kMinN = 64;

  static constexpr Major kA = Major::kExtent, kB = Major::kExtent;
  static constexpr bool kFeaturesOnM = kRightOnM, kIsGradient = true, kHasEpilogue = false;

  __device__ __forceinline__ static Tile share(const HopperParams& p, Tile tile, uint32_t rank) {
    if (kRightOnM) {
      tile.feature += rank * kM;
    } else {
      tile.row += rank * kM;
      tile.rows = min(kM, tile.rows - min(tile.rows, rank * kM));
    }
    return tile;
  }

  // Zeros that bring a group to whole slices of 16 rows, or to whole steps if its last box would
  // otherwise pass the end of the tensor. TMA is slow to fill them in, hence as few as possible.
  __device__ __forceinline__ static uint32_t padding(const HopperParams& p, const Tile& tile) {
    const uint32_t unit = tile.group_first + tile.group_rows + 48 > p.tiling.packed_rows ? 64 : 16;
    return tile.group_rows ? -tile.group_rows & (unit - 1) : unit;
  }

  __device__ __forceinline__ static uint32_t steps(const HopperParams& p, const Tile& tile) {
    return (tile.group_rows + padding(p, tile) + 63) / 64;
  }

  __device__ __forceinline__ static uint32_t last_slices(const HopperParams& p, const Tile& tile) {
    return (tile.group_rows + padding(p, tile) - 1) / 16 % 4 + 1;
  }

  __device__ __forceinline__ static uint32_t extent_n(const HopperParams& p, const Tile& tile) {
    return kRightOnM ? tile.rows : min(kMaxN, p.tiling.features - tile.feature);
  }

  template <bool kPaired, typename Acquire>
  __device__ __forceinline__ static void load_tile(const HopperParams& p, const Tile& tile,
                                                   uint32_t rank, Acquire acquire) {
    constexpr int32_t kTeam = kPaired ? 2 : 1;
    const int32_t m = kRightOnM ? tile.feature : tile.row,
                  n = (kRightOnM ? tile.row : tile.feature) + 64 * rank;
    const uint32_t m_boxes = p.row_tokens ? 0 : kM / kBoxSide,
                   n_boxes = (extent_n(p, tile) + 63) / 64;
    const uint64_t policy = cache_policy(Keep::kNormal);
    int32_t start = -int32_t(padding(p, tile)), row = tile.group_first;
#pragma unroll 1
    for (uint32_t left = steps(p, tile); left; --left, row += 64 + start, start = 0) {
      const StageLoader<kPaired> stage = acquire();
      if (!elect_lane()) continue;
      stage.filled.arrive_expecting((m_boxes + n_boxes) * kBoxBytes);
#pragma unroll
      for (int32_t box = 0; box < kMaxN / 64; box += kTeam) {
        if (box + rank >= n_boxes) break;
        stage.template load<true>(kM * 128 + (box + rank) * kBoxBytes,
                                  {&p.n_map, n + 64 * box, start, row}, policy);
      }
      if (!m_boxes) continue;
#pragma unroll
      for (int32_t box = 0; box < kM / 64; ++box) {
        stage.template load<false>(box * kBoxBytes, {&p.m_maps[0], m + 64 * box, start, row},
                                   policy);
      }
    }
  }

  __device__ __forceinline__ static Box output_box(const HopperParams& p, const Tile& tile,
                                                   uint32_t group, uint32_t index) {
    return {&p.output_map, int32_t(tile.feature + 64 * (kRightOnM ? group : index)),
            int32_t(tile.row + 64 * (kRightOnM ? index : group)), int32_t(tile.group)};
  }

  // A warp copies 32 rows of each step, with eight threads on each. Each lane looks up one row's
  // token, four steps ahead: the load queues behind the copies before it.
  class Gather {
   public:
    __device__ __forceinline__ Gather(const HopperParams& p, const Tile& tile, uint32_t thread)
        : thread_(thread),
          padding_(padding(p, tile)),
          next_row_(thread / 32 * 32 + thread / 8 % 4 + thread % 8 * 4 - padding_),
          rows_(tile.group_rows),
          left_(rows_ + padding_),
          row_tokens_(p.row_tokens + tile.group_first) {
      const uint32_t column = (kRightOnM ? tile.feature : tile.row) + thread % 8 * 8;
      columns_ = int32_t((kRightOnM ? p.tiling.features : p.tiling.gradient_rows) - column);
      column_ = p.gathered + 2 * column;
      look_up();
    }

    __device__ __forceinline__ void prepare(const HopperParams& p, uint32_t step) {
      if (step % kAhead == 0) {
#pragma unroll
        for (int i = 0; i < kAhead; ++i)
          asm volatile("mov.u32 %0, %1;" : "=r"(tokens_[i]) : "r"(later_tokens_[i]));
        look_up();
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        sources_[pass] = gather_source(p, column_, tokens_[0], pass);
#pragma unroll
      for (int i = 1; i < kAhead; ++i) tokens_[i - 1] = tokens_[i];
    }

    __device__ __forceinline__ void copy(uint32_t stage) {
      const uint32_t first = thread_ / 32 * 32 + thread_ / 8 % 4;
      const uint32_t targets[2] = {stage + swizzled(first, thread_ % 8),
                                   stage + swizzled(first + 4, thread_ % 8)};
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
        for (int box = 0; box < 2; ++box) {
          copy_chunk_async(targets[pass % 2] + pass / 2 * 1024 + box * kBoxBytes,
                           sources_[pass] + 128 * box,
                           first + 4 * pass >= padding_ && 64 * box < columns_,
                           int32_t(first + 4 * pass) < left_);
        }
      }
      padding_ = 0, left_ -= 64;
    }

   private:
    static constexpr int kPasses = 8, kAhead = 4;

    __device__ __forceinline__ void look_up() {
#pragma unroll
      for (int i = 0; i < kAhead; ++i, next_row_ += 64)
        later_tokens_[i] = next_row_ < rows_ ? row_tokens_[next_row_] : 0;
    }

    uint32_t thread_, padding_, next_row_, rows_;
    int32_t left_;     // padded rows from this step on
    int32_t columns_;  // left from this thread's first
    const uint32_t* row_tokens_;
    const char *column_, *sources_[kPasses];
    uint32_t tokens_[kAhead], later_tokens_[kAhead];
  };
};

}  // namespace moeloom
