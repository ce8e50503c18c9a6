// Norms in two launches. In the first, each warp reduces one chunk to a partial result. In the
// second, block 0 combines all partials into the total, and a warp for each tensor combines its
// own. Every partial has a fixed place, so there are no atomics and the bits are always the same.
#include "../bounds.h"
#include "../multi_tensor.h"
#include "segment_table.cuh"
#include "tensor_table.cuh"

namespace fused_wgrad {
namespace {

constexpr int kFinishThreads = 1024;
constexpr int kFinishWarps = kFinishThreads / kWarpSize;

struct Squares : Sum {
  __device__ static float include(float result, float x) { return fmaf(x, x, result); }
};

struct Largest {
  // Unlike fmax, this keeps a NaN.
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
  __device__ static float include(float result, float x) { return Largest{}(result, fabsf(x)); }
};

struct Partials {
  float* of_chunk;
  int* end_of_tensor;  // one past each tensor's last chunk
};

template <typename Reduction, typename T>
__device__ float reduce_chunk(const T* data, int count, float scale) {
  const VectorSplit<T> split(data, count);
  const uint4* vectors = reinterpret_cast<const uint4*>(data + split.head);
  const int loose = split.loose_element();
  float result = loose < count ? Reduction::include(0, static_cast<float>(data[loose]) * scale) : 0;

#pragma unroll 1
  for (int first = lane_index(); first < split.vectors; first += kVectorsInFlight * kWarpSize) {
    uint4 loaded[kVectorsInFlight];
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int index = first + i * kWarpSize;
      loaded[i] = index < split.vectors ? gpu::load_streaming(vectors + index) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      float of_vector = 0;  // short chains of additions keep the rounding error small
      for (const T x : unpack<T>(loaded[i]).values) {
        of_vector = Reduction::include(of_vector, static_cast<float>(x) * scale);
      }
      result = Reduction{}(result, of_vector);
    }
  }
  return warp_reduce(result, Reduction{});
}

template <typename Reduction, typename Table>
__global__ __launch_bounds__(kChunkThreads, kChunkBlocksPerSm) void reduce_chunks(
    GPU_TABLE_PARAMETER Table table, Factor inv_scale, Partials partials, int chunks_before) {
  const int index = this_warps_chunk();
  if (!table.has_chunk(index)) return;
  const float scale = inv_scale.value * (inv_scale.pointer ? *inv_scale.pointer : 1.0f);
  const Chunk chunk = table.find(index);
  const Span span = table.span(chunk);
  const float result = with_type(span.dtype, [&](auto element) {
    using T = decltype(element);
    return reduce_chunk<Reduction>(static_cast<const T*>(span.data), chunk.count, scale);
  });
  if (lane_index() == 0) {
    partials.of_chunk[chunks_before + index] = result;
    if (chunk.ends_tensor) partials.end_of_tensor[chunk.tensor] = chunks_before + index + 1;
  }
}

__device__ float to_norm(double combined, NormKind kind) {
  const float rounded = static_cast<float>(combined);
  return kind == NormKind::kL2 ? sqrtf(rounded) : rounded;
}

template <typename Reduction>
__global__ __launch_bounds__(kFinishThreads) void finish_norms(Partials partials, int tensors,
                                                               NormRequest request) {
  const auto chunks_before = [&](int tensor) {
    return tensor > 0 ? partials.end_of_tensor[tensor - 1] : 0;
  };
  if (blockIdx.x == 0) {
    const double mine = strided_reduce(partials.of_chunk, threadIdx.x, chunks_before(tensors),
                                       kFinishThreads, Reduction{});
    const float total = to_norm(block_reduce(mine, Reduction{}), request.kind);
    if (threadIdx.x == 0) {
      *request.total = total;
      if (!isfinite(total)) raise_flag(request.found_inf);
    }
    return;
  }
  const int tensor = (blockIdx.x - 1) * kFinishWarps + warp_index();
  if (tensor >= tensors) return;
  const double mine = strided_reduce(partials.of_chunk, chunks_before(tensor) + lane_index(),
                                     chunks_before(tensor + 1), kWarpSize, Reduction{});
  const float norm = to_norm(warp_reduce(mine, Reduction{}), request.kind);
  if (lane_index() == 0) request.per_tensor[tensor] = norm;
}

// Runs both launches. `reduce(reduction, partials)` queues the first.
template <typename Reduce>
void run_norm(int64_t tensors, int64_t most_chunks, const NormRequest& request,
              const Context& context, Reduce reduce) {
  blocks_for_chunks(most_chunks);  // throws if chunk indices would not fit an int
  const Scratch scratch = context.allocate(most_chunks * sizeof(float) + tensors * sizeof(int));
  float* of_chunk = static_cast<float*>(scratch.get());
  const Partials partials{of_chunk, reinterpret_cast<int*>(of_chunk + most_chunks)};
  const unsigned blocks = 1 + (request.per_tensor ? ceil_div(tensors, kFinishWarps) : 0);
  const auto run = [&](auto reduction) {
    reduce(reduction, partials);
    finish_norms<decltype(reduction)>
        <<<blocks, kFinishThreads, 0, context.stream>>>(partials, tensors, request);
    GPU_CHECK(GPU(GetLastError)());
  };
  request.kind == NormKind::kMaxAbs ? run(Largest{}) : run(Squares{});
}

}  // namespace

void list_norm(const std::vector<Span>& tensors, const NormRequest& request,
               const Context& context) {
  int64_t chunks = 0;
  for (const Span& tensor : tensors) chunks += chunk_count(tensor);
  run_norm(tensors.size(), chunks, request, context, [&](auto reduction, Partials partials) {
    using Reduction = decltype(reduction);
    int chunks_before = 0;
    for_each_table<1>({&tensors}, [&](const auto& table, unsigned blocks) {
      reduce_chunks<Reduction><<<blocks, kChunkThreads, 0, context.stream>>>(
          table, request.inv_scale, partials, chunks_before);
      chunks_before += table.chunks;
      partials.end_of_tensor += table.tensors;
    });
  });
}

void segment_norm(const Span& flat, const Offsets& offsets, const NormRequest& request,
                  const Context& context) {
  const auto make_bounds = offsets.on_host ? bounds_from_host : bounds_from_device;
  const Scratch bounds = make_bounds(offsets.data, offsets.segments + 1, flat.numel, context);
  const SegmentTable table{flat, static_cast<const int64_t*>(bounds.get()),
                           static_cast<int>(offsets.segments)};
  const int64_t most_chunks = offsets.segments + chunk_count(flat);
  run_norm(offsets.segments, most_chunks, request, context, [&](auto reduction, Partials partials) {
    if (offsets.segments == 0) return;
    reduce_chunks<decltype(reduction)>
        <<<blocks_for_chunks(most_chunks), kChunkThreads, 0, context.stream>>>(
            table, request.inv_scale, partials, 0);
  });
}

}  // namespace fused_wgrad
