// A few blocks for each tensor, each of which sums a fixed share. A tensor is seldom wanted, so the
// launch is kept small rather than fast.
#include <algorithm>

#include "numeric.cuh"
#include "reread.h"

namespace fused_wgrad {
namespace {

constexpr int kThreads = 512;
constexpr size_t kTensorsPerLaunch = 128;

struct Table {
  const float* data[kTensorsPerLaunch];
  int64_t numel[kTensorsPerLaunch];
};

__global__ __launch_bounds__(kThreads) void reread_wanted(GPU_TABLE_PARAMETER Table table,
                                                          const bool* wanted, float* parts) {
  const int tensor = blockIdx.y;
  double sum = 0;
  if (wanted[tensor]) {
#pragma unroll 8
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < table.numel[tensor];
         i += kRereadParts * kThreads) {
      const double x = table.data[tensor][i];
      sum += x * x;
    }
    sum = block_reduce(sum, Sum{});
  }
  if (threadIdx.x == 0) parts[tensor * kRereadParts + blockIdx.x] = static_cast<float>(sum);
}

}  // namespace

void reread(const std::vector<Span>& tensors, const bool* wanted, float* parts,
            const Context& context) {
  for (size_t first = 0; first < tensors.size(); first += kTensorsPerLaunch) {
    const unsigned count = std::min(kTensorsPerLaunch, tensors.size() - first);
    Table table{};
    for (unsigned i = 0; i < count; ++i) {
      table.data[i] = static_cast<const float*>(tensors[first + i].data);
      table.numel[i] = tensors[first + i].numel;
    }
    reread_wanted<<<dim3(kRereadParts, count), kThreads, 0, context.stream>>>(
        table, wanted + first, parts + first * kRereadParts);
    GPU_CHECK(GPU(GetLastError)());
  }
}

}  // namespace fused_wgrad
