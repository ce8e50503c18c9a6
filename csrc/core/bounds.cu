#include "bounds.h"

#include <algorithm>
#include <vector>

namespace fused_wgrad {
namespace {

constexpr int kThreads = 1024;

// A captured memcpy would read the host's array again at each replay, long after it is freed.
// Kernel parameters are copied at once.
template <size_t kBytes>
struct Batch {
  static constexpr int64_t kCapacity = kBytes / sizeof(int64_t) - 4;
  int64_t values[kCapacity];
};

template <size_t kBytes>
__global__ void store_batch(GPU_TABLE_PARAMETER Batch<kBytes> batch, int count, int64_t* to) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = batch.values[i];
}

template <size_t kBytes>
void upload_batches(const int64_t* values, int64_t count, int64_t* to, gpu::Stream stream) {
  Batch<kBytes> batch;
  for (int64_t first = 0; first < count; first += batch.kCapacity) {
    const int size = std::min(batch.kCapacity, count - first);
    std::copy_n(values + first, size, batch.values);
    // Lanes read different parameters one after another, so spread them over many SMs.
    const unsigned blocks = ceil_div(size, gpu::kWarpSize);
    store_batch<kBytes><<<blocks, gpu::kWarpSize, 0, stream>>>(batch, size, to + first);
    GPU_CHECK(GPU(GetLastError)());
  }
}

__device__ int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// One block. Each thread takes a run of offsets, and starts from the largest of all runs before it.
__global__ __launch_bounds__(kThreads) void running_maximum(const int64_t* __restrict__ offsets,
                                                            int64_t count, int64_t limit,
                                                            int64_t* __restrict__ bounds) {
  __shared__ int64_t largest_up_to[kThreads];
  const int thread = threadIdx.x;
  const int64_t run = (count + kThreads - 1) / kThreads;
  const int64_t begin = thread * run, end = begin + run < count ? begin + run : count;

  int64_t largest = 0;
  for (int64_t i = begin; i < end; ++i) largest = larger(largest, offsets[i]);
  largest_up_to[thread] = largest;
  __syncthreads();
  for (int distance = 1; distance < kThreads; distance *= 2) {
    if (thread >= distance) largest = larger(largest, largest_up_to[thread - distance]);
    __syncthreads();
    largest_up_to[thread] = largest;
    __syncthreads();
  }

  largest = thread > 0 ? largest_up_to[thread - 1] : 0;
  for (int64_t i = begin; i < end; ++i) {
    largest = larger(largest, offsets[i]);
    bounds[i] = largest < limit ? largest : limit;
  }
}

}  // namespace

void upload(const int64_t* values, int64_t count, int64_t* destination, gpu::Stream stream) {
  constexpr size_t kSmall = 4096;
  const auto send = count <= Batch<kSmall>::kCapacity ? upload_batches<kSmall>
                                                      : upload_batches<gpu::kMaxParameterBytes>;
  send(values, count, destination, stream);
}

Scratch bounds_from_host(const int64_t* offsets, int64_t count, int64_t limit,
                         const Context& context) {
  std::vector<int64_t> clamped(offsets, offsets + count);
  int64_t previous = 0;
  for (int64_t& offset : clamped) offset = previous = std::clamp(offset, previous, limit);
  Scratch bounds = context.allocate(count * sizeof(int64_t));
  upload(clamped.data(), count, static_cast<int64_t*>(bounds.get()), context.stream);
  return bounds;
}

Scratch bounds_from_device(const int64_t* offsets, int64_t count, int64_t limit,
                           const Context& context) {
  Scratch bounds = context.allocate(count * sizeof(int64_t));
  running_maximum<<<1, kThreads, 0, context.stream>>>(offsets, count, limit,
                                                      static_cast<int64_t*>(bounds.get()));
  GPU_CHECK(GPU(GetLastError)());
  return bounds;
}

}  // namespace fused_wgrad
