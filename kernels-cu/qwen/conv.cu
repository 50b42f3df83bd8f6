// The causal depthwise convolution and its SiLU.
//
// The first blocks take the *openings*: a sequence's first W - 1 tokens, which read its state. One
// thread does that for a channel and then replaces the state, so there is no race. The other blocks
// take the remaining tokens, which read the input alone. All sum the taps in one order.

#include "../common/launch.cuh"
#include "../common/operands.cuh"
#include "../common/sequences.cuh"
#include "../gemm/activation.cuh"

namespace moeloom {

constexpr int kThreads = 128;
constexpr int kChunkTokens = 16;

// The rows are [tokens, 1, channels].
struct ConvParams {
  Heads input;
  Heads output;
  Parameters weight;
  float* states;
  Sequences sequences;
  uint32_t channels;
  uint32_t taps;
  uint32_t opening_blocks;
  // The blocks across the channels of a chunk of tokens.
  uint32_t blocks_across;
};

__device__ __forceinline__ float silu(float x) { return x * fast_sigmoid(x); }

// kTaps is the number of taps, or 0 if that is known only at run time.
template <typename T, int kTaps>
__device__ __forceinline__ void open_sequence(const ConvParams& p) {
  const uint64_t sequence = grid_thread_index() / p.channels;
  if (sequence >= p.sequences.count) return;
  const uint32_t channel = grid_thread_index() - sequence * p.channels,
                 taps = kTaps ? kTaps : p.taps;
  const uint32_t start = p.sequences.start(sequence),
                 length = p.sequences.start(sequence + 1) - start;
  const uint32_t remembered = taps - 1;
  float* state = p.states + grid_thread_index() * remembered;
  // Element `index` of the state followed by the sequence.
  const auto history = [&](uint64_t index) {
    return index < remembered ? state[index]
                              : to_float(p.input.at<T>(start + index - remembered, 0)[channel]);
  };
  const auto weight = [&](uint32_t tap) {
    return p.weight.load<T, 1>(uint64_t{channel} * taps + tap)[0];
  };
  const auto write = [&](uint32_t token, auto history_at, auto weight_at) {
    float sum = 0;
#pragma unroll
    for (uint32_t tap = 0; tap < taps; ++tap)
      sum = fmaf(weight_at(tap), history_at(token + tap), sum);
    p.output.at<T>(start + token, 0)[channel] = from_float<T>(silu(sum));
  };

  if constexpr (kTaps == 0) {
    for (uint32_t token = 0; token < min(length, remembered); ++token)
      write(token, history, weight);
    for (uint32_t i = 0; i < remembered; ++i) state[i] = history(uint64_t{length} + i);
  } else {
    // Every load comes before the first store, so that a decoding step waits for memory once.
    float weights[kTaps], early[2 * kTaps - 2], last[kTaps - 1];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) weights[tap] = weight(tap);
#pragma unroll
    for (int i = 0; i < 2 * kTaps - 2; ++i)
      early[i] = i < uint64_t{length} + remembered ? history(i) : 0;
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) last[i] = history(uint64_t{length} + i);
#pragma unroll
    for (int token = 0; token < kTaps - 1; ++token) {
      if (token < length)
        write(token, [&](int i) { return early[i]; }, [&](int tap) { return weights[tap]; });
      state[token] = last[token];
    }
  }
}

// Bit i is set if token `first + i` exists and is past its sequence's opening.
__device__ __forceinline__ uint32_t later_tokens(const ConvParams& p, uint32_t first) {
  const uint32_t count = min(uint32_t{kChunkTokens}, p.sequences.tokens - first);
  uint32_t mask = (1u << count) - 1;
  const auto has_begun = [&](uint32_t sequence) { return p.sequences.start(sequence) <= first; };
  for (uint32_t sequence = p.sequences.last_where(has_begun);; ++sequence) {
    const int64_t start = int64_t{p.sequences.start(sequence)} - first;
    if (start >= count) return mask;
    const uint32_t from = max(start, int64_t{0});
    const uint32_t to = min(max(start + p.taps - 1, int64_t{0}), int64_t{kChunkTokens});
    mask &= ~((1u << to) - (1u << from));
  }
}

// A window slides over a chunk of tokens, all of which are in flight at once.
template <typename T, int N, int kTaps>
__device__ __forceinline__ void slide(const ConvParams& p, uint32_t first, uint32_t channel,
                                      uint32_t mask) {
  using Values = Vector<T, N>;
  Values rows[kChunkTokens + kTaps - 1];
  const T* input = p.input.at<T>(uint64_t{first} - (kTaps - 1), 0) + channel;
  uint32_t needed = 0;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) needed |= mask << tap;
#pragma unroll
  for (int i = 0; i < kChunkTokens + kTaps - 1; ++i, input += p.input.token_stride) {
    rows[i] = needed >> i & 1 ? Values::load(input) : Values{};
  }
  Vector<float, N> weights[kTaps];
#pragma unroll
  for (int i = 0; i < kTaps; ++i)
    weights[i] = p.weight.load<T, N>(uint64_t{channel} * kTaps + i * N);
  T* output = p.output.at<T>(first, 0) + channel;
#pragma unroll
  for (int token = 0; token < kChunkTokens; ++token, output += p.output.token_stride) {
    const Values result = Values::rounded([&](int i) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int index = i * kTaps + tap;
        sum = fmaf(weights[index / N][index % N], rows[token + tap][i], sum);
      }
      return silu(sum);
    });
    if (mask >> token & 1) result.store(output);
  }
}

// Any number of taps and any alignment, through the cache.
template <typename T>
__device__ __forceinline__ void gather_taps(const ConvParams& p, uint32_t first, uint32_t channel,
                                            uint32_t mask) {
  for (uint32_t token = first; mask; ++token, mask /= 2) {
    if (mask % 2 == 0) continue;
    float sum = 0;
    for (uint32_t tap = 0; tap < p.taps; ++tap) {
      const float value = to_float(p.input.at<T>(token - (p.taps - 1) + tap, 0)[channel]);
      sum = fmaf(p.weight.load<T, 1>(uint64_t{channel} * p.taps + tap)[0], value, sum);
    }
    p.output.at<T>(token, 0)[channel] = from_float<T>(silu(sum));
  }
}

template <typename T, int kTaps>
__device__ __forceinline__ void convolve(const ConvParams& p) {
  constexpr int N = kTaps ? 8 / sizeof(T) : 1;
  wait_for_inputs();
  const bool valid = p.sequences.are_valid();
  if (blockIdx.x < p.opening_blocks) {
    if (valid) open_sequence<T, kTaps>(p);
    return;
  }
  const uint32_t block = blockIdx.x - p.opening_blocks,
                 first = block / p.blocks_across * kChunkTokens;
  const uint64_t channel = (uint64_t{block % p.blocks_across} * kThreads + threadIdx.x) * N;
  if (channel >= p.channels) return;
  if (!valid) {
    for (uint32_t i = 0; i < min(uint32_t{kChunkTokens}, p.sequences.tokens - first); ++i) {
      Vector<T, N>::rounded([](int) { return NAN; }).store(p.output.at<T>(first + i, 0) + channel);
    }
  } else if (const uint32_t mask = later_tokens(p, first)) {
    if constexpr (kTaps == 0) {
      gather_taps<T>(p, first, channel, mask);
    } else {
      slide<T, N, kTaps>(p, first, channel, mask);
    }
  }
}

#define MOELOOM_CONV_KERNELS(name, taps)      \
  template <typename T>                       \
  __device__ void name(const ConvParams& p) { \
    convolve<T, taps>(p);                     \
  }                                           \
  MOELOOM_FLOAT_KERNELS(name, ConvParams, kThreads, 6)

MOELOOM_CONV_KERNELS(conv_any, 0)
MOELOOM_CONV_KERNELS(conv_2, 2)
MOELOOM_CONV_KERNELS(conv_3, 3)
MOELOOM_CONV_KERNELS(conv_4, 4)

}  // namespace moeloom
