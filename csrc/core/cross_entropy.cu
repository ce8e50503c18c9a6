// Forward gives each token a block, which reads the row once and keeps a running maximum and sum.
// Backward gives each block a stretch of one row, and writes it where it was read.
#undef NDEBUG  // a bad target must be loud in every build
#include "cross_entropy.h"

#include <algorithm>
#include <cassert>
#include <cfloat>
#include <cmath>
#include <type_traits>

#include "numeric.cuh"

namespace fused_wgrad {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kVectorsInFlight = 4;
constexpr int kVectorsInStretch = kThreads * kVectorsInFlight;

// A logit as the softmax sees it, and the slope of that map.
struct Activated {
  float value, slope;
};

template <bool kCapped>
__device__ Activated activate(float logit, float scale, float cap) {
  if constexpr (kCapped) {
    const float squashed = tanhf(logit * (scale / cap));
    return {cap * squashed, scale * (1.0f - squashed * squashed)};
  } else {
    // Never fused with what follows, so that every use sees the same rounding.
    return {__fmul_rn(logit, scale), scale};
  }
}

// What is known of some of a row's values. The maximum is never minus infinity.
struct Summary {
  float maximum, exponentials, total;

  __device__ void raise_maximum(float candidate) {
    const float raised = fmaxf(maximum, candidate);
    exponentials *= __expf(maximum - raised);
    maximum = raised;
  }
};

struct Maximum {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

__device__ Summary merged_in_warp(Summary summary) {
  summary.raise_maximum(warp_reduce(summary.maximum, Maximum{}));
  return {summary.maximum, warp_reduce(summary.exponentials, Sum{}),
          warp_reduce(summary.total, Sum{})};
}

template <typename T>
__device__ T* row_of(const Matrix& logits, int64_t token) {
  return static_cast<T*>(logits.data) + token * logits.row_stride;
}

// How many of a vector's elements are logits, and not padding or past the row.
template <typename T>
__device__ int logits_in_vector(int64_t vector, int64_t classes) {
  const int64_t left = classes - vector * Vector<T>::kSize;
  return left <= 0 ? 0 : left < Vector<T>::kSize ? static_cast<int>(left) : Vector<T>::kSize;
}

template <typename T>
__device__ void load_stretch(const T* row, int64_t first, int64_t classes,
                             uint4 (&loaded)[kVectorsInFlight]) {
#pragma unroll
  for (int i = 0; i < kVectorsInFlight; ++i) {
    const int64_t vector = first + i * kThreads;
    loaded[i] =
        vector * Vector<T>::kSize < classes ? reinterpret_cast<const uint4*>(row)[vector] : uint4{};
  }
}

template <typename T, bool kCapped>
__global__ __launch_bounds__(kThreads) void token_losses(CrossEntropyProblem problem,
                                                         float* losses) {
  constexpr int kSize = Vector<T>::kSize;
  constexpr Summary kNothing{-FLT_MAX, 0.0f, 0.0f};
  const int64_t token = blockIdx.x, classes = problem.logits.columns;
  const int64_t target = problem.targets[token];
  float* normalizers = problem.normalizers + 2 * token;
  const bool ignored = target == problem.ignore_index;
  if (ignored || target < 0 || target >= classes) {
    if (threadIdx.x == 0) {
      assert(ignored && "linear_cross_entropy: a target is out of bounds");
      losses[token] = normalizers[0] = normalizers[1] = ignored ? 0.0f : NAN;
    }
    return;
  }

  const T* row = row_of<T>(problem.logits, token);
  const auto value_of = [&](T logit) {
    return activate<kCapped>(static_cast<float>(logit), problem.scale, problem.cap).value;
  };
  Summary summary = kNothing;
  for (int64_t first = threadIdx.x; first * kSize < classes; first += kVectorsInStretch) {
    uint4 loaded[kVectorsInFlight];
    load_stretch(row, first, classes, loaded);
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const Vector<T> vector = unpack<T>(loaded[i]);
      const int count = logits_in_vector<T>(first + i * kThreads, classes);
      float values[kSize], largest = -FLT_MAX, exponentials = 0.0f, total = 0.0f;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        values[j] = j < count ? value_of(vector.values[j]) : -INFINITY;
        total += j < count ? values[j] : 0.0f;
        largest = fmaxf(largest, values[j]);
      }
      summary.raise_maximum(largest);
#pragma unroll
      for (int j = 0; j < kSize; ++j) exponentials += __expf(values[j] - summary.maximum);
      summary.exponentials += exponentials;
      summary.total += total;
    }
  }

  __shared__ Summary of_warp[kWarps];
  summary = merged_in_warp(summary);
  if (lane_index() == 0) of_warp[warp_index()] = summary;
  __syncthreads();
  summary = kNothing;
  if (lane_index() < kWarps) summary = of_warp[lane_index()];
  summary = merged_in_warp(summary);
  if (threadIdx.x != 0) return;

  const float log_sum = logf(summary.exponentials), smoothing = problem.label_smoothing;
  float loss = (summary.maximum - value_of(row[target])) + log_sum;
  if (smoothing > 0.0f) {
    const float of_any_class = (summary.maximum - summary.total / classes) + log_sum;
    loss = (1.0f - smoothing) * loss + smoothing * of_any_class;
  }
  losses[token] = loss;
  normalizers[0] = summary.maximum;
  normalizers[1] = log_sum;
}

template <typename T, bool kCapped>
__global__ __launch_bounds__(kThreads) void logit_gradients(CrossEntropyProblem problem,
                                                            const float* grad_losses,
                                                            int64_t stride, unsigned stretches) {
  constexpr int kSize = Vector<T>::kSize;
  const int64_t token = blockIdx.x / stretches, classes = problem.logits.columns;
  const int64_t first = int64_t{blockIdx.x % stretches} * kVectorsInStretch + threadIdx.x;
  T* row = row_of<T>(problem.logits, token);
  uint4 loaded[kVectorsInFlight];
  load_stretch(row, first, classes, loaded);

  const int64_t target = problem.targets[token];
  const bool ignored = target == problem.ignore_index;
  const float maximum = problem.normalizers[2 * token];
  const float log_sum = problem.normalizers[2 * token + 1];
  const float grad_loss = grad_losses[token * stride];
  const float of_any_class = problem.label_smoothing / classes;
  const float of_target = 1.0f - problem.label_smoothing + of_any_class;
#pragma unroll
  for (int i = 0; i < kVectorsInFlight; ++i) {
    const int64_t index = first + i * kThreads;
    if (index * kSize >= classes) break;
    const int target_place = target / kSize == index ? static_cast<int>(target % kSize) : -1;
    Vector<T> vector = unpack<T>(loaded[i]);
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const Activated logit =
          activate<kCapped>(static_cast<float>(vector.values[j]), problem.scale, problem.cap);
      const float probability = __expf((logit.value - maximum) - log_sum);
      const float wanted = j == target_place ? of_target : of_any_class;
      vector.values[j] = static_cast<T>((probability - wanted) * (logit.slope * grad_loss));
    }
    // With every token ignored, a mean's grad_loss is infinite.
    reinterpret_cast<uint4*>(row)[index] = ignored ? uint4{} : pack(vector);
  }
}

// Calls `launch(element, capped, part, first_token)` on runs of tokens that one grid can hold.
template <typename Launch>
void for_each_grid(const CrossEntropyProblem& problem, int64_t blocks_per_token, Launch launch) {
  constexpr int64_t kMostBlocks = INT32_MAX / kThreads;  // HIP counts a grid's threads in 32 bits
  const int64_t step = std::max<int64_t>(kMostBlocks / blocks_per_token, 1);
  for (int64_t first = 0; first < problem.logits.rows; first += step) {
    CrossEntropyProblem part = problem;
    part.logits = problem.logits.row_range(first, std::min(step, problem.logits.rows - first));
    part.targets += first;
    part.normalizers += 2 * first;
    const auto with_element = [&](auto element) {
      if (problem.cap != 0.0f) return launch(element, std::true_type{}, part, first);
      return launch(element, std::false_type{}, part, first);
    };
    if (problem.logits.dtype == DType::kFloat32) with_element(float{});
    if (problem.logits.dtype == DType::kFloat16) with_element(__half{});
    if (problem.logits.dtype == DType::kBFloat16) with_element(gpu::BFloat16{});
    GPU_CHECK(GPU(GetLastError)());
  }
}

}  // namespace

void cross_entropy(const CrossEntropyProblem& problem, float* losses, const Context& context) {
  for_each_grid(problem, 1, [&](auto element, auto capped, const auto& part, int64_t first) {
    const unsigned blocks = part.logits.rows;
    token_losses<decltype(element), decltype(capped)::value>
        <<<blocks, kThreads, 0, context.stream>>>(part, losses + first);
  });
}

void cross_entropy_backward(const CrossEntropyProblem& problem, const float* grad_losses,
                            int64_t stride, const Context& context) {
  const int64_t row_bytes = problem.logits.columns * size_of(problem.logits.dtype);
  const unsigned stretches = ceil_div(row_bytes, kVectorsInStretch * kVectorBytes);
  const auto launch = [&](auto element, auto capped, const auto& part, int64_t first) {
    const unsigned blocks = part.logits.rows * stretches;
    logit_gradients<decltype(element), decltype(capped)::value>
        <<<blocks, kThreads, 0, context.stream>>>(part, grad_losses + first * stride, stride,
                                                  stretches);
  };
  for_each_grid(problem, stretches, launch);
}

}  // namespace fused_wgrad
