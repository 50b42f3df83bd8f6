// Pack, unpack and loopback: each copies records from one set of rows to another.
#include "../common/launch.cuh"
#include "stage.cuh"

namespace moeloom {

struct MoveParams {
  RecordRows source, target;
  Pieces pieces;
  uint32_t* status;
};

__device__ __forceinline__ void move_records(const MoveParams& p) {
  Stage stage(p.pieces);
  const uint64_t total = uint64_t{p.source.entries} * p.pieces.count;
  wait_for_inputs();
#pragma unroll 1
  for (uint64_t index = grid_warp_index(); index < total; index += gridDim.x * (blockDim.x / 32)) {
    const Piece piece(p.pieces, index);
    const uint32_t from = p.source.row_of(piece.record), to = p.target.row_of(piece.record);
    if (from >= p.source.rows || to >= p.target.rows) {
      *p.status = kBadIndex;
      continue;
    }
    stage.load(p.source, from, piece);
    stage.store(p.target, to, piece);
    stage.finish_stores();
  }
}

MOELOOM_KERNEL(copy_records, MoveParams, (256, 3), move_records(p))

}  // namespace moeloom
