// The tensor-core instruction: a warpgroup multiplies 64 x 16 by 16 x N, both from shared memory.
//
// Thread t of a warp holds, of the warp's 16 rows, rows t / 4 and t / 4 + 8, and in each run of 8
// columns the pair at 2 * (t % 4): four accumulators for each run, the upper row's first.
#pragma once

#include "../types.h"
#include "ptx.cuh"

namespace fused_wgrad::sm90 {

constexpr int kMmaRows = 64;
constexpr int kMmaTerms = 16;

// TMA swizzles rows of this many bytes, in groups of 8, so that a column spans all banks.
constexpr int kSwizzleBytes = 128;
constexpr int kSwizzleGroupBytes = 8 * kSwizzleBytes;

// How an operand lies in memory. A weight gradient's have a row for each term, which is a token.
enum class Lies { kTermsInARow, kRowForEachTerm };

// An operand in swizzled boxes that are `box_bytes` apart.
__device__ inline uint64_t describe_operand(uint32_t address, uint32_t box_bytes) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (address & 0x3ffff) >> 4 | uint64_t{box_bytes >> 4} << 16 |
         uint64_t{kSwizzleGroupBytes >> 4} << 32 | kSwizzle128;
}

// Added to a descriptor, this moves it on by one instruction's terms.
constexpr int next_terms(Lies lies) {
  return kMmaTerms * (lies == Lies::kRowForEachTerm ? kSwizzleBytes : 2) >> 4;
}

__device__ inline void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void mma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kLatest>
__device__ void mma_wait_except() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLatest) : "memory");
}

// The compiler does not know when the tensor cores work: keep its own accesses to their side of
// this.
template <int kArrays, int kCount>
__device__ void pin(float (&accumulators)[kArrays][kCount]) {
#pragma unroll
  for (int i = 0; i < kArrays * kCount; ++i) {
    asm volatile("" : "+f"(accumulators[i / kCount][i % kCount])::"memory");
  }
}

// clang-format off
#define NAMES_0_63 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_0_95 NAMES_0_63 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define BIND_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define BIND_16(at) BIND_4(at), BIND_4(at + 4), BIND_4(at + 8), BIND_4(at + 12)
#define BIND_32(at) BIND_16(at), BIND_16(at + 16)

// The three ones say: add to the sums, and scale neither operand.
#define MMA_AS(type, shape, names, operands, transposes, ...)                    \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type       \
               " {" names "}, " operands ", 1, 1, 1, " transposes ";"            \
               : __VA_ARGS__                                                     \
               : "l"(left), "l"(right), "n"(int{kLeft == Lies::kRowForEachTerm}), \
                 "n"(int{kRight == Lies::kRowForEachTerm}))
#define MMA(...)                                                                 \
  if constexpr (kType == DType::kBFloat16) { MMA_AS("bf16", __VA_ARGS__); }      \
  else { MMA_AS("f16", __VA_ARGS__); }

// Queues sums += left @ right, for a right operand of 2 * kCount columns.
template <DType kType, Lies kLeft, Lies kRight, int kCount>
__device__ void mma(float (&sums)[kCount], uint64_t left, uint64_t right) {
  if constexpr (kCount == 96) {
    MMA("m64n192k16", NAMES_0_95, "%96, %97", "%98, %99", BIND_32(0), BIND_32(32), BIND_32(64))
  } else if constexpr (kCount == 64) {
    MMA("m64n128k16", NAMES_0_63, "%64, %65", "%66, %67", BIND_32(0), BIND_32(32))
  } else {
    static_assert(kCount == 4);
    MMA("m64n8k16", "%0, %1, %2, %3", "%4, %5", "%6, %7", BIND_4(0))
  }
}
// clang-format on

#undef NAMES_0_63
#undef NAMES_0_95
#undef BIND_4
#undef BIND_16
#undef BIND_32
#undef MMA_AS
#undef MMA

}  // namespace fused_wgrad::sm90
