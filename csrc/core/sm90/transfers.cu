// The small kernels that tie transfers to the chunked GEMM. All but the last fit on an SM beside
// it.
#include "chunks.h"
#include "launch.cuh"

namespace fused_wgrad::sm90 {
namespace {

__global__ __maxnreg__(kGuestRegisters) void raise_signal(int* signal) {
  store_and_release(signal, 1);
}

__global__ __maxnreg__(kGuestRegisters) void wait_for_signal(const int* signal, int whole) {
  constexpr int64_t kTenMinutes = 600'000'000'000;
  if (!wait_until_equal(signal, whole, kTenMinutes)) __trap();
}

// Through shared memory, which holds far more bytes in flight than a guest's registers do. One
// thread of each warp has a buffer of its own.
__global__ __maxnreg__(kGuestRegisters) void copy_bytes(char* to, const char* from, int64_t bytes) {
  constexpr int kWarps = kGuestThreads / kWarpSize, kPiece = kGuestSharedBytes / kWarps - 256;
  __shared__ alignas(128) char buffers[kWarps][kPiece];
  __shared__ Barrier landed[kWarps];
  const int warp = uniform(warp_index());
  if (!is_elected()) return;
  landed[warp].init(1);
  publish_shared_writes();
  uint32_t parity = 0;
  for (int64_t at = int64_t{warp * gridDim.x + blockIdx.x} * kPiece; at < bytes;
       at += gridDim.x * kWarps * kPiece, parity ^= 1) {
    const int count = min(bytes - at, int64_t{kPiece});
    wait_for_stores_except<0>();
    landed[warp].arrive_expecting(count);
    bulk_load(buffers[warp], from + at, count, landed[warp]);
    landed[warp].wait(parity);
    bulk_store(buffers[warp], to + at, count);
  }
  wait_for_stores_to_land();
}

// Terms that are read for the last time must not push those still to be read out of L2.
template <typename Element>
__global__ void sum_vectors(uint4* total, const uint4* terms, int term_count, int64_t vectors) {
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at >= vectors) return;
  float sums[Vector<Element>::kSize] = {};
#pragma unroll 4
  for (int term = 0; term < term_count; ++term) {
    const auto vector = unpack<Element>(__ldcs(terms + term * vectors + at));
    for (int i = 0; i < vector.kSize; ++i) sums[i] += static_cast<float>(vector.values[i]);
  }
  Vector<Element> rounded;
  for (int i = 0; i < rounded.kSize; ++i) rounded.values[i] = Element(sums[i]);
  total[at] = pack(rounded);
}

}  // namespace

void announce_arrival(int* signal, const Context& context) {
  launch_to_share(raise_signal, 1, 1, 0, context, signal);
}

void wait_for_chunk(const int* signal, int whole, const Context& context) {
  launch_to_share(wait_for_signal, 1, 1, 0, context, signal, whole);
}

void copy_beside_gemm(void* to, const void* from, int64_t bytes, const Context& context) {
  launch_to_share(copy_bytes, context.usable_sms(0), kGuestThreads, 0, context,
                  static_cast<char*>(to), static_cast<const char*>(from), bytes);
}

void sum_terms(const Span& total, const void* terms, int count, const Context& context) {
  constexpr int kThreads = 256;
  const int64_t vectors = total.numel * size_of(total.dtype) / kVectorBytes;
  const auto kernel =
      total.dtype == DType::kBFloat16 ? sum_vectors<gpu::BFloat16> : sum_vectors<__half>;
  kernel<<<ceil_div(vectors, kThreads), kThreads, 0, context.stream>>>(
      static_cast<uint4*>(total.data), static_cast<const uint4*>(terms), count, vectors);
  GPU_CHECK(cudaGetLastError());
}

}  // namespace fused_wgrad::sm90
