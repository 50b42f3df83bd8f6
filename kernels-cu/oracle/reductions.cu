// The exact reductions, written as they are defined. Only the tests launch these, to compare bits.

#include "../common/launch.cuh"

struct PlainParams {
  const float* matrix;
  const float* vector;
  float* output;
  uint32_t width;
  float eps;
};

__device__ float plain_dot(const float* a, const float* b, uint32_t width) {
  __shared__ float lanes[256];
  float sum = 0;
  for (uint32_t i = threadIdx.x; i < width; i += 256) sum = fmaf(a[i], b[i], sum);
  lanes[threadIdx.x] = sum;
  __syncthreads();
  for (uint32_t s = 128; s > 0; s /= 2) {
    if (threadIdx.x < s) lanes[threadIdx.x] += lanes[threadIdx.x + s];
    __syncthreads();
  }
  return lanes[0];
}

extern "C" __global__ void plain_matvec(const PlainParams p) {
  moeloom::wait_for_inputs();
  const float sum = plain_dot(p.matrix + size_t{blockIdx.x} * p.width, p.vector, p.width);
  if (threadIdx.x == 0) p.output[blockIdx.x] = sum;
}

extern "C" __global__ void plain_rms_norm(const PlainParams p) {
  moeloom::wait_for_inputs();
  const size_t start = size_t{blockIdx.x} * p.width;
  const float* x = p.matrix + start;
  const float scale = rsqrtf(plain_dot(x, x, p.width) / p.width + p.eps);
  for (uint32_t i = threadIdx.x; i < p.width; i += 256) {
    p.output[start + i] = (x[i] * scale) * p.vector[i];
  }
}
