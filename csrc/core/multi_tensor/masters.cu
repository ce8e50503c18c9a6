// Keeps 16-bit weights and their fp32 masters in step, for optimizers that are not ours. A block
// takes one chunk. Refreshing writes only where someone has changed a weight, which is rare.
#include "../multi_tensor.h"
#include "elementwise.cuh"
#include "master.cuh"

namespace fused_wgrad {
namespace {

// The table's lists. The first is fp32, which sets the length of a chunk.
enum List { kMaster, kWeight, kLists };

constexpr int kPacksInFlight = chunk_elements(DType::kFloat32) / (kElementwiseThreads * kPackSize);

template <typename Weight>
struct Refresh {
  template <int kSize>
  struct Loaded {
    Pack<float, kSize> master;
    Pack<Weight, kSize> weight;
  };

  float* masters;
  Weight* weights;

  __device__ bool is_aligned() const { return start_packs(masters, weights); }

  template <int kSize>
  __device__ Loaded<kSize> load(int index) const {
    Loaded<kSize> loaded;
    loaded.master.load(masters + index);
    loaded.weight.load(weights + index);
    return loaded;
  }

  template <int kSize>
  __device__ void finish(Loaded<kSize> loaded, int index) const {
    bool all_hold = true;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      float& master = loaded.master.values[i];
      all_hold &= MasterCopy<Weight>::holds(loaded.weight.values[i], master);
      master = MasterCopy<Weight>::join(loaded.weight.values[i], master);
    }
    if (!all_hold) loaded.master.store(masters + index);
  }
};

template <typename Weight>
struct Publish {
  float* masters;
  Weight* weights;

  __device__ bool is_aligned() const { return start_packs(masters, weights); }

  template <int kSize>
  __device__ Pack<float, kSize> load(int index) const {
    Pack<float, kSize> master;
    master.load(masters + index);
    return master;
  }

  template <int kSize>
  __device__ void finish(Pack<float, kSize> master, int index) const {
    Pack<Weight, kSize> weight;
#pragma unroll
    for (int i = 0; i < kSize; ++i) weight.values[i] = static_cast<Weight>(master.values[i]);
    weight.store(weights + index);
  }
};

template <template <typename> class Work, typename Table>
__global__ __launch_bounds__(kElementwiseThreads) void sync_chunks(
    GPU_TABLE_PARAMETER Table table) {
  const Chunk chunk = table.find(blockIdx.x);
  float* masters = static_cast<float*>(table.span(chunk, kMaster).data);
  const Span weights = table.span(chunk, kWeight);
  const auto run = [&](auto* data) {
    using Weight = std::remove_pointer_t<decltype(data)>;
    for_each_pack<kPacksInFlight>(Work<Weight>{masters, data}, chunk.count);
  };
  if (weights.dtype == DType::kFloat16) {
    run(static_cast<__half*>(weights.data));
  } else {
    run(static_cast<gpu::BFloat16*>(weights.data));
  }
}

}  // namespace

void refresh_masters(const MasterTensors& tensors, const Context& context) {
  for_each_table<kLists>({&tensors.masters, &tensors.weights}, [&](const auto& table, unsigned) {
    sync_chunks<Refresh><<<table.chunks, kElementwiseThreads, 0, context.stream>>>(table);
  });
}

void publish_masters(const MasterTensors& tensors, const Context& context) {
  for_each_table<kLists>({&tensors.masters, &tensors.weights}, [&](const auto& table, unsigned) {
    sync_chunks<Publish><<<table.chunks, kElementwiseThreads, 0, context.stream>>>(table);
  });
}

}  // namespace fused_wgrad
