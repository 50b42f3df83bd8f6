// A multiplying warpgroup's registers, and the three ways out of them.
#pragma once

#include "hopper_forms.cuh"

namespace moeloom {

template <typename T, typename Form>
struct WarpgroupSums {
  static constexpr int kBlocksM = Form::kM / 128;  // 64-row blocks along M

  uint32_t group;  // which of the block's two warpgroups this is
  float values[kBlocksM][Form::kMaxN / 2];

  // Leaves the tile at `staging` as a StagedTile, for the epilogue's warpgroup.
  __device__ __forceinline__ void stage(uint32_t staging, uint32_t rows) const {
    static_assert(Form::kFeaturesOnM);
#pragma unroll
    for (int n = 0; n < Form::kMaxN; n += 16) {
      if (n >= rows) break;
#pragma unroll
      for (int block = 0; block < kBlocksM; ++block) {
        store_square(block, n, staging + n * 2 * Form::kM, first_m(block), 0, 2 * Form::kM);
      }
    }
  }

  // Stores the tile by TMA, through a ring of two or four boxes. `stored` counts the boxes so far.
  __device__ __forceinline__ void store_boxes(const HopperParams& p, const Tile& tile,
                                              uint32_t staging, uint32_t& stored) const {
    static_assert(kBlocksM == 1);
    const uint32_t boxes = p.staging_bytes / (2 * kBoxBytes), m = first_m(0) % 64;
    const bool leads = threadIdx.x % 128 == 0;
#pragma unroll
    for (int index = 0; index < Form::kMaxN / 64; ++index) {
      if (64 * index >= Form::extent_n(p, tile)) break;
      const uint32_t box = staging + (group * boxes + (stored++ & (boxes - 1))) * kBoxBytes;
      if (leads) boxes == 2 ? wait_for_store_reads<1>() : wait_for_store_reads<3>();
      sync_threads(1 + group, 128);
#pragma unroll
      for (int n = 0; n < 64; n += 16) store_square(0, 64 * index + n, box, m, n, 128);
      fence_async_proxy();
      sync_threads(1 + group, 128);
      if (leads)
        store_box(Form::output_box(p, tile, group, index), box,
                  cache_policy(Keep(p.output.streaming)));
    }
  }

  // An f32 tile would not fit in shared memory beside the stages, so it goes straight out.
  __device__ __forceinline__ void store_f32(const HopperParams& p, const Tile& tile) const {
    const Output& output = p.output;
    if (tile.feature >= p.tiling.features) return;
    const uint32_t features = p.tiling.features - tile.feature, lane = threadIdx.x % 32;
    const uint32_t extent_m = Form::kFeaturesOnM ? features : tile.rows;
    const uint32_t extent_n = Form::kFeaturesOnM ? tile.rows : features;
    const uint64_t m_stride = Form::kFeaturesOnM ? 1 : output.row_stride;
    const uint64_t n_stride = Form::kFeaturesOnM ? output.row_stride : 1;
    const uint32_t m = first_m(0) + lane / 4, n = lane % 4 * 2;
    float* corner = static_cast<float*>(output.values) + tile.group * output.group_stride +
                    tile.row * output.row_stride + tile.feature + m * m_stride + n * n_stride;
#pragma unroll
    for (int dn = 0; dn < Form::kMaxN; dn += 8, corner += 8 * n_stride) {
      if (dn >= extent_n) break;
#pragma unroll
      for (int i = 0; i < 4 * kBlocksM; ++i) {
        const uint32_t dm = i / 4 * 64 + i / 2 % 2 * 8;
        if (m + dm >= extent_m || n + dn + i % 2 >= extent_n) continue;
        float* target = corner + dm * m_stride + i % 2 * n_stride;
        const float sum = values[i / 4][dn / 2 + i % 4];
        // Each element is added to once, so the atomic is deterministic. It saves waiting on a
        // load.
        if (output.kind == Epilogue::kAddF32) {
          asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(sum));
        } else {
          *target = sum;
        }
      }
    }
  }

 private:
  // The first of the 16 places along M that this warp holds in `block`.
  __device__ __forceinline__ uint32_t first_m(int block) const {
    return (group * kBlocksM + block) * 64 + threadIdx.x / 32 % 4 * 16;
  }

  // Rounds the warp's 16×16 sums from `first` along N, and writes them at (m, n) of swizzled rows.
  __device__ __forceinline__ void store_square(int block, int first, uint32_t rows, uint32_t m,
                                               uint32_t n, uint32_t pitch) const {
    const uint32_t lane = lane_index();
    uint32_t fragment[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] =
          pack_pair<T>(values[block][first / 2 + 2 * i], values[block][first / 2 + 2 * i + 1]);
    }
    const uint32_t offset =
        Form::kFeaturesOnM
            ? n * pitch + swizzled(lane / 16 * 8 + lane % 8, m / 8 + lane / 8 % 2, pitch)
            : m * pitch + swizzled(lane % 16, n / 8 + lane / 16, pitch);
    store_matrices<Form::kFeaturesOnM>(rows + offset, fragment);
  }
};

}  // namespace moeloom
