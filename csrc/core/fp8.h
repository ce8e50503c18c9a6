// FP8 copies of a matrix, and their products.
#pragma once

#include "types.h"

namespace fused_wgrad {

// Both have 4 bits of exponent and 3 of mantissa. The second is gfx942's.
enum class Fp8Format : uint8_t { kE4M3, kE4M3Fnuz };

// An FP8 matrix's rows are padded with zeros to a multiple of this. They are the summed dimension,
// whose ragged end a split-K kernel may leave out: see blaslt/whole_grains.h.
constexpr int64_t kFp8Grain = 128;

// Elements stand for their value times `scale[0]`. `scale[1]` is the largest magnitude that they
// were scaled for. An Inf or NaN in the source makes both non-finite, and so every product.
struct Fp8Matrix {
  uint8_t* data;
  Fp8Format format;
  int64_t rows, columns;  // contiguous, and `columns` is a multiple of kFp8Grain
  float* scale;
};

struct Quantization {
  Matrix source;  // not empty; contiguous and 16-byte aligned, with a multiple of 8 columns
  Span largest;   // the source's largest magnitude, if it is known: one element or none
  Fp8Format format;
  uint8_t* copy;        // optional: source.rows padded rows
  uint8_t* transposed;  // optional: source.columns padded rows
  float* scale;         // two elements
};

// Maps the largest magnitude to the format's, and rounds to nearest. One pass writes both layouts.
void quantize(const Quantization& problem, const Context& context);

// output (+)= left @ right^T + bias.
struct Fp8Product {
  Fp8Matrix left, right;
  Matrix output;     // with aligned rows, and a multiple of 16 columns
  const void* bias;  // optional, for a 16-bit output: a 16-byte aligned row in its dtype
  bool overwrite;
  // Leaves the running sum in the tensor cores, which on Hopper keep about 14 bits of it.
  bool fast_accumulation;
};

// Returns false, with nothing written, if the Lt library has no algorithm. Nothing is timed.
[[nodiscard]] bool multiply(const Fp8Product& product, const Context& context);

}  // namespace fused_wgrad
