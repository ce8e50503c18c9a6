// Queues the chunked GEMM.
#include <algorithm>

#include "chunks.cuh"
#include "chunks.h"
#include "launch.cuh"
#include "sm90.h"
#include "tensor_map.h"

namespace fused_wgrad::sm90 {
namespace {

Matrix as_stored(const Matrix& matrix) {
  return matrix.is_row_major() ? matrix : matrix.transposed();
}

Matrix chunk_of(const Matrix& whole, int chunks, int chunk) {
  return whole.row_range(whole.rows / chunks * chunk, whole.rows / chunks);
}

CUtensorMap map_chunks(const Matrix& whole, int chunks, int box_rows) {
  const Matrix first = chunk_of(whole, chunks, 0);
  return map_slabs({first, first.rows * first.row_stride, chunks}, box_rows);
}

ChunkParameters parameters_of(const ChunkedProblem& problem, const Matrix& own,
                              const Context& context) {
  ChunkParameters parameters{};
  parameters.left = map_chunks(problem.rows, problem.chunks, kBoxFeatures);
  parameters.right = map_matrix(as_stored(problem.matrix), kBoxFeatures);
  parameters.own = map_matrix(own, kBoxFeatures);
  parameters.output.map = map_chunks(problem.product, problem.chunks, kStripRows);
  parameters.output.rows = own.rows;
  parameters.output.columns = problem.product.columns;
  parameters.output.overwrite = true;
  parameters.wide = whole_tiles(own.rows, problem.product.columns, own.columns);
  parameters.narrow = whole_tiles(own.rows, problem.product.columns, own.columns, kAllNarrow);
  parameters.wide_chunks = wide_chunks(parameters.wide, parameters.narrow, problem.chunks,
                                       usable_clusters(problem.sm_margin, context));
  parameters.bias = problem.bias;
  parameters.chunks = problem.chunks;
  parameters.first_chunk = problem.first_chunk;
  parameters.first_place = problem.first_place;
  parameters.tiles_taken = problem.state + problem.chunks;
  return parameters;
}

template <DType kType>
auto gemm_for(const Matrix& matrix) {
  return matrix.is_row_major() ? launch_gemm<Chunks<kType, ElementOf<kType>, Lies::kRowForEachTerm>>
                               : launch_gemm<Chunks<kType, ElementOf<kType>, Lies::kTermsInARow>>;
}

void run(const ChunkedProblem& problem, const ChunkParameters& parameters, const Context& context) {
  const auto gemm = problem.rows.dtype == DType::kBFloat16
                        ? gemm_for<DType::kBFloat16>(problem.matrix)
                        : gemm_for<DType::kFloat16>(problem.matrix);
  const int64_t tiles = int64_t{problem.chunks} * parameters.narrow.tiles();
  gemm(parameters, std::min<int64_t>(usable_clusters(problem.sm_margin, context), tiles), context);
}

}  // namespace

bool supports(const ChunkedProblem& problem, const Context& context) {
  return can_multiply(problem.rows, as_stored(problem.matrix), problem.product, context);
}

void multiply_as_chunks_arrive(const ChunkedProblem& problem, const Matrix& own,
                               const Context& context) {
  ChunkParameters parameters = parameters_of(problem, own, context);
  parameters.arrived = problem.state;
  run(problem, parameters, context);
}

int multiply_and_announce_chunks(const ChunkedProblem& problem, const Context& context) {
  ChunkParameters parameters =
      parameters_of(problem, chunk_of(problem.rows, problem.chunks, problem.first_chunk), context);
  parameters.stored = problem.state;
  run(problem, parameters, context);
  return parameters.wide.row_tiles * parameters.output.columns;
}

}  // namespace fused_wgrad::sm90
