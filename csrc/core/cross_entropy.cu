// Forward gives each token a block, which reads the row once and keeps a running maximum and sum.
// Backward gives each block a stretch of one row, which it reads once and writes once.
// Rows may start at any address: see Row.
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

__device__ void fail_on_bad_target() {
#ifdef FUSED_WGRAD_ROCM
  __builtin_trap();  // assert needs hostcall, which fails every launch without PCIe atomics
#else
  assert(false && "cross-entropy: a target is out of bounds");
#endif
}

// A logit as the softmax sees it, and the slope of that map.
struct Activated {
  float value, slope;
};

template <bool kCapped>
__device__ Activated activate(float logit, float scale, float cap) {
  if constexpr (kCapped) {
    const float squashed = tanhf(logit * (scale / cap));
    return {rounded_product(cap, squashed), scale * (1.0f - squashed * squashed)};
  } else {
    return {rounded_product(logit, scale), scale};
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

// A token's logits: aligned vectors, and the few scalars before and after them.
template <typename T>
struct Row {
  static constexpr int kSize = Vector<T>::kSize;
  const T* data;
  int head;  // the scalars before the first vector
  int64_t vectors;

  __device__ Row(const Matrix& logits, int64_t token) : data(row_of<T>(logits, token)) {
    const int misalignment = reinterpret_cast<uintptr_t>(data) % kVectorBytes / sizeof(T);
    head = (kSize - misalignment) % kSize;
    vectors = logits.columns > head ? (logits.columns - head) / kSize : 0;
  }

  // The class of the i-th scalar. It is past the row if there are not so many.
  __device__ int64_t class_of_scalar(int i) const { return i < head ? i : i + vectors * kSize; }

  __device__ void load_stretch(int64_t first, uint4 (&loaded)[kVectorsInFlight]) const {
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int64_t index = first + i * kThreads;
      loaded[i] = index < vectors ? reinterpret_cast<const uint4*>(data + head)[index] : uint4{};
    }
  }
};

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
      if (!ignored) fail_on_bad_target();
      losses[token] = normalizers[0] = normalizers[1] = ignored ? 0.0f : NAN;
    }
    return;
  }

  const Row<T> row(problem.logits, token);
  const auto value_of = [&](T logit) {
    return activate<kCapped>(static_cast<float>(logit), problem.scale, problem.cap).value;
  };
  Summary summary = kNothing;
  if (const int64_t column = row.class_of_scalar(threadIdx.x); column < classes) {
    summary.total = value_of(row.data[column]);
    summary.raise_maximum(summary.total);
    summary.exponentials = __expf(summary.total - summary.maximum);
  }
  for (int64_t first = threadIdx.x; first < row.vectors; first += kVectorsInStretch) {
    uint4 loaded[kVectorsInFlight];
    row.load_stretch(first, loaded);
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      if (first + i * kThreads >= row.vectors) break;
      const Vector<T> vector = unpack<T>(loaded[i]);
      float values[kSize], largest = -FLT_MAX, exponentials = 0.0f, total = 0.0f;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        values[j] = value_of(vector.values[j]);
        total += values[j];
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
  float loss = (summary.maximum - value_of(row.data[target])) + log_sum;
  if (smoothing > 0.0f) {
    const float of_any_class = (summary.maximum - summary.total / classes) + log_sum;
    loss = (1.0f - smoothing) * loss + smoothing * of_any_class;
  }
  losses[token] = loss;
  normalizers[0] = summary.maximum;
  normalizers[1] = log_sum;
}

// One block.
__global__ __launch_bounds__(kThreads) void mean_of_losses(MeanLossProblem problem) {
  double total = 0, count = 0;
#pragma unroll 8
  for (int64_t token = threadIdx.x; token < problem.tokens; token += kThreads) {
    total += problem.losses[token];
    count += problem.targets[token] != problem.ignore_index;
  }
  total = block_reduce(total, Sum{});
  __syncthreads();  // the second reduction reuses the first's shared memory
  count = block_reduce(count, Sum{});
  if (threadIdx.x != 0) return;
  *problem.mean = static_cast<float>(total / count);
  *problem.count = static_cast<float>(count);
}

template <typename T, bool kCapped>
__global__ __launch_bounds__(kThreads) void logit_gradients(CrossEntropyProblem problem,
                                                            LossGradients gradients,
                                                            unsigned stretches) {
  constexpr int kSize = Vector<T>::kSize;
  const int64_t token = blockIdx.x / stretches, classes = problem.logits.columns;
  const unsigned stretch = blockIdx.x % stretches;
  const int64_t first = int64_t{stretch} * kVectorsInStretch + threadIdx.x;
  const Row<T> row(problem.logits, token);
  uint4 loaded[kVectorsInFlight];
  row.load_stretch(first, loaded);

  const int64_t target = problem.targets[token];
  const bool ignored = target == problem.ignore_index;
  const float maximum = problem.normalizers[2 * token];
  const float log_sum = problem.normalizers[2 * token + 1];
  float grad_loss = gradients.losses[token * gradients.stride];
  if (gradients.count != nullptr) grad_loss /= *gradients.count;
  const float of_any_class = problem.label_smoothing / classes;
  const float of_target = 1.0f - problem.label_smoothing + of_any_class;
  const auto gradient_of = [&](T raw, bool is_target) {
    const Activated logit = activate<kCapped>(static_cast<float>(raw), problem.scale, problem.cap);
    const float probability = __expf((logit.value - maximum) - log_sum);
    const float wanted = is_target ? of_target : of_any_class;
    // Not a product with zero: with every token ignored, a mean's grad_loss is infinite.
    return static_cast<T>(ignored ? 0.0f : (probability - wanted) * (logit.slope * grad_loss));
  };

  T* out = row_of<T>(gradients.logits, token);
  // Only the gradient of a view can be aligned otherwise than the logits.
  const bool is_aligned = reinterpret_cast<uintptr_t>(out + row.head) % kVectorBytes == 0;
#pragma unroll
  for (int i = 0; i < kVectorsInFlight; ++i) {
    const int64_t index = first + i * kThreads, column = row.head + index * kSize;
    if (index >= row.vectors) break;
    const bool has_target = column <= target && target < column + kSize;
    const int target_place = has_target ? static_cast<int>(target - column) : -1;
    Vector<T> vector = unpack<T>(loaded[i]);
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      vector.values[j] = gradient_of(vector.values[j], j == target_place);
    }
    if (is_aligned) {
      reinterpret_cast<uint4*>(out + row.head)[index] = pack(vector);
    } else {
#pragma unroll
      for (int j = 0; j < kSize; ++j) out[column + j] = vector.values[j];
    }
  }
  if (const int64_t column = row.class_of_scalar(threadIdx.x); stretch == 0 && column < classes) {
    out[column] = gradient_of(row.data[column], column == target);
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

void mean_loss(const MeanLossProblem& problem, const Context& context) {
  mean_of_losses<<<1, kThreads, 0, context.stream>>>(problem);
  GPU_CHECK(GPU(GetLastError)());
}

void cross_entropy_backward(const CrossEntropyProblem& problem, const LossGradients& gradients,
                            const Context& context) {
  const int64_t row_bytes = problem.logits.columns * size_of(problem.logits.dtype);
  const unsigned stretches = ceil_div(row_bytes, kVectorsInStretch * kVectorBytes);
  const auto launch = [&](auto element, auto capped, const auto& part, int64_t first) {
    const unsigned blocks = part.logits.rows * stretches;
    LossGradients of_part = gradients;
    of_part.losses += first * gradients.stride;
    of_part.logits = gradients.logits.row_range(first, part.logits.rows);
    logit_gradients<decltype(element), decltype(capped)::value>
        <<<blocks, kThreads, 0, context.stream>>>(part, of_part, stretches);
  };
  for_each_grid(problem, stretches, launch);
}

}  // namespace fused_wgrad
