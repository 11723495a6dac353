// The C header under nvcc. With "gpu" the kernel runs there, and with "host" its body runs here.

#include <goldshard/kernels/judge.h>

#include <cstdio>
#include <cstring>

__host__ __device__ float silu(float x) {
  return x / (1 + expf(-x));
}

__global__ void silu_kernel(float* values, int64_t count) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) values[i] = silu(values[i]);
}

int on_host(GoldshardCall* call, void*) {
  const GoldshardTensor* x = goldshard_input(call, "x");
  auto* out = static_cast<float*>(goldshard_result(call, "out")->data);
  for (int64_t i = 0; i < x->shape[0]; ++i) out[i] = silu(static_cast<float*>(x->data)[i]);
  return 0;
}

int on_gpu(GoldshardCall* call, void*) {
  const GoldshardTensor* x = goldshard_input(call, "x");
  const size_t bytes = x->shape[0] * sizeof(float);
  float* values = nullptr;
  cudaMalloc(&values, bytes);
  cudaMemcpy(values, x->data, bytes, cudaMemcpyHostToDevice);
  silu_kernel<<<(x->shape[0] + 255) / 256, 256>>>(values, x->shape[0]);
  cudaMemcpy(goldshard_result(call, "out")->data, values, bytes, cudaMemcpyDeviceToHost);
  cudaFree(values);
  return cudaGetLastError();
}

int main(int argc, char** argv) {
  const bool wants_gpu = argc > 1 && std::strcmp(argv[1], "gpu") == 0;
  if (int count = 0; wants_gpu && (cudaGetDeviceCount(&count) != cudaSuccess || count == 0)) {
    std::puts("Skipped: there is no GPU");
    return 77;
  }
  const int status = goldshard_check_kernel("silu", nullptr, wants_gpu ? on_gpu : on_host, nullptr);
  std::puts(goldshard_report());
  return status;
}
