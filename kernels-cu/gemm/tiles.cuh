// Cutting a grouped product into output tiles, from group sizes that only the device knows.
#pragma once

#include <cstdint>

namespace moeloom {

// The tiles of one launch. An output is rows of features. In a projection its rows are the packed
// rows; in a weight gradient each group has a matrix of its own and the packed rows are summed.
struct Tiling {
  const uint32_t* offsets;  // [groups + 1], or null for groups of `uniform_rows`
  uint32_t groups;
  uint32_t packed_rows;
  uint32_t uniform_rows;
  uint32_t gradient_rows;  // rows of each group's matrix; 0 in a projection
  uint32_t features;
  uint32_t tile_rows;  // the most; a projection shares a group's rows evenly
  uint32_t tile_features;
  uint32_t band;  // row tiles that advance through the features together, for L2's sake
};

struct alignas(16) Tile {
  uint32_t group;
  uint32_t row;
  uint32_t rows;
  uint32_t feature;
  uint32_t group_first;  // the group's packed rows
  uint32_t group_rows;
  uint32_t exists;
};

__device__ __forceinline__ uint32_t divide_up(uint32_t count, uint32_t unit) {
  return count / unit + (count % unit != 0);
}

// Finds tiles by their index, which must not decrease. A whole warp uses it together.
class TileWalker {
 public:
  __device__ __forceinline__ explicit TileWalker(const Tiling& tiling)
      : tiling_(tiling), columns_(divide_up(tiling.features, tiling.tile_features)) {
    read_window();
    count_window();
  }

  __device__ __forceinline__ Tile find(uint32_t index) {
    while (index >= window_end_) {
      if (!next_window()) return {};
    }
    uint32_t owner = 0, first = 0, end = 0, before = 0;
    bool found = false;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (index >= before_[i] && index < before_[i + 1]) {
        found = true, owner = i, first = bounds_[i], end = bounds_[i + 1], before = before_[i];
      }
    }
    const int lane = __ffs(__ballot_sync(~0u, found)) - 1;
    const auto from_owner = [=](uint32_t value) { return __shfl_sync(~0u, value, lane); };
    return place(window_ + lane * kPerLane + from_owner(owner), from_owner(first),
                 from_owner(end - first), from_owner(index - before));
  }

 private:
  static constexpr int kPerLane = 8;
  static constexpr uint32_t kWindow = 32 * kPerLane;
  static constexpr uint32_t kSizeClasses = 4;

  __device__ __forceinline__ uint32_t lane_group() const {
    return window_ + threadIdx.x % 32 * kPerLane;
  }

  __device__ __forceinline__ uint32_t row_tiles(uint32_t group_rows) const {
    return divide_up(tiling_.gradient_rows ? tiling_.gradient_rows : group_rows, tiling_.tile_rows);
  }

  // A gradient tile's time grows with its group, so the large groups go first, a class at a time.
  __device__ __forceinline__ bool is_due(uint32_t group_rows) const {
    if (!tiling_.gradient_rows) return true;
    const float share = float(group_rows) * float(tiling_.groups), all = float(tiling_.packed_rows);
    return size_class_ == (share <= 2.0f * all) + (share <= 1.25f * all) + (share <= 0.6f * all);
  }

  __device__ __forceinline__ void read_window() {
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i) {
      const uint32_t group = min(lane_group() + i, tiling_.groups);
      const uint64_t uniform = uint64_t{group} * tiling_.uniform_rows;
      bounds_[i] =
          tiling_.offsets ? tiling_.offsets[group] : min(uniform, uint64_t{tiling_.packed_rows});
    }
  }

  __device__ __forceinline__ void count_window() {
    before_[0] = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const uint32_t rows = bounds_[i + 1] - bounds_[i];
      const bool counts = lane_group() + i < tiling_.groups && is_due(rows);
      before_[i + 1] = before_[i] + (counts ? row_tiles(rows) * columns_ : 0);
    }
    uint32_t through_lane = before_[kPerLane];
#pragma unroll
    for (int reach = 1; reach < 32; reach *= 2) {
      const uint32_t earlier = __shfl_up_sync(~0u, through_lane, reach);
      if (threadIdx.x % 32 >= reach) through_lane += earlier;
    }
    const uint32_t before_lane = window_end_ + through_lane - before_[kPerLane];
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i) before_[i] += before_lane;
    window_end_ += __shfl_sync(~0u, through_lane, 31);
  }

  __device__ __forceinline__ bool next_window() {
    if (window_ + kWindow < tiling_.groups) {
      window_ += kWindow;
    } else if (tiling_.gradient_rows && size_class_ + 1 < kSizeClasses) {
      window_ = 0, ++size_class_;
    } else {
      return false;
    }
    if (tiling_.groups > kWindow) read_window();
    count_window();
    return true;
  }

  // Tile `index` of one group.
  __device__ __forceinline__ Tile place(uint32_t group, uint32_t first, uint32_t rows,
                                        uint32_t index) const {
    const uint32_t tiles = row_tiles(rows);
    const uint32_t band = divide_up(tiles, divide_up(tiles, tiling_.band));
    const uint32_t band_first = index / (band * columns_) * band;
    const uint32_t height = min(band, tiles - band_first);
    const uint32_t within = index - band_first * columns_;
    const uint32_t row_tile = band_first + within % height;
    const uint32_t feature = within / height * tiling_.tile_features;
    if (tiling_.gradient_rows) {
      const uint32_t row = row_tile * tiling_.tile_rows;
      const uint32_t count = min(tiling_.tile_rows, tiling_.gradient_rows - row);
      return {group, row, count, feature, first, rows, 1};
    }
    // Multiples of 16 suit every instruction shape, so only the last tile has padding.
    const uint32_t even = min(tiling_.tile_rows, (divide_up(rows, tiles) + 15) & ~15u);
    const uint32_t skipped = row_tile * even;
    return {group, first + skipped, min(even, rows - skipped), feature, first, rows, 1};
  }

  const Tiling& tiling_;
  const uint32_t columns_;
  uint32_t window_ = 0;      // the first of the kWindow groups in the lanes' registers
  uint32_t window_end_ = 0;  // the number of tiles up to the window's end
  uint32_t size_class_ = 0;
  uint32_t bounds_[kPerLane + 1];  // packed rows before each of this lane's groups
  uint32_t before_[kPerLane + 1];  // tiles before each of them
};

}  // namespace moeloom
