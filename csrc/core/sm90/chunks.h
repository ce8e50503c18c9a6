// One GEMM whose rows come, or whose product goes, in chunks while it runs.
#pragma once

#include "../wgrad.h"

namespace fused_wgrad::sm90 {

// product = rows @ matrix + bias, all in one 16-bit type. The rows are `chunks` equal blocks, taken
// from `first_chunk` downwards and round. Their products go likewise to blocks from `first_place`.
struct ChunkedProblem {
  Matrix rows, matrix, product;  // only `matrix` may be transposed
  const void* bias;              // optional, contiguous
  int chunks, first_chunk, first_place;
  int sm_margin;
  // 2 * chunks ints, zero at first and used for one product: a signal for each place, then
  // counters.
  int* state;
};

bool supports(const ChunkedProblem& problem, const Context& context);

// The first chunk is read from `own`. Any other is read once its signal is 1. A cluster that has
// waited a millisecond ends, so the transfer cannot be starved of SMs: repeat the call when all
// chunks have arrived, and it does whatever is left.
void multiply_as_chunks_arrive(const ChunkedProblem& problem, const Matrix& own,
                               const Context& context);

// Sets a signal to 1, in the stream that has brought its chunk.
void announce_arrival(int* signal, const Context& context);

// Raises each chunk's signal as its tiles are stored, and returns the value at which it is whole.
int multiply_and_announce_chunks(const ChunkedProblem& problem, const Context& context);

// Holds up the stream until then. The GEMM must have been queued. After ten minutes it traps.
void wait_for_chunk(const int* signal, int whole, const Context& context);

// The driver's copies within a GPU are kernels that need SMs to themselves. This one does not.
// Addresses and sizes are multiples of 16 bytes, here and below.
void copy_beside_gemm(void* to, const void* from, int64_t bytes, const Context& context);

// Sets a 16-bit `total` to the sum, taken in fp32, of `count` such terms that lie side by side.
void sum_terms(const Span& total, const void* terms, int count, const Context& context);

}  // namespace fused_wgrad::sm90
