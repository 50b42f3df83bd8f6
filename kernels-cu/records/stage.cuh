// Token records, staged a piece at a time in one warp's shared memory.
#pragma once

#include "../common/barrier.cuh"
#include "copy_bytes.cuh"

namespace moeloom {

// The values of the status word. `CudaDevice` turns each into a message.
enum Fault : uint32_t { kMissedDeadline = 1, kOtherLayout, kTooManyRecords, kBadIndex };

// The slots, the scales or one field: a row in memory for each token, and its place in the record.
struct Part {
  char* rows;
  uint64_t stride;
  uint32_t offset;
  uint32_t bytes;
};

// One side of a copy. An array of whole records is a single part.
struct RecordRows {
  Part parts[10];
  const uint32_t* map;  // from an entry to its row, or null for the same row
  uint32_t part_count;
  uint32_t entries;
  uint32_t rows;
  uint32_t unused;

  __device__ __forceinline__ uint32_t row_of(uint32_t entry) const {
    return map ? map[entry] : entry;
  }
};

// How records are cut into pieces.
struct Pieces {
  uint32_t record_bytes;  // a multiple of 16
  uint32_t bytes;         // a multiple of 128
  uint32_t count;
  uint32_t bulk;  // whether to use bulk copies, from sm_90 on
};

// One piece of one record.
struct Piece {
  uint32_t record, begin, end;

  __device__ __forceinline__ Piece(const Pieces& pieces, uint64_t index)
      : record(index / pieces.count),
        begin((index - uint64_t{record} * pieces.count) * pieces.bytes),
        end(min(begin + pieces.bytes, pieces.record_bytes)) {}
};

// Dynamic shared memory: for each warp a piece and 128 more bytes. The whole warp makes every call.
class Stage {
 public:
  __device__ __forceinline__ explicit Stage(const Pieces& pieces) : bulk_(pieces.bulk) {
    extern __shared__ __align__(128) char memory[];
    bytes_ = memory + threadIdx.x / 32 * (pieces.bytes + 128);
    barrier_ = {shared_address(bytes_ + pieces.bytes)};
#if __CUDA_ARCH__ >= 900
    if (lane_index() == 0) barrier_.init(1);
    fence_async_proxy();
    __syncwarp();
#endif
  }

  // Gathers a piece of a row's record, with zeros between the parts.
  __device__ __forceinline__ void load(const RecordRows& source, uint32_t row, Piece piece) {
    for_each_part(source, row, piece, [&](char* global, uint32_t place, uint32_t count) {
      const uint32_t end = place + count;
      if (lane_index() < -end % 16) bytes_[end + lane_index()] = 0;
      // The scales may start in the padding of the slots.
      __syncwarp();
      start_load(global, place, count);
    });
    finish_load();
  }

  __device__ __forceinline__ void load(const char* source, Piece piece) {
    start_load(source, 0, piece.end - piece.begin);
    finish_load();
  }

  // Scatters the piece to a row. Call `finish_stores` before the next load.
  __device__ __forceinline__ void store(const RecordRows& target, uint32_t row, Piece piece) {
    for_each_part(target, row, piece, [&](char* global, uint32_t place, uint32_t count) {
      start_store(global, place, count);
    });
  }

  __device__ __forceinline__ void store(char* target, Piece piece) {
    start_store(target, 0, piece.end - piece.begin);
  }

  // Waits until the stage is free. With kWritten, lane 0 can then release what was stored.
  template <bool kWritten = false>
  __device__ __forceinline__ void finish_stores() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    if constexpr (kWritten) {
      asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
      order_bulk_copies();
    } else {
      asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    }
#endif
    __syncwarp();
  }

  // Orders this thread's bulk copies of global memory with its other accesses, flags included.
  __device__ __forceinline__ static void order_bulk_copies() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
  }

 private:
  // Calls visit(address in the row, place in the stage, bytes) for each part that meets the piece.
  template <typename Visit>
  __device__ __forceinline__ static void for_each_part(const RecordRows& side, uint32_t row,
                                                       Piece piece, Visit visit) {
#pragma unroll 1
    for (uint32_t index = 0; index < side.part_count; ++index) {
      const Part& part = side.parts[index];
      const uint32_t begin = max(part.offset, piece.begin);
      const uint32_t end = min(part.offset + part.bytes, piece.end);
      char* global = part.rows + row * part.stride + (begin - part.offset);
      if (begin < end) visit(global, begin - piece.begin, end - begin);
    }
  }

  // The leading bytes that a bulk copy can move.
  __device__ __forceinline__ uint32_t bulk_bytes(const char* global, uint32_t place,
                                                 uint32_t count) const {
    return bulk_ && (reinterpret_cast<uint64_t>(global) | place) % 16 == 0 ? count / 16 * 16 : 0;
  }

  __device__ __forceinline__ void start_load(const char* source, uint32_t place, uint32_t count) {
    const uint32_t bulk = bulk_bytes(source, place, count);
#if __CUDA_ARCH__ >= 900
    if (bulk && lane_index() == 0) {
      asm volatile(
          "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
          "[%3];" ::"r"(shared_address(bytes_ + place)),
          "l"(source), "r"(bulk), "r"(barrier_.address)
          : "memory");
    }
#endif
    if (bulk < count) copy_bytes(bytes_ + place + bulk, source + bulk, count - bulk);
  }

  __device__ __forceinline__ void finish_load() {
#if __CUDA_ARCH__ >= 900
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) barrier_.arrive();
    barrier_.wait(parity_);
    parity_ ^= 1;
#endif
    __syncwarp();
  }

  __device__ __forceinline__ void start_store(char* target, uint32_t place, uint32_t count) {
    const uint32_t bulk = bulk_bytes(target, place, count);
#if __CUDA_ARCH__ >= 900
    if (bulk && lane_index() == 0) {
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
                   "r"(shared_address(bytes_ + place)), "r"(bulk)
                   : "memory");
    }
#endif
    if (bulk < count) copy_bytes(target + bulk, bytes_ + place + bulk, count - bulk);
  }

  char* bytes_;
  Barrier barrier_;
  uint32_t parity_ = 0;
  bool bulk_;
};

}  // namespace moeloom
