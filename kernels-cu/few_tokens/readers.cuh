// A warp's copies of rows into the stages of its ring, a step of the sum at a time.
#pragma once

#include "../common/async_copy.cuh"
#include "../common/warp.cuh"
#include "../quantized/formats.cuh"

namespace moeloom {

// Read through a shuffle, so that the compiler knows that branches on it keep the warp together.
__device__ __forceinline__ uint32_t warp_index() {
  return __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
}

// A warp's units: `first`, then every `stride`th below `end`.
struct Units {
  uint32_t first, stride, end;
  uint32_t row_bytes;  // of an input
};

// Swizzled rows of 16-bit values, filled with zeros past their end.
template <uint32_t kBytes>
struct PlainLines {
  using Row = const char*;  // null if there is none
  static constexpr uint32_t kStepBytes = kBytes, kPitch = kBytes;

  __device__ __forceinline__ static void copy(uint32_t target, uint32_t index, Row row,
                                              uint32_t done, uint32_t row_bytes) {
    const uint32_t offset = done + lane_index() % 8 * 16,
                   chunk = target + swizzled(index, lane_index() % 8, kPitch);
#pragma unroll
    for (uint32_t line = 0; line < kBytes; line += 128) {
      copy_chunk_async(chunk + line, row + offset + line, offset + line < row_bytes, row);
    }
  }
};

// The stored bytes of 256 weights. If they are not whole chunks, the chunks around them are copied.
// One more chunk has what else the decoder needs: FP8's two scales, or where the bytes start.
template <typename Format>
struct QuantizedLines {
  using Row = QuantizedRow;
  static constexpr bool kHasScales = std::is_same_v<Format, Fp8>,
                        kIsSkewed = Format::kBytesPer256 % 16 != 0;
  static constexpr uint32_t kChunks = (Format::kBytesPer256 + 14 * kIsSkewed + 15) / 16;
  // An odd number of chunks keeps eight rows in different banks.
  static constexpr uint32_t kStepBytes = 512,
                            kPitch = 16 * ((kChunks + (kHasScales || kIsSkewed)) | 1);

  __device__ __forceinline__ static void copy(uint32_t target, uint32_t index, Row row,
                                              uint32_t done, uint32_t) {
    const uint32_t step = done / kStepBytes, own = lane_index() % 8, line = target + index * kPitch;
    const char* first = row.data + step * Format::kBytesPer256;
    const uint32_t skew = kIsSkewed ? reinterpret_cast<uint64_t>(first) % 16 : 0;
#pragma unroll
    for (uint32_t i = 0; i < kChunks; i += 8) {
      const uint32_t offset = 16 * (i + own);
      copy_chunk_async(line + offset, first - skew + offset, true,
                       offset < skew + Format::kBytesPer256);
    }
    if (kHasScales && own < 2)
      copy_async<4>(line + 16 * kChunks + 4 * own, row.scales + 2 * step + own, 4);
    if (kIsSkewed && own == 0) store_shared_chunk(line + 16 * kChunks, {skew});
  }

  // The copy of row `index`.
  __device__ __forceinline__ static Row staged(uint32_t lines, uint32_t index) {
    const char* line = static_cast<const char*>(__cvta_shared_to_generic(lines + index * kPitch));
    const char* last = line + 16 * kChunks;
    return {line + (kIsSkewed ? *reinterpret_cast<const uint32_t*>(last) : 0),
            reinterpret_cast<const float*>(last)};
  }
};

template <typename Format>
using WeightLines =
    std::conditional_t<std::is_same_v<Format, Plain>, PlainLines<256>, QuantizedLines<Format>>;

// Walks kRows rows of each unit in turn, a step at a time. Eight lanes take each row, so a lane has
// one in every four. `row_of(unit, row)` gives one.
template <typename Lines, int kRows, typename RowOf>
class RowReader {
 public:
  __device__ __forceinline__ RowReader(Units units, RowOf row_of) : units_(units), row_of_(row_of) {
    open();
  }

  // Starts copying the next step to the lines at `target`.
  __device__ __forceinline__ void load(uint32_t target) {
    if (units_.first >= units_.end) return;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      Lines::copy(target, 4 * i + lane_index() / 8, rows_[i], done_, units_.row_bytes);
    }
    advance();
  }

 private:
  using Row = typename Lines::Row;

  __device__ __forceinline__ void open() {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      rows_[i] =
          units_.first < units_.end ? row_of_(units_.first, 4 * i + lane_index() / 8) : Row{};
    }
  }

  __device__ __forceinline__ void advance() {
    done_ += Lines::kStepBytes;
    if (done_ < units_.row_bytes) return;
    done_ = 0;
    units_.first += units_.stride;
    open();
  }

  Units units_;
  RowOf row_of_;
  uint32_t done_ = 0;
  Row rows_[kRows / 4];
};

// Reads 16 rows of weights for each unit. `row_of` gives a QuantizedRow, whatever the format.
template <typename Format, typename RowOf>
__device__ __forceinline__ auto read_weights(Units units, RowOf row_of) {
  const auto wanted = [=](uint32_t unit, uint32_t row) {
    if constexpr (std::is_same_v<Format, Plain>) {
      return row_of(unit, row).data;
    } else {
      return row_of(unit, row);
    }
  };
  return RowReader<WeightLines<Format>, 16, decltype(wanted)>(units, wanted);
}

// Reads the inputs that go with weights of this format.
template <typename Format, int kRows, typename RowOf>
__device__ __forceinline__ auto read_inputs(Units units, RowOf row_of) {
  return RowReader<PlainLines<WeightLines<Format>::kStepBytes>, kRows, RowOf>(units, row_of);
}

}  // namespace moeloom
