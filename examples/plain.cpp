// The core without torch or Python, on either vendor's GPU: accumulates a weight gradient over two
// microbatches, takes its norm, and checks it. docs/rocm.md shows how to build it.
#include <cmath>
#include <cstdio>
#include <vector>

#include "core/multi_tensor.h"
#include "core/wgrad.h"

namespace fw = fused_wgrad;

// Freeing waits for the GPU, so the core may release this while its kernels are still queued.
fw::Scratch allocate(size_t bytes) {
  void* memory = nullptr;
  GPU_CHECK(GPU(Malloc)(&memory, bytes));
  return {memory, [](void* pointer) { static_cast<void>(GPU(Free)(pointer)); }};
}

fw::Scratch filled(int64_t count, float value) {
  const std::vector<float> values(count, value);
  const size_t bytes = count * sizeof(float);
  fw::Scratch memory = allocate(bytes);
  GPU_CHECK(GPU(Memcpy)(memory.get(), values.data(), bytes, GPU(MemcpyHostToDevice)));
  return memory;
}

fw::Matrix row_major(const fw::Scratch& memory, int64_t rows, int64_t columns) {
  return {memory.get(), fw::DType::kFloat32, rows, columns, columns, 1};
}

int main() try {
  constexpr int64_t kTokens = 512, kIn = 256, kOut = 128, kMicrobatches = 2;
  constexpr float kInput = 0.5f, kGradOutput = 0.25f;
  const fw::Context context{/*device=*/0, /*stream=*/nullptr, allocate};
  const fw::Scratch input = filled(kTokens * kIn, kInput);
  const fw::Scratch grad_output = filled(kTokens * kOut, kGradOutput);
  const fw::Scratch main_grad = filled(kOut * kIn, 0.0f), total = filled(1, 0.0f);

  const fw::WgradProblem problem{row_major(input, kTokens, kIn),
                                 row_major(grad_output, kTokens, kOut),
                                 row_major(main_grad, kOut, kIn)};
  for (int microbatch = 0; microbatch < kMicrobatches; ++microbatch) {
    if (fw::wgrad(problem, {}, fw::Backend::kAuto, context) == fw::Outcome::kUnsupported) {
      throw std::runtime_error("the GEMM library has no algorithm for this GPU");
    }
  }

  fw::NormRequest request;
  request.total = static_cast<float*>(total.get());
  fw::list_norm({{main_grad.get(), kOut * kIn, fw::DType::kFloat32}}, request, context);

  float norm = 0;
  GPU_CHECK(GPU(Memcpy)(&norm, total.get(), sizeof(norm), GPU(MemcpyDeviceToHost)));
  const double expected = kMicrobatches * kTokens * kInput * kGradOutput * std::sqrt(kOut * kIn);
  std::printf("gradient norm %.2f, expected %.2f\n", norm, expected);
  return std::abs(norm - expected) <= 1e-6 * expected ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
