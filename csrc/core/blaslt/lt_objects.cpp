#include "lt_objects.h"

#include "../tuning.h"

namespace fused_wgrad {
namespace {

constexpr uint64_t kMostWorkspaceBytes = uint64_t{32} << 20;

template <typename T>
void prefer(LT(MatmulPreference_t) preference, LT(MatmulPreferenceAttributes_t) name, T value) {
  GPU_CHECK(LT(MatmulPreferenceSetAttribute)(preference, name, &value, sizeof(value)));
}

}  // namespace

Owned<LT(MatmulPreference_t)> preference_for([[maybe_unused]] const void* a,
                                             [[maybe_unused]] const void* b,
                                             [[maybe_unused]] const Matrix& output) {
  LT(MatmulPreference_t) preference;
  GPU_CHECK(LT(MatmulPreferenceCreate)(&preference));
  Owned<LT(MatmulPreference_t)> owner(preference, LT(MatmulPreferenceDestroy));
  prefer(preference, LT_CONST(MATMUL_PREF_MAX_WORKSPACE_BYTES), kMostWorkspaceBytes);
#ifndef FUSED_WGRAD_ROCM
  // Left unsaid, the heuristic assumes 256 bytes.
  prefer(preference, LT_CONST(MATMUL_PREF_MIN_ALIGNMENT_A_BYTES), alignment_of(a));
  prefer(preference, LT_CONST(MATMUL_PREF_MIN_ALIGNMENT_B_BYTES), alignment_of(b));
  prefer(preference, LT_CONST(MATMUL_PREF_MIN_ALIGNMENT_C_BYTES), alignment_of(output.data));
  prefer(preference, LT_CONST(MATMUL_PREF_MIN_ALIGNMENT_D_BYTES), alignment_of(output.data));
  if (output.dtype != DType::kFloat32) {
    // The other schemes round each part of a split product to 16 bits.
    prefer<uint32_t>(preference, LT_CONST(MATMUL_PREF_REDUCTION_SCHEME_MASK),
                     LT_CONST(REDUCTION_SCHEME_COMPUTE_TYPE));
  }
#endif
  return owner;
}

bool is_refusal(BLAS(Status_t) status) {
#ifdef FUSED_WGRAD_ROCM
  // hipBLASLt says these of a problem that it will not run. A failed launch also tells the runtime.
  if (status == HIPBLAS_STATUS_INVALID_VALUE || status == HIPBLAS_STATUS_INTERNAL_ERROR) {
    return hipPeekAtLastError() == hipSuccess;
  }
#endif
  return status == BLAS_CONST(STATUS_NOT_SUPPORTED) || status == BLAS_CONST(STATUS_ARCH_MISMATCH);
}

}  // namespace fused_wgrad
