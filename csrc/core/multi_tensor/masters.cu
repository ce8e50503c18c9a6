// Keeps 16-bit weights and their fp32 masters in step, for optimizers that are not ours. A block
// takes one chunk. Publishing leaves a fingerprint of the chunk's weights, so that refreshing need
// read its masters only if someone has changed a weight since, which is rare.
#include "../multi_tensor.h"
#include "elementwise.cuh"
#include "master.cuh"

namespace fused_wgrad {
namespace {

enum List { kMaster, kWeight, kFingerprint, kLists };

static_assert(kElementsPerFingerprint == chunk_elements(DType::kFloat32));
constexpr int kPacksInFlight = kElementsPerFingerprint / (kElementwiseThreads * kPackSize);

using Fingerprint = unsigned long long;

// One thread's share of a fingerprint: a sum of its packs, each scrambled together with its place.
template <typename Weight>
struct Fingerprinter {
  Weight* weights;
  Fingerprint sum = 0;

  __device__ bool is_aligned() const { return start_packs(weights); }

  template <int kSize>
  __device__ Pack<Weight, kSize> load(int index) const {
    Pack<Weight, kSize> pack;
    pack.load(weights + index);
    return pack;
  }

  template <int kSize>
  __device__ void finish(Pack<Weight, kSize> pack, int index) {
    Fingerprint bits = 0;
    static_assert(sizeof(pack) <= sizeof(bits));
    memcpy(&bits, pack.values, sizeof(pack));
    bits += (index + 1) * 0x9e3779b97f4a7c15ull;  // the constants are SplitMix64's
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
    sum += bits ^ (bits >> 31);
  }
};

template <typename Weight>
struct Publisher : Fingerprinter<Weight> {
  const float* masters;

  __device__ bool is_aligned() const { return start_packs(masters, this->weights); }

  template <int kSize>
  __device__ Pack<float, kSize> load(int index) const {
    Pack<float, kSize> master;
    master.load(masters + index);
    return master;
  }

  template <int kSize>
  __device__ void finish(Pack<float, kSize> master, int index) {
    Pack<Weight, kSize> weight;
#pragma unroll
    for (int i = 0; i < kSize; ++i) weight.values[i] = static_cast<Weight>(master.values[i]);
    weight.store(this->weights + index);
    Fingerprinter<Weight>::finish(weight, index);
  }
};

// Calls `body` with the chunk's weights, which are of a 16-bit type.
template <typename Body>
__device__ auto with_weights(const Span& span, Body body) {
  if (span.dtype == DType::kFloat16) return body(static_cast<__half*>(span.data));
  return body(static_cast<gpu::BFloat16*>(span.data));
}

// Every thread gets it. It is never zero.
__device__ Fingerprint whole_fingerprint(Fingerprint share) {
  return block_reduce(share, Sum{}) | 1;
}

template <typename Table>
__device__ Fingerprint& stored_fingerprint(const Table& table, const Chunk& chunk) {
  auto* of_tensor = static_cast<Fingerprint*>(table.data[kFingerprint][chunk.tensor]);
  return of_tensor[chunk.start / kElementsPerFingerprint];
}

template <typename Table>
__global__ __launch_bounds__(kElementwiseThreads) void refresh_chunks(
    GPU_TABLE_PARAMETER Table table) {
  const Chunk chunk = table.find(blockIdx.x);
  const Fingerprint published = stored_fingerprint(table, chunk);
  const Span span = table.span(chunk, kWeight);
  const Fingerprint share = with_weights(span, [&](auto* weights) {
    Fingerprinter<std::remove_pointer_t<decltype(weights)>> work{weights};
    for_each_pack<kPacksInFlight>(work, chunk.count);
    return work.sum;
  });
  if (whole_fingerprint(share) == published) return;
  float* masters = static_cast<float*>(table.span(chunk, kMaster).data);
  with_weights(span, [&](auto* weights) {
    using Master = MasterCopy<std::remove_pointer_t<decltype(weights)>>;
    for (int i = threadIdx.x; i < chunk.count; i += kElementwiseThreads) {
      masters[i] = Master::join(weights[i], masters[i]);
    }
  });
}

template <typename Table>
__global__ __launch_bounds__(kElementwiseThreads) void publish_chunks(
    GPU_TABLE_PARAMETER Table table) {
  const Chunk chunk = table.find(blockIdx.x);
  const float* masters = static_cast<const float*>(table.span(chunk, kMaster).data);
  const Fingerprint share = with_weights(table.span(chunk, kWeight), [&](auto* weights) {
    Publisher<std::remove_pointer_t<decltype(weights)>> work{{weights}, masters};
    for_each_pack<kPacksInFlight>(work, chunk.count);
    return work.sum;
  });
  const Fingerprint fingerprint = whole_fingerprint(share);
  if (threadIdx.x == 0) stored_fingerprint(table, chunk) = fingerprint;
}

TensorLists<kLists> lists_of(const MasterTensors& tensors) {
  return {&tensors.masters, &tensors.weights, &tensors.fingerprints};
}

}  // namespace

void refresh_masters(const MasterTensors& tensors, const Context& context) {
  for_each_table<kLists>(lists_of(tensors), [&](const auto& table, unsigned) {
    refresh_chunks<<<table.chunks, kElementwiseThreads, 0, context.stream>>>(table);
  });
}

void publish_masters(const MasterTensors& tensors, const Context& context) {
  for_each_table<kLists>(lists_of(tensors), [&](const auto& table, unsigned) {
    publish_chunks<<<table.chunks, kElementwiseThreads, 0, context.stream>>>(table);
  });
}

}  // namespace fused_wgrad
