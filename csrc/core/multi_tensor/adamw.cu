// AdamW in two launches. The first counts the step for each parameter. In the second, a block takes
// one chunk: it unscales and clips the gradient as it reads it, and writes the moments, the weight
// and the rest of its master. If the norm is not finite, both return at once. The codec
// of the moments is a parameter of the kernel.
#include <cmath>

#include "../multi_tensor.h"
#include "moments.cuh"

namespace fused_wgrad {
namespace {

// The table's lists. The first sets the length of a chunk. The last three are for 8-bit moments,
// and two of those hold a number in place of an address.
enum List { kAverage, kAverageSquare, kGradient, kWeight, kRest, kStep, kFp32Lists };
enum BlockList { kScales = kFp32Lists, kRowLength, kFirstBlock, kInt8Lists };

// The request's betas, in the forms that lose least in fp32.
struct Decay {
  float beta, one_minus_beta, log_beta;

  explicit Decay(double value)
      : beta(value), one_minus_beta(1 - value), log_beta(std::log(value)) {}

  __device__ float bias_correction(float step) const { return -expm1f(step * log_beta); }
};

__device__ bool is_skipped(const GradientScaling& scaling) {
  return scaling.norm != nullptr && !isfinite(*scaling.norm);
}

__device__ float gradient_factor(const GradientScaling& scaling) {
  const float unscale = scaling.inv_scale ? *scaling.inv_scale : 1.0f;
  if (isinf(scaling.max_norm)) return unscale;
  const float clip = scaling.max_norm / (*scaling.norm + 1e-6f);
  return clip >= 1.0f ? unscale : clip * unscale;
}

// One element's update. Each rounding is spelled out, so that packs and single elements agree.
struct Rule {
  Decay first, second;
  float gradient_factor, weight_factor, step_size, inv_root_correction, eps;

  template <typename Codec>
  __device__ float apply(float master, float gradient, float& average, float& square) const {
    gradient = rounded_product(gradient, gradient_factor);
    const float change = gradient - average;
    average = first.beta > 0.5f ? fmaf(first.one_minus_beta, change, average)
                                : fmaf(-first.beta, change, gradient);
    square = fmaf(second.one_minus_beta * gradient, gradient, second.beta * square);
    const float direction =
        Codec::quotient(average, fmaf(Codec::root(square), inv_root_correction, eps));
    return fmaf(-step_size, direction, master * weight_factor);
  }
};

template <typename Codec, typename Weight, typename Gradient>
struct Update {
  static constexpr bool kHasMaster = !std::is_same_v<Weight, float>;
  using Master = std::conditional_t<std::is_same_v<Weight, gpu::BFloat16>,
                                    typename Codec::Remainder, MasterCopy<Weight>>;
  using Rest = typename Master::Rest;

  template <int kSize>
  struct Loaded {
    typename Codec::template Stored<kSize> moments;
    Pack<Gradient, kSize> gradient;
    Pack<Weight, kSize> weight;
    Pack<Rest, kSize> rest;
  };

  Codec codec;
  const Gradient* gradients;
  Weight* weights;
  Rest* rests;
  Rule rule;

  __device__ bool is_aligned() const {
    return codec.is_aligned() && start_packs<Codec::kPack>(gradients, weights, rests);
  }

  template <int kSize>
  __device__ Loaded<kSize> load(int index) const {
    const int offset = codec.template offset<kSize>(index);
    Loaded<kSize> loaded{codec.template load<kSize>(index, offset), {}, {}, {}};
    if (kSize == 1 && offset == kPadding) return loaded;
    loaded.gradient.load(gradients + offset);
    loaded.weight.load(weights + offset);
    if constexpr (kHasMaster) loaded.rest.load(rests + offset);
    return loaded;
  }

  template <int kSize>
  __device__ void finish(Loaded<kSize> loaded, int index) const {
    Moments<kSize> moments = codec.decode(loaded.moments);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      Weight& weight = loaded.weight.values[i];
      float master = static_cast<float>(weight);
      if constexpr (kHasMaster) master = Master::join(weight, loaded.rest.values[i]);
      master = rule.apply<Codec>(master, static_cast<float>(loaded.gradient.values[i]),
                                 moments.average.values[i], moments.square.values[i]);
      if constexpr (std::is_same_v<Master, MasterByte>) {
        Master::split(master, codec.master_noise(index + i), weight, loaded.rest.values[i]);
      } else {
        weight = static_cast<Weight>(master);
        loaded.rest.values[i] = Master::rest(weight, master);
      }
    }
    const int offset = codec.template offset<kSize>(index);
    if (kSize > 1 || offset != kPadding) {
      loaded.weight.store(weights + offset);
      if constexpr (kHasMaster) loaded.rest.store(rests + offset);
    }
    codec.store(moments, index, offset);
  }
};

template <typename Table>
__global__ __launch_bounds__(kElementwiseThreads) void count_steps(GPU_TABLE_PARAMETER Table table,
                                                                   GradientScaling scaling) {
  if (is_skipped(scaling)) return;
  for (int tensor = threadIdx.x; tensor < table.tensors; tensor += kElementwiseThreads) {
    *static_cast<float*>(table.data[kStep][tensor]) += 1;
  }
}

struct Settings {
  double lr, weight_decay;
  const float* lr_on_device;
  Decay first, second;
  float eps;
  GradientScaling scaling;
};

template <typename T, typename Table>
__device__ T* address(const Table& table, const Chunk& chunk, int list, int64_t start = 0) {
  return static_cast<T*>(table.data[list][chunk.tensor]) + start;
}

template <typename Codec, typename Table>
__device__ Codec codec_for(const Table& table, const Chunk& chunk, const Rule& rule, float step) {
  if constexpr (std::is_same_v<Codec, Fp32Codec>) {
    return {address<float>(table, chunk, kAverage, chunk.start),
            address<float>(table, chunk, kAverageSquare, chunk.start), chunk.start};
  } else {
    const auto row_length = reinterpret_cast<uintptr_t>(table.data[kRowLength][chunk.tensor]);
    const auto first = reinterpret_cast<uintptr_t>(table.data[kFirstBlock][chunk.tensor]);
    const unsigned row_blocks = ceil_div(row_length, kCodeBlock);
    const int padding = -row_length % kCodeBlock;
    const int64_t block = chunk.start / kCodeBlock, rows = padding ? block / row_blocks : 0;
    const int64_t start = chunk.start - rows * padding;
    const float negligible_root = __fdividef(rule.eps * 0x1p-10f, rule.inv_root_correction);
    return {address<int8_t>(table, chunk, kAverage, start),
            address<uint8_t>(table, chunk, kAverageSquare, start),
            address<uint64_t>(table, chunk, kScales, block),
            start,
            row_blocks,
            static_cast<unsigned>(block - rows * row_blocks),
            padding,
            static_cast<unsigned>((first + block) * kCodeBlock),
            static_cast<unsigned>(step),
            fmaxf(negligible_root * negligible_root, Codec::kLeastSquare)};
  }
}

template <typename Codec, typename Table>
__global__ __launch_bounds__(kElementwiseThreads,
                             Codec::kBlocksPerSm) void adamw_chunks(GPU_TABLE_PARAMETER Table table,
                                                                    Settings settings) {
  static_assert(sizeof(Table) + sizeof(Settings) <= gpu::kMaxParameterBytes);
  if (is_skipped(settings.scaling)) return;
  Chunk chunk = table.find(blockIdx.x);
  chunk.start *= Codec::kTableUnit, chunk.count *= Codec::kTableUnit;
  const float step = *address<float>(table, chunk, kStep);
  const double lr = settings.lr_on_device ? *settings.lr_on_device : settings.lr;
  const Rule rule{settings.first,
                  settings.second,
                  gradient_factor(settings.scaling),
                  static_cast<float>(1 - lr * settings.weight_decay),
                  static_cast<float>(lr) / settings.first.bias_correction(step),
                  1 / sqrtf(settings.second.bias_correction(step)),
                  settings.eps};
  const Codec codec = codec_for<Codec>(table, chunk, rule, step);
  with_type(table.dtype[kWeight][chunk.tensor], [&](auto weight) {
    with_type(table.dtype[kGradient][chunk.tensor], [&](auto gradient) {
      using Work = Update<Codec, decltype(weight), decltype(gradient)>;
      for_each_pack<Codec::kPacksInFlight, Codec::kPack, Codec::kGrain>(
          Work{codec, address<decltype(gradient)>(table, chunk, kGradient, codec.start),
               address<decltype(weight)>(table, chunk, kWeight, codec.start),
               address<typename Work::Rest>(table, chunk, kRest, codec.start), rule},
          chunk.count);
    });
  });
}

// One size of table: a smaller one would save microseconds a step, and the kernel is slow to
// compile.
template <typename Codec, int kLists>
void launch(const TensorLists<kLists>& lists, const Settings& settings, gpu::Stream stream) {
  auto run = [&](const auto& table, unsigned) {
    count_steps<<<1, kElementwiseThreads, 0, stream>>>(table, settings.scaling);
    adamw_chunks<Codec><<<table.chunks, kElementwiseThreads, 0, stream>>>(table, settings);
  };
  for (size_t done = 0; done < lists[0]->size();) {
    done += launch_table<kLists, gpu::kMaxParameterBytes>(lists, done, run);
  }
}

}  // namespace

void adamw(const AdamWTensors& tensors, const AdamWRequest& request, const Context& context) {
  const Settings settings{request.lr,           request.weight_decay, request.lr_on_device,
                          Decay(request.beta1), Decay(request.beta2), request.eps,
                          request.scaling};
  if (tensors.blocks.empty()) {
    return launch<Fp32Codec, kFp32Lists>(
        {&tensors.averages, &tensors.average_squares, &tensors.gradients, &tensors.weights,
         &tensors.rests, &tensors.steps},
        settings, context.stream);
  }
  std::vector<Span> averages, scales, row_lengths, firsts;
  for (const CodeBlocks& blocks : tensors.blocks) {
    const int64_t units = blocks.count * (kCodeBlock / Int8Codec::kTableUnit);
    averages.push_back({tensors.averages[averages.size()].data, units, DType::kFloat32});
    scales.push_back({blocks.scales, 0, {}});
    row_lengths.push_back(
        {reinterpret_cast<void*>(std::max<int64_t>(blocks.row_length, 1)), 0, {}});
    firsts.push_back({reinterpret_cast<void*>(blocks.first), 0, {}});
  }
  launch<Int8Codec, kInt8Lists>(
      {&averages, &tensors.average_squares, &tensors.gradients, &tensors.weights, &tensors.rests,
       &tensors.steps, &scales, &row_lengths, &firsts},
      settings, context.stream);
}

}  // namespace fused_wgrad
