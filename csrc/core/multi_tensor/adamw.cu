// AdamW in two launches. The first counts the step for each parameter. In the second, a block takes
// one chunk: it unscales and clips the gradient as it reads it, and writes the moments, the weight
// and the rest of its master. If the norm is not finite, both return at once.
#include <cmath>

#include "../multi_tensor.h"
#include "elementwise.cuh"
#include "master.cuh"

namespace fused_wgrad {
namespace {

// The table's lists. The first is fp32, which sets the length of a chunk.
enum List { kAverage, kAverageSquare, kGradient, kWeight, kRest, kStep, kLists };

// For each thread, from each list: a block starts all of its chunk's loads at once.
constexpr int kPacksInFlight = 4;
constexpr int kBlocksPerSm = gpu::least_blocks_per_sm(2);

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

// A GPU's root and division take a slow path for zeros and tiny numbers. Those are the moments of
// unused experts and embedding rows, so the two are given other operands there.
constexpr float kTiny = 0x1p-80f;

__device__ float root(float square) {
  const bool is_tiny = square < kTiny;
  const float scaled = is_tiny ? fmaxf(square * 0x1p100f, kTiny) : square;
  return sqrtf(scaled) * (square == 0 ? 0.0f : is_tiny ? 0x1p-50f : 1.0f);
}

__device__ float quotient(float dividend, float divisor) {
  const bool is_tiny = fabsf(dividend) < kTiny;
  return (is_tiny ? 0x1p-40f : dividend) / divisor * (is_tiny ? dividend * 0x1p40f : 1.0f);
}

// One element's update. Each rounding is spelled out, so that packs and single elements agree.
struct Rule {
  Decay first, second;
  float gradient_factor, weight_factor, step_size, inv_root_correction, eps;

  __device__ float operator()(float master, float gradient, float& average, float& square) const {
    gradient = rounded_product(gradient, gradient_factor);
    const float change = gradient - average;
    average = first.beta > 0.5f ? fmaf(first.one_minus_beta, change, average)
                                : fmaf(-first.beta, change, gradient);
    square = fmaf(second.one_minus_beta * gradient, gradient, second.beta * square);
    const float direction = quotient(average, fmaf(root(square), inv_root_correction, eps));
    return fmaf(-step_size, direction, master * weight_factor);
  }
};

template <typename Weight, typename Gradient>
struct Update {
  static constexpr bool kHasMaster = !std::is_same_v<Weight, float>;
  using Master = std::conditional_t<std::is_same_v<Weight, gpu::BFloat16>, MasterRemainder,
                                    MasterCopy<Weight>>;
  using Rest = typename Master::Rest;

  template <int kSize>
  struct Loaded {
    Pack<float, kSize> average, square;
    Pack<Gradient, kSize> gradient;
    Pack<Weight, kSize> weight;
    Pack<Rest, kSize> rest;
  };

  float *averages, *squares;
  const Gradient* gradients;
  Weight* weights;
  Rest* rests;
  Rule rule;

  __device__ bool is_aligned() const {
    return start_packs(averages, squares, gradients, weights, rests);
  }

  template <int kSize>
  __device__ Loaded<kSize> load(int index) const {
    Loaded<kSize> loaded{};
    loaded.average.load(averages + index);
    loaded.square.load(squares + index);
    loaded.gradient.load(gradients + index);
    loaded.weight.load(weights + index);
    if constexpr (kHasMaster) loaded.rest.load(rests + index);
    return loaded;
  }

  template <int kSize>
  __device__ void finish(Loaded<kSize> loaded, int index) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      Weight& weight = loaded.weight.values[i];
      float master = static_cast<float>(weight);
      if constexpr (kHasMaster) master = Master::join(weight, loaded.rest.values[i]);
      master = rule(master, static_cast<float>(loaded.gradient.values[i]), loaded.average.values[i],
                    loaded.square.values[i]);
      weight = static_cast<Weight>(master);
      loaded.rest.values[i] = Master::rest(weight, master);
    }
    loaded.average.store(averages + index);
    loaded.square.store(squares + index);
    loaded.weight.store(weights + index);
    if constexpr (kHasMaster) loaded.rest.store(rests + index);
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

template <typename Table>
__global__ __launch_bounds__(kElementwiseThreads,
                             kBlocksPerSm) void adamw_chunks(GPU_TABLE_PARAMETER Table table,
                                                             Settings settings) {
  static_assert(sizeof(Table) + sizeof(Settings) <= gpu::kMaxParameterBytes);
  if (is_skipped(settings.scaling)) return;
  const Chunk chunk = table.find(blockIdx.x);
  const float step = *static_cast<const float*>(table.data[kStep][chunk.tensor]);
  const double lr = settings.lr_on_device ? *settings.lr_on_device : settings.lr;
  const Rule rule{settings.first,
                  settings.second,
                  gradient_factor(settings.scaling),
                  static_cast<float>(1 - lr * settings.weight_decay),
                  static_cast<float>(lr) / settings.first.bias_correction(step),
                  1 / sqrtf(settings.second.bias_correction(step)),
                  settings.eps};
  const Span weights = table.span(chunk, kWeight), gradients = table.span(chunk, kGradient);
  with_type(weights.dtype, [&](auto weight) {
    with_type(gradients.dtype, [&](auto gradient) {
      using Work = Update<decltype(weight), decltype(gradient)>;
      for_each_pack<kPacksInFlight>(
          Work{static_cast<float*>(table.span(chunk, kAverage).data),
               static_cast<float*>(table.span(chunk, kAverageSquare).data),
               static_cast<const decltype(gradient)*>(gradients.data),
               static_cast<decltype(weight)*>(weights.data),
               static_cast<typename Work::Rest*>(table.span(chunk, kRest).data), rule},
          chunk.count);
    });
  });
}

}  // namespace

void adamw(const AdamWTensors& tensors, const AdamWRequest& request, const Context& context) {
  const Settings settings{request.lr,           request.weight_decay, request.lr_on_device,
                          Decay(request.beta1), Decay(request.beta2), request.eps,
                          request.scaling};
  const TensorLists<kLists> lists{&tensors.averages, &tensors.average_squares, &tensors.gradients,
                                  &tensors.weights,  &tensors.rests,           &tensors.steps};
  for_each_table<kLists>(lists, [&](const auto& table, unsigned) {
    count_steps<<<1, kElementwiseThreads, 0, context.stream>>>(table, request.scaling);
    adamw_chunks<<<table.chunks, kElementwiseThreads, 0, context.stream>>>(table, settings);
  });
}

}  // namespace fused_wgrad
