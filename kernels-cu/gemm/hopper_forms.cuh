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

  uint32_t depths[2];  // a projection's length of sum in each of `m_maps`
  uint32_t box_rows;   // of a projection's `n_map`
  uint32_t paired;
  uint32_t stages;
  uint32_t stage_bytes;
  uint32_t staging_bytes;
  uint32_t knobs[4];
};

// One step's shared memory, as its loaders see it.
struct StageLoader {
  uint32_t address;
  Barrier filled;
  uint32_t rank;

  __device__ __forceinline__ void load(uint32_t offset, Box box, uint64_t policy) const {
    load_box(address + offset, box, filled, policy);
  }

  // Box `index` of an operand that a pair shares if `shared`.
  __device__ __forceinline__ void load(uint32_t offset, Box box, uint64_t policy, bool shared,
                                       uint32_t index) const {
    if (!shared) {
      load(offset, box, policy);
    } else if (index % 2 == rank) {
      load_box_for_pair(address + offset, box, filled, policy);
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

  __device__ __forceinline__ static uint32_t skipped_slices(const Tile&) { return 0; }

  __device__ __forceinline__ static uint32_t extent_n(const HopperParams&, const Tile& tile) {
    return tile.rows;
  }

  // The input's first column in a step.
  __device__ __forceinline__ static uint32_t column(const HopperParams& p, uint32_t step) {
    const uint32_t first = steps_of(p.depths[0]);
    return step < first ? 64 * step : p.depths[0] + 64 * (step - first);
  }

  __device__ __forceinline__ static Box weight_box(const HopperParams& p, const Tile& tile,
                                                   uint32_t step, uint32_t index) {
    constexpr uint32_t kHalf = kM / kBoxSide / 2;
    const bool continued = step >= steps_of(p.depths[0]);
    const bool is_up = p.output.kind == Epilogue::kSwiGlu && index >= kHalf;
    const int32_t feature = tile.feature + kBoxSide * (is_up ? index - kHalf : index);
    const int32_t depth = column(p, step) - (continued ? p.depths[0] : 0);
    const TensorMap* map = &p.m_maps[continued || is_up];
    const int32_t group = tile.group;
    return kA == Major::kDepth ? Box{map, depth, feature, group} : Box{map, feature, depth, group};
  }

  __device__ __forceinline__ static void load_boxes(const HopperParams& p, const Tile& tile,
                                                    uint32_t step, StageLoader stage) {
    const uint32_t rows = p.row_tokens ? 0 : (tile.rows + p.box_rows - 1) & -p.box_rows;
    stage.filled.arrive_expecting((kM + rows) * 128);
    const uint64_t weights = cache_policy(Keep(p.knobs[1] & 1));
#pragma unroll
    for (uint32_t index = 0; index < kM / kBoxSide; ++index) {
      stage.load(index * kBoxBytes, weight_box(p, tile, step, index), weights,
                 p.paired && kM == 256, index);
    }
    const uint64_t inputs = cache_policy(Keep(p.knobs[1] >> 1 & 1));
    for (uint32_t row = 0, index = 0; row < rows; row += p.box_rows, ++index) {
      const Box box = {&p.n_map, int32_t(column(p, step)), int32_t(tile.row + row), 0};
      stage.load((kM + row) * 128, box, inputs, p.paired && kM == 128, index);
    }
    if (p.knobs[0] && step + p.knobs[0] < steps(p, tile)) {
      for (uint32_t index = 0; index < kM / kBoxSide; ++index) {
        if (!(p.paired && kM == 256) || index % 2 == stage.rank)
          prefetch_box(weight_box(p, tile, step + p.knobs[0], index));
      }
      for (uint32_t row = 0, index = 0; row < rows; row += p.box_rows, ++index) {
        if (!(p.paired && kM == 128) || index % 2 == stage.rank)
          prefetch_box(
              {&p.n_map, int32_t(column(p, step + p.knobs[0])), int32_t(tile.row + row), 0});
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

    __device__ __forceinline__ void prepare(const HopperParams& p, uint32_t) {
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
// The ragged step comes first, with the group's rows at its end and zeros before them. The maps
// have a second row coordinate of extent 64 for this: starting it below 0 makes TMA fill those rows
// with zeros, and not with another group's values, which could be NaN.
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

  // An empty group takes one step of zeros.
  __device__ __forceinline__ static uint32_t steps(const HopperParams&, const Tile& tile) {
    return max(1, (tile.group_rows + 63) / 64);
  }

  __device__ __forceinline__ static uint32_t padding(const Tile& tile) {
    return tile.group_rows ? -tile.group_rows % 64 : 64;
  }

  __device__ __forceinline__ static uint32_t skipped_slices(const Tile& tile) {
    return min(padding(tile) / 16, 3);
  }

  __device__ __forceinline__ static uint32_t extent_n(const HopperParams& p, const Tile& tile) {
    return kRightOnM ? tile.rows : min(kMaxN, p.tiling.features - tile.feature);
  }

  __device__ __forceinline__ static void load_boxes(const HopperParams& p, const Tile& tile,
                                                    uint32_t step, StageLoader stage) {
    const int32_t m = kRightOnM ? tile.feature : tile.row, n = kRightOnM ? tile.row : tile.feature;
    const int32_t start = step ? 0 : -int32_t(padding(tile));
    const int32_t row = tile.group_first + (step ? 64 * step - padding(tile) : 0);
    const int32_t m_boxes = p.row_tokens ? 0 : kM / kBoxSide,
                  n_boxes = (extent_n(p, tile) + 63) / 64;
    stage.filled.arrive_expecting((m_boxes + n_boxes) * kBoxBytes);
    const uint64_t policy = cache_policy(Keep(p.knobs[1] >> 1 & 1));
    for (int32_t index = 0; index < m_boxes; ++index) {
      stage.load(index * kBoxBytes, {&p.m_maps[0], m + 64 * index, start, row}, policy);
    }
    for (int32_t index = 0; index < n_boxes; ++index) {
      const Box box = {&p.n_map, n + 64 * index, start, row};
      stage.load(kM * 128 + index * kBoxBytes, box, policy, p.paired, index);
      if (p.knobs[0] && step + p.knobs[0] < steps(p, tile) &&
          (!p.paired || index % 2 == stage.rank)) {
        prefetch_box({&p.n_map, n + 64 * index, 0,
                      int32_t(tile.group_first + 64 * (step + p.knobs[0]) - padding(tile))});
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
          padding_(padding(tile)),
          next_row_(thread / 32 * 32 + thread / 8 % 4 + thread % 8 * 4 - padding_),
          rows_(tile.group_rows),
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
                           first + 4 * pass >= padding_ && 64 * box < columns_);
        }
      }
      padding_ = 0;
    }

   private:
    static constexpr int kPasses = 8, kAhead = 4;

    __device__ __forceinline__ void look_up() {
#pragma unroll
      for (int i = 0; i < kAhead; ++i, next_row_ += 64)
        later_tokens_[i] = next_row_ < rows_ ? row_tokens_[next_row_] : 0;
    }

    uint32_t thread_, padding_, next_row_, rows_;
    int32_t columns_;  // left from this thread's first
    const uint32_t* row_tokens_;
    const char *column_, *sources_[kPasses];
    uint32_t tokens_[kAhead], later_tokens_[kAhead];
  };
};

}  // namespace moeloom
