#include "staging.h"

#include <algorithm>
#include <vector>

#include "blaslt/whole_grains.h"
#include "numeric.cuh"

namespace fused_wgrad {
namespace {

// Below this, the extra launches cost more than the slow kernels do.
constexpr double kLeastFlopsToAlign = 1e9;
constexpr int64_t kPaddedColumns = 8;
constexpr int64_t kPanelGrain = 256;  // a multiple of every GEMM tile's sides
constexpr int64_t kCacheLineBytes = 128;
constexpr int kThreads = 256;

// Kernels walk rows along y and columns along x, with short rows stacked in a block.
struct Launch {
  dim3 grid, block;

  Launch(int64_t rows, int64_t threads_per_row) {
    constexpr int64_t kMostBlocksInY = 65535;
    unsigned width = kWarpSize;
    while (width < kThreads && threads_per_row >= 8 * width) width *= 2;
    block = dim3(width, kThreads / width);
    grid =
        dim3(ceil_div(threads_per_row, width), std::min(ceil_div(rows, block.y), kMostBlocksInY));
  }
};

// Each thread writes one vector. Rows and columns past the source's last become zero.
template <typename Bits>
__global__ __launch_bounds__(kThreads) void copy_to_aligned(Matrix source, Matrix aligned) {
  constexpr int kSize = Vector<Bits>::kSize;
  const int64_t column = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kSize;
  if (column >= aligned.columns) return;
  for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < aligned.rows;
       row += gridDim.y * blockDim.y) {
    const Bits* from = static_cast<const Bits*>(source.data) + row * source.row_stride;
    Vector<Bits> vector;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const bool is_inside = row < source.rows && column + i < source.columns;
      vector.values[i] = is_inside ? from[(column + i) * source.column_stride] : 0;
    }
    Bits* to = static_cast<Bits*>(aligned.data) + row * aligned.row_stride + column;
    *reinterpret_cast<uint4*>(to) = pack(vector);
  }
}

constexpr int kAddsPerThread = 4;

__global__ __launch_bounds__(kThreads) void add_product(Matrix product, Matrix main_grad,
                                                        bool overwrite) {
  const int64_t first = int64_t{blockIdx.x} * blockDim.x * kAddsPerThread + threadIdx.x;
  with_type(main_grad.dtype, [&](auto element) {
    using T = decltype(element);
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < main_grad.rows;
         row += gridDim.y * blockDim.y) {
      const float* from = static_cast<const float*>(product.data) + row * product.row_stride;
      T* to = static_cast<T*>(main_grad.data) + row * main_grad.row_stride;
      float sums[kAddsPerThread] = {};
#pragma unroll
      for (int i = 0; i < kAddsPerThread; ++i) {
        const int64_t column = first + i * blockDim.x;
        if (column >= main_grad.columns) continue;
        sums[i] = from[column];
        if (!overwrite) sums[i] += static_cast<float>(to[column * main_grad.column_stride]);
      }
#pragma unroll
      for (int i = 0; i < kAddsPerThread; ++i) {
        const int64_t column = first + i * blockDim.x;
        if (column < main_grad.columns)
          to[column * main_grad.column_stride] = static_cast<T>(sums[i]);
      }
    }
  });
}

// The same for rows of whole, aligned vectors, with a thread for each vector.
__global__ __launch_bounds__(kThreads) void add_product_by_vectors(Matrix product, Matrix main_grad,
                                                                   bool overwrite) {
  with_type(main_grad.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kSize = Vector<T>::kSize, kFloats = Vector<float>::kSize;
    const int64_t column = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kSize;
    if (column >= main_grad.columns) return;
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < main_grad.rows;
         row += gridDim.y * blockDim.y) {
      const auto* from = reinterpret_cast<const uint4*>(static_cast<const float*>(product.data) +
                                                        row * product.row_stride + column);
      auto* to = reinterpret_cast<uint4*>(static_cast<T*>(main_grad.data) +
                                          row * main_grad.row_stride + column);
      Vector<T> vector = unpack<T>(overwrite ? uint4{} : *to);
#pragma unroll
      for (int first = 0; first < kSize; first += kFloats) {
        const Vector<float> sums = unpack<float>(from[first / kFloats]);
#pragma unroll
        for (int i = 0; i < kFloats; ++i) {
          T& value = vector.values[first + i];
          value = static_cast<T>(sums.values[i] + static_cast<float>(value));
        }
      }
      *to = pack(vector);
    }
  });
}

void unstage_product(const Matrix& product, const Matrix& main_grad, bool overwrite,
                     gpu::Stream stream) {
  const int64_t in_vector = kVectorBytes / size_of(main_grad.dtype);
  if (main_grad.has_aligned_rows() && main_grad.columns % in_vector == 0) {
    const Launch launch(main_grad.rows, main_grad.columns / in_vector);
    add_product_by_vectors<<<launch.grid, launch.block, 0, stream>>>(product, main_grad, overwrite);
  } else {
    const Launch launch(main_grad.rows, ceil_div(main_grad.columns, kAddsPerThread));
    add_product<<<launch.grid, launch.block, 0, stream>>>(product, main_grad, overwrite);
  }
  GPU_CHECK(GPU(GetLastError)());
}

struct Staged {
  bool input, grad_output, main_grad;

  explicit Staged(const WgradProblem& problem) {
    const bool uses_tensor_cores = problem.input.dtype != DType::kFloat32 || problem.allow_tf32;
    const bool align =
        !gpu::kLtHeedsAlignment || (uses_tensor_cores && problem.flops() >= kLeastFlopsToAlign);
    const auto fits = [&](const Matrix& m) {
      return align ? m.has_aligned_rows() : m.is_row_major();
    };
    input = !fits(problem.input) && !fits(problem.input.transposed());
    grad_output = !fits(problem.grad_output) && !fits(problem.grad_output.transposed());
    // To add into 16 bits, some of cuBLASLt's kernels round the product first, and then the sum.
    const bool rounds_twice = problem.main_grad.dtype != DType::kFloat32 &&
                              (!problem.overwrite || WholeGrains::takes_two_calls(problem) ||
                               (is_ragged(problem.tokens()) && (input || grad_output)));
    main_grad = rounds_twice || !fits(problem.main_grad);
  }
};

// The width of equal panels that cover `features`, where one feature takes `bytes` of scratch.
int64_t panel_width(int64_t features, int64_t bytes) {
  if (features * bytes <= kMostStagingBytes) return features;
  const int64_t fitting = std::max(kMostStagingBytes / bytes, kPaddedColumns);
  const int64_t grain = fitting >= kPanelGrain ? kPanelGrain : kPaddedColumns;
  const int64_t panels = ceil_div(features, fitting / grain * grain);
  return round_up(ceil_div(features, panels), grain);
}

// Scratch for the largest panel of one matrix.
class Stage {
 public:
  Stage(bool used, DType dtype, int64_t rows, int64_t columns, const Context& context)
      : dtype_(dtype) {
    const int64_t line = kCacheLineBytes / size_of(dtype);
    row_stride_ = round_up(columns, columns > line ? line : kPaddedColumns);
    if (used) memory_ = context.allocate(rows * row_stride_ * size_of(dtype));
  }

  Matrix view(int64_t rows, int64_t columns) const {
    return {memory_.get(), dtype_, rows, columns, row_stride_, 1};
  }

 private:
  DType dtype_;
  int64_t row_stride_;
  Scratch memory_;
};

struct Panel {
  WgradProblem source;   // views of the caller's matrices
  WgradProblem aligned;  // what the GEMM gets
};

}  // namespace

void copy_and_pad(const Matrix& source, const Matrix& aligned, gpu::Stream stream) {
  const Launch launch(aligned.rows,
                      ceil_div(aligned.columns * size_of(source.dtype), kVectorBytes));
  if (source.dtype == DType::kFloat32) {
    copy_to_aligned<uint32_t><<<launch.grid, launch.block, 0, stream>>>(source, aligned);
  } else {
    copy_to_aligned<uint16_t><<<launch.grid, launch.block, 0, stream>>>(source, aligned);
  }
  GPU_CHECK(GPU(GetLastError)());
}

bool needs_staging(const WgradProblem& problem) {
  const Staged staged(problem);
  return staged.input || staged.grad_output || staged.main_grad;
}

bool run_staged(const WgradProblem& problem,
                const std::function<bool(const WgradProblem&)>& supports,
                const std::function<bool(const WgradProblem&)>& run, const Context& context) {
  const Staged staged(problem);
  const DType dtype = problem.input.dtype;
  const int64_t tokens = problem.tokens(), column_bytes = tokens * size_of(dtype);
  const int64_t in_width = panel_width(
      problem.in_features(), std::max<int64_t>(staged.input ? column_bytes : 0,
                                               staged.main_grad ? kPanelGrain * sizeof(float) : 0));
  const int64_t out_width = panel_width(
      problem.out_features(), std::max<int64_t>(staged.grad_output ? column_bytes : 0,
                                                staged.main_grad ? in_width * sizeof(float) : 0));
  const Stage input(staged.input, dtype, tokens, in_width, context);
  const Stage grad_output(staged.grad_output, dtype, tokens, out_width, context);
  const Stage product(staged.main_grad, DType::kFloat32, out_width, in_width, context);

  std::vector<Panel> panels;
  for (int64_t in = 0; in < problem.in_features(); in += in_width) {
    for (int64_t out = 0; out < problem.out_features(); out += out_width) {
      const int64_t columns = std::min(in_width, problem.in_features() - in);
      const int64_t rows = std::min(out_width, problem.out_features() - out);
      WgradProblem source = problem;
      source.input = problem.input.column_range(in, columns);
      source.grad_output = problem.grad_output.column_range(out, rows);
      source.main_grad = problem.main_grad.row_range(out, rows).column_range(in, columns);

      // Where both sides of in_features are scratch, the GEMM can have an even size too.
      const int64_t padded =
          staged.input && staged.main_grad ? round_up(columns, kPaddedColumns) : columns;
      WgradProblem aligned = source;
      if (staged.input) aligned.input = input.view(tokens, padded);
      if (staged.grad_output) aligned.grad_output = grad_output.view(tokens, rows);
      if (staged.main_grad) aligned.main_grad = product.view(rows, padded);
      aligned.overwrite |= staged.main_grad;
      if (!supports(aligned)) return false;
      panels.push_back({source, aligned});
    }
  }

  const size_t panels_per_input = ceil_div(problem.out_features(), out_width);
  for (size_t i = 0; i < panels.size(); ++i) {
    const auto& [source, aligned] = panels[i];
    if (staged.input && i % panels_per_input == 0) {
      copy_and_pad(source.input, aligned.input, context.stream);
    }
    if (staged.grad_output && (i == 0 || panels_per_input > 1)) {
      copy_and_pad(source.grad_output, aligned.grad_output, context.stream);
    }
    if (!run(aligned)) {
      if (i == 0) return false;
      throw std::runtime_error(
          "the GEMM library refused a panel that it had accepted: main_grad is partly updated");
    }
    if (staged.main_grad) {
      unstage_product(aligned.main_grad, source.main_grad, problem.overwrite, context.stream);
    }
  }
  return true;
}

}  // namespace fused_wgrad
