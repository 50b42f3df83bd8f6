// One rank's part in an exchange of records through bounded channels in its peers' memory.
//
// A channel joins one sending warp to one receiving warp, through a ring in the receiver's
// workspace. Each side publishes its count of pieces with a release and reads the other's with an
// acquire, at system scope. Counts live in the workspace and only ever grow, so they stay valid
// across calls and graph replays.
#include "../common/launch.cuh"
#include "../common/scan.cuh"
#include "stage.cuh"

namespace moeloom {

constexpr uint32_t kMostRanks = 32;
constexpr uint32_t kRingSlots = 2;
constexpr uint32_t kSlotBytes = 8192;

// One rank's ends of the two channels, in and out, that it has with a peer under one index.
struct alignas(128) Channel {
  uint32_t filled;  // pieces that the peer has put in `ring`
  uint32_t freed;   // pieces that the peer has taken from its own ring
  alignas(64) uint32_t sent;
  uint32_t received;
  uint32_t sending_calls, receiving_calls;
  alignas(128) char ring[kRingSlots][kSlotBytes];
};

// A rank's workspace, which starts as zeros.
struct alignas(128) Mailbox {
  uint32_t fault;  // set for good by the first rank that fails
  // From each peer: its call's number, its layout's fingerprint and its count, in 8, 24 and 32
  // bits. A peer is never more than one call ahead, so two take turns.
  alignas(128) uint64_t headers[2][kMostRanks];

  __device__ __forceinline__ Channel& channel(uint32_t index) {
    return reinterpret_cast<Channel*>(this + 1)[index];
  }
};
static_assert(sizeof(Channel) == 16512 && sizeof(Mailbox) == 640);

struct FifoParams {
  RecordRows send, receive;
  Pieces pieces;
  Mailbox* mailboxes[kMostRanks];
  const uint32_t* send_offsets;
  uint32_t* receive_offsets;
  uint32_t* status;
  uint64_t deadline_ns;
  uint32_t rank, ranks;
  uint32_t channels;  // for each peer
  uint32_t fingerprint;
};

__device__ __forceinline__ uint32_t acquire(const uint32_t& word) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  return value;
}

__device__ __forceinline__ void release(uint32_t& word, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(&word), "r"(value) : "memory");
}

// PTX treats volatile accesses as relaxed, at system scope. That suffices for a word that guards
// no other memory.
template <typename T>
__device__ __forceinline__ volatile T& relaxed(T& word) {
  return word;
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// One warp's end of a channel.
struct Endpoint {
  const FifoParams& p;
  uint32_t peer, index;

  __device__ __forceinline__ Mailbox& mailbox() const { return *p.mailboxes[p.rank]; }
  __device__ __forceinline__ Channel& own() const {
    return mailbox().channel(peer * p.channels + index);
  }
  __device__ __forceinline__ Channel& remote() const {
    return p.mailboxes[peer]->channel(p.rank * p.channels + index);
  }

  // Reports a fault here, and makes every rank's waits give up.
  __device__ __forceinline__ void fail(uint32_t fault) const {
    *p.status = fault;
    if (lane_index() < p.ranks) relaxed(p.mailboxes[lane_index()]->fault) = fault;
  }

  // Waits until `is_ready` holds in every lane. Returns false after a fault.
  template <typename IsReady>
  __device__ __forceinline__ bool wait(IsReady is_ready) const {
    if (__all_sync(kFullWarp, is_ready())) return true;
    const uint64_t start = nanoseconds();
#pragma unroll 1
    for (uint32_t tries = 1; !__all_sync(kFullWarp, is_ready()); ++tries) {
      if (tries % 64 != 0) continue;
      const uint32_t known = relaxed(mailbox().fault);
      const bool is_late = nanoseconds() - start > p.deadline_ns;
      const uint32_t fault =
          __reduce_max_sync(kFullWarp, known ? known : is_late * kMissedDeadline);
      if (fault) return fail(fault), false;
    }
    return true;
  }

  __device__ __forceinline__ void send(Stage& stage) const {
    const uint32_t first = p.send_offsets[peer], end = p.send_offsets[peer + 1];
    const uint32_t call = own().sending_calls + 1, known = relaxed(mailbox().fault);
    uint32_t sent = own().sent, freed = acquire(own().freed);
    if (const uint32_t fault = __reduce_max_sync(kFullWarp, known)) return fail(fault);
    if (first > end || end > p.send.entries) return fail(kBadIndex);
    if (index == 0 && lane_index() == 0) {
      relaxed(p.mailboxes[peer]->headers[call % 2][p.rank]) =
          uint64_t{call << 24 | p.fingerprint} << 32 | (end - first);
    }
#pragma unroll 1
    for (uint64_t item = index; item < uint64_t{end - first} * p.pieces.count; item += p.channels) {
      const Piece piece(p.pieces, item);
      const uint32_t row = p.send.row_of(first + piece.record);
      if (row >= p.send.rows) return fail(kBadIndex);
      stage.load(p.send, row, piece);
      const auto has_room = [&] {
        return sent - freed < kRingSlots || sent - (freed = acquire(own().freed)) < kRingSlots;
      };
      if (!wait(has_room)) return;
      Stage::order_bulk_copies();
      stage.store(remote().ring[sent++ % kRingSlots], piece);
      stage.finish_stores<true>();
      if (lane_index() == 0) release(remote().filled, sent);
    }
    __syncwarp();
    if (lane_index() == 0) own().sent = sent, own().sending_calls = call;
  }

  __device__ __forceinline__ void receive(Stage& stage) const {
    const uint32_t call = own().receiving_calls + 1, lane = lane_index();
    uint32_t received = own().received;
    // Lane r reads rank r's header. A peer's records go after those of the ranks below it.
    uint64_t header = 0;
    const auto has_header = [&] {
      return lane >= p.ranks ||
             (header = relaxed(mailbox().headers[call % 2][lane])) >> 56 == call % 256;
    };
    if (!wait(has_header)) return;
    const bool differs = lane < p.ranks && (header >> 32 & 0xffffff) != p.fingerprint;
    if (__any_sync(kFullWarp, differs)) return fail(kOtherLayout);
    const uint64_t end = warp_inclusive_sum(header & 0xffffffffu);
    if (__any_sync(kFullWarp, end > p.receive.entries)) return fail(kTooManyRecords);
    if (peer == 0 && index == 0) {
      if (lane == 0) p.receive_offsets[0] = 0;
      if (lane < p.ranks) p.receive_offsets[lane + 1] = end;
    }
    const uint32_t count = __shfl_sync(kFullWarp, static_cast<uint32_t>(header), peer);
    const uint32_t first = __shfl_sync(kFullWarp, static_cast<uint32_t>(end), peer) - count;
#pragma unroll 1
    for (uint64_t item = index; item < uint64_t{count} * p.pieces.count; item += p.channels) {
      const Piece piece(p.pieces, item);
      const uint32_t row = p.receive.row_of(first + piece.record);
      if (!wait([&] { return acquire(own().filled) != received; })) return;
      if (row >= p.receive.rows) return fail(kBadIndex);
      Stage::order_bulk_copies();
      stage.load(own().ring[received++ % kRingSlots], piece);
      stage.store(p.receive, row, piece);
      if (lane == 0) release(remote().freed, received);
      stage.finish_stores();
    }
    __syncwarp();
    if (lane == 0) own().received = received, own().receiving_calls = call;
  }
};

// Blocks alternate between sending and receiving, and must all be resident at once.
__device__ __forceinline__ void exchange(const FifoParams& p) {
  Stage stage(p.pieces);
  const uint32_t pair = blockIdx.x / 2;
  const Endpoint endpoint = {p, pair % p.ranks,
                             threadIdx.x / 32 * (gridDim.x / 2 / p.ranks) + pair / p.ranks};
  // The successor is not let in early: it would hold multiprocessors that a peer may need.
  wait_for_predecessor();
  blockIdx.x % 2 == 0 ? endpoint.send(stage) : endpoint.receive(stage);
}

MOELOOM_KERNEL(exchange_records, FifoParams, (256, 3), exchange(p))

}  // namespace moeloom
