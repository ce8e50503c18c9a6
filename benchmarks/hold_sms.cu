// Occupies SMs as a collective's kernel does: blocks that spin, and leave a GEMM's block no room.
#include "core/gpu.h"

namespace {

constexpr int kSharedBytes = 120 * 1024;
constexpr long long kMostCycles =
    60'000'000'000;  // about half a minute, should nobody release them

__global__ void spin(int* started, const volatile int* released) {
  atomicAdd(started, 1);
  for (const long long start = clock64(); *released == 0 && clock64() - start < kMostCycles;) {
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int hold_sms(int count, int* started,
                                                               const int* released, void* stream) {
  const auto kernel = reinterpret_cast<const void*>(spin);
  const auto error =
      GPU(FuncSetAttribute)(kernel, GPU(FuncAttributeMaxDynamicSharedMemorySize), kSharedBytes);
  if (error != GPU(Success)) return error;
  spin<<<count, 1, kSharedBytes, static_cast<fused_wgrad::gpu::Stream>(stream)>>>(started,
                                                                                  released);
  return GPU(GetLastError)();
}
