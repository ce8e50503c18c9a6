// Preloaded, this stands between the extension and the real Lt library, and makes that misbehave.
#include <dlfcn.h>

#include <cstring>

#include "core/gpu.h"

#define EXPORTED __attribute__((visibility("default")))

enum Fault { kNone, kNoAlgorithm, kRefuses, kOnlyFirstChoiceWorks, kNothingWorks };

extern "C" {
EXPORTED int fault = kNone;
EXPORTED int calls_spoiled = 0;
}

namespace {

LT(MatmulAlgo_t) first_choice;

// Torch's own calls, from libtorch or the BLAS library, are left alone.
Fault fault_for(void* caller) {
  Dl_info found;
  dladdr(caller, &found);
  return std::strncmp(std::strrchr(found.dli_fname, '/'), "/lib", 4) == 0 ? kNone : Fault(fault);
}

}  // namespace

#define REAL reinterpret_cast<decltype(self)>(dlsym(RTLD_NEXT, __func__))

EXPORTED BLAS(Status_t)
    LT(MatmulAlgoGetHeuristic)(LT(Handle_t) handle, LT(MatmulDesc_t) operation,
                               LT(MatrixLayout_t) a, LT(MatrixLayout_t) b, LT(MatrixLayout_t) c,
                               LT(MatrixLayout_t) d, LT(MatmulPreference_t) preference, int most,
                               LT(MatmulHeuristicResult_t) results[], int* found) {
  const auto self = &LT(MatmulAlgoGetHeuristic);
  const auto status = REAL(handle, operation, a, b, c, d, preference, most, results, found);
  if (*found > 0) first_choice = results[0].algo;
  if (fault_for(__builtin_return_address(0)) == kNoAlgorithm) *found = 0;
  return status;
}

EXPORTED BLAS(Status_t)
    LT(Matmul)(LT(Handle_t) handle, LT(MatmulDesc_t) operation, const void* alpha, const void* a,
               LT(MatrixLayout_t) a_layout, const void* b, LT(MatrixLayout_t) b_layout,
               const void* beta, const void* c, LT(MatrixLayout_t) c_layout, void* d,
               LT(MatrixLayout_t) d_layout, const LT(MatmulAlgo_t) * algorithm, void* workspace,
               size_t workspace_bytes, GPU(Stream_t) stream) {
  const auto self = &LT(Matmul);
  const Fault now = fault_for(__builtin_return_address(0));
  const bool is_first =
      algorithm && std::memcmp(algorithm, &first_choice, sizeof(first_choice)) == 0;
  if (now == kRefuses || now == kNothingWorks || (now == kOnlyFirstChoiceWorks && !is_first)) {
    ++calls_spoiled;
    return now == kRefuses ? BLAS_CONST(STATUS_NOT_SUPPORTED) : BLAS_CONST(STATUS_SUCCESS);
  }
  return REAL(handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
              algorithm, workspace, workspace_bytes, stream);
}
