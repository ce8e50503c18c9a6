// Equal places lie side by side, in runs. The block at a run's start adds it to the table, so no
// two blocks write the same element. A frequent token's run would keep that block for long, so the
// list is cut into pieces, and a first kernel sums whatever runs on into each piece.
#include "rows.h"

#include <algorithm>

#include "numeric.cuh"

namespace fused_wgrad {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kColumnsInThread = 8;
constexpr int kColumnsInBlock = kThreads * kColumnsInThread;
constexpr int kPiece = 32;
constexpr int64_t kMostBlocks = 65535;  // along either side of a grid

// This thread's columns of one row. They are kThreads apart, so that a warp's reads are adjacent.
struct Columns {
  int64_t first;
  float sums[kColumnsInThread];

  template <typename T>
  __device__ void add(const Matrix& matrix, int64_t row) {
    const T* start = static_cast<const T*>(matrix.data) + row * matrix.row_stride;
#pragma unroll
    for (int i = 0; i < kColumnsInThread; ++i) {
      const int64_t column = first + i * kThreads;
      sums[i] +=
          column < matrix.columns ? static_cast<float>(start[column * matrix.column_stride]) : 0.0f;
    }
  }

  template <typename T>
  __device__ void store(const Matrix& matrix, int64_t row) const {
    T* start = static_cast<T*>(matrix.data) + row * matrix.row_stride;
#pragma unroll
    for (int i = 0; i < kColumnsInThread; ++i) {
      const int64_t column = first + i * kThreads;
      if (column < matrix.columns) start[column * matrix.column_stride] = static_cast<T>(sums[i]);
    }
  }
};

// Calls `body(item, columns)`, with zero sums, for this block's share of `count` rows of `width`.
template <typename Body>
__device__ void for_each_share(int64_t count, int64_t width, Body body) {
  for (int64_t item = blockIdx.x; item < count; item += gridDim.x) {
    for (int64_t first = int64_t{blockIdx.y} * kColumnsInBlock + threadIdx.x; first < width;
         first += int64_t{gridDim.y} * kColumnsInBlock) {
      body(item, Columns{first, {}});
    }
  }
}

dim3 grid_for(int64_t count, int64_t width) {
  return dim3(std::min(count, kMostBlocks),
              std::min(ceil_div(width, kColumnsInBlock), kMostBlocks));
}

__device__ bool is_wanted(const RowSums& problem, int64_t place) {
  return place >= 0 && place < problem.table.rows && place != problem.skipped_place;
}

// Adds the rows from `position` to the end of its run or of its piece, and returns that end.
__device__ int64_t add_within_piece(const RowSums& problem, int64_t position, Columns& columns) {
  const int64_t place = problem.places[position], next_piece = (position / kPiece + 1) * kPiece;
  const int64_t limit = next_piece < problem.rows.rows ? next_piece : problem.rows.rows;
  int64_t end = position + 1;
  while (end < limit && problem.places[end] == place) ++end;
  with_type(problem.rows.dtype, [&](auto element) {
#pragma unroll 4
    for (int64_t i = position; i < end; ++i) {
      columns.add<decltype(element)>(problem.rows, problem.order[i]);
    }
  });
  return end;
}

// Row i of `continuations` is for the piece that starts at (i + 1) * kPiece.
__global__ __launch_bounds__(kThreads) void sum_continuations(RowSums problem,
                                                              Matrix continuations) {
  for_each_share(continuations.rows, continuations.columns, [&](int64_t row, Columns columns) {
    const int64_t position = (row + 1) * kPiece, place = problem.places[position];
    if (problem.places[position - 1] != place || !is_wanted(problem, place)) return;
    add_within_piece(problem, position, columns);
    columns.store<float>(continuations, row);
  });
}

__global__ __launch_bounds__(kThreads) void add_runs(RowSums problem, Matrix continuations) {
  const int64_t count = problem.rows.rows;
  for_each_share(count, problem.rows.columns, [&](int64_t position, Columns columns) {
    const int64_t place = problem.places[position];
    if ((position > 0 && problem.places[position - 1] == place) || !is_wanted(problem, place)) {
      return;
    }
    for (int64_t next = add_within_piece(problem, position, columns);
         next < count && problem.places[next] == place; next += kPiece) {
      columns.add<float>(continuations, next / kPiece - 1);
    }
    with_type(problem.table.dtype, [&](auto element) {
      columns.add<decltype(element)>(problem.table, place);
      columns.store<decltype(element)>(problem.table, place);
    });
  });
}

// A warp finds one place's rank, by counting those that go before it.
__global__ __launch_bounds__(kThreads) void rank_places(const int64_t* __restrict__ places,
                                                        int count, int64_t* sorted,
                                                        int64_t* order) {
  const int own = blockIdx.x * kWarps + warp_index();
  if (own >= count) return;
  const int64_t place = places[own];
  int rank = 0;
#pragma unroll 8
  for (int i = lane_index(); i < own; i += kWarpSize) rank += places[i] <= place;
#pragma unroll 8
  for (int i = own + lane_index(); i < count; i += kWarpSize) rank += places[i] < place;
  rank = warp_reduce(rank, Sum{});
  if (lane_index() == 0) {
    sorted[rank] = place;
    order[rank] = own;
  }
}

__global__ __launch_bounds__(kThreads) void zero_last_rows(Matrix matrix,
                                                           const int32_t* first_row) {
  const int64_t first = *first_row > 0 ? *first_row : 0;
  for_each_share(matrix.rows - first, matrix.columns, [&](int64_t row, Columns zeros) {
    with_type(matrix.dtype,
              [&](auto element) { zeros.store<decltype(element)>(matrix, first + row); });
  });
}

}  // namespace

void sort_places(const int64_t* places, int count, int64_t* sorted, int64_t* order,
                 const Context& context) {
  const unsigned blocks = ceil_div(count, kWarps);
  rank_places<<<blocks, kThreads, 0, context.stream>>>(places, count, sorted, order);
  GPU_CHECK(GPU(GetLastError)());
}

void add_rows(const RowSums& problem, const Context& context) {
  const int64_t count = problem.rows.rows, width = problem.rows.columns;
  Matrix continuations{nullptr, DType::kFloat32, (count - 1) / kPiece, width, width, 1};
  Scratch scratch;
  if (continuations.rows > 0) {
    scratch = context.allocate(continuations.rows * width * sizeof(float));
    continuations.data = scratch.get();
    const dim3 grid = grid_for(continuations.rows, width);
    sum_continuations<<<grid, kThreads, 0, context.stream>>>(problem, continuations);
    GPU_CHECK(GPU(GetLastError)());
  }
  add_runs<<<grid_for(count, width), kThreads, 0, context.stream>>>(problem, continuations);
  GPU_CHECK(GPU(GetLastError)());
}

void zero_rows_from(const Matrix& matrix, const int32_t* first_row, const Context& context) {
  constexpr int64_t kRowsAtOnce = 512;  // few, since there is usually nothing to do
  const dim3 grid = grid_for(std::min(matrix.rows, kRowsAtOnce), matrix.columns);
  zero_last_rows<<<grid, kThreads, 0, context.stream>>>(matrix, first_row);
  GPU_CHECK(GPU(GetLastError)());
}

}  // namespace fused_wgrad
