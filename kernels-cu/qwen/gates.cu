// Sigmoid gates, and the controls of the delta rule.

#include "../common/launch.cuh"
#include "../common/operands.cuh"
#include "../gemm/activation.cuh"

namespace moeloom {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 2;

struct GateParams {
  // May be the output itself.
  Heads input;
  // A logit for each element, or null.
  Heads gate;
  Heads output;
  // A logit for each token, where `gate` is null.
  Parameters token_gate;
  uint64_t vectors;
  uint32_t heads;
  uint32_t row_vectors;
  uint64_t aligned;
};

template <typename T, int N>
__device__ __forceinline__ void apply_gate(const GateParams& p) {
  using Values = Vector<T, N>;
  const uint64_t first = uint64_t{blockIdx.x} * (kVectorsPerThread * kThreads) + threadIdx.x;
  Values values[kVectorsPerThread], gates[kVectorsPerThread];
  float token_gates[kVectorsPerThread];
  T* targets[kVectorsPerThread];
  wait_for_inputs();
#pragma unroll
  for (int k = 0; k < kVectorsPerThread; ++k) {
    const uint64_t vector = first + k * kThreads, row = vector / p.row_vectors;
    if (vector >= p.vectors) break;
    const uint64_t token = p.heads == 1 ? row : row / p.heads;
    const uint32_t head = row - token * p.heads, column = (vector - row * p.row_vectors) * N;
    values[k] = Values::load(p.input.at<T>(token, head) + column);
    if (p.gate.values) {
      gates[k] = Values::load(p.gate.at<T>(token, head) + column);
    } else {
      token_gates[k] = p.token_gate.load<T, 1>(token)[0];
    }
    targets[k] = p.output.at<T>(token, head) + column;
  }
#pragma unroll
  for (int k = 0; k < kVectorsPerThread; ++k) {
    if (first + k * kThreads >= p.vectors) break;
    if (p.gate.values) {
      Values::rounded([&](int i) {
        return values[k][i] * fast_sigmoid(gates[k][i]);
      }).store(targets[k]);
    } else {
      const float opening = fast_sigmoid(token_gates[k]);
      Values::rounded([&](int i) { return values[k][i] * opening; }).store(targets[k]);
    }
  }
}

template <typename T>
__device__ void sigmoid_gate(const GateParams& p) {
  p.aligned ? apply_gate<T, kVectorWidth<T>>(p) : apply_gate<T, 1>(p);
}

// The rows are [tokens, 1, heads].
struct ControlParams {
  Heads a;
  Heads b;
  Heads log_decay;
  Heads beta;
  Parameters ssm_a;
  Parameters dt_bias;
  uint32_t tokens;
  uint32_t heads;
};

template <typename T>
__device__ void delta_controls(const ControlParams& p) {
  const uint64_t token = grid_thread_index() / p.heads;
  const uint32_t head = grid_thread_index() - token * p.heads;
  wait_for_inputs();
  if (token >= p.tokens) return;
  const float b = to_float(p.b.at<T>(token, 0)[head]), rate = p.ssm_a.load<T, 1>(head)[0];
  const float a = to_float(p.a.at<T>(token, 0)[head]) + p.dt_bias.load<T, 1>(head)[0];
  p.log_decay.at<float>(token, 0)[head] = rate * (fmaxf(a, 0) + log1pf(expf(-fabsf(a))));
  p.beta.at<float>(token, 0)[head] = fast_sigmoid(b);
}

MOELOOM_FLOAT_KERNELS(sigmoid_gate, GateParams, kThreads)
MOELOOM_FLOAT_KERNELS(delta_controls, ControlParams, kThreads)

}  // namespace moeloom
