// How a weight of each type is known to fp32 precision. `join` gives the master from the weight and
// what is kept beside it, and always rounds to that weight, whoever wrote it. `rest` gives what to
// keep.
#pragma once

#include "../numeric.cuh"

namespace fused_wgrad {

// A whole copy, which holds only while it rounds to the weight.
template <typename Weight>
struct MasterCopy {
  using Rest = float;

  __device__ static bool holds(Weight weight, float copy) {
    return static_cast<float>(static_cast<Weight>(copy)) == static_cast<float>(weight);
  }
  __device__ static float join(Weight weight, float copy) {
    return holds(weight, copy) ? copy : static_cast<float>(weight);
  }
  __device__ static float rest(Weight, float master) { return master; }
};

// How many fp32 numbers lie between a bf16 weight and its master, counting away from zero.
struct MasterRemainder {
  using Rest = int16_t;

  // One short of half way, so that no remainder makes a tie with the next weight.
  static constexpr int kMost = 0x7fff;

  // Counting from zero or infinity would reach the bits of a NaN.
  __device__ static bool has_neighbours(float weight) { return weight != 0 && isfinite(weight); }

  __device__ static float join(gpu::BFloat16 weight, int16_t remainder) {
    const float wide = static_cast<float>(weight);
    return has_neighbours(wide) ? __int_as_float(__float_as_int(wide) + remainder) : wide;
  }
  __device__ static int16_t rest(gpu::BFloat16 weight, float master) {
    const float wide = static_cast<float>(weight);
    if (!has_neighbours(wide)) return 0;
    const int distance = __float_as_int(master) - __float_as_int(wide);
    return distance > kMost ? kMost : distance < -kMost ? -kMost : distance;
  }
};

// The same in steps of 256, so that the master has 24 bits. A tie goes to the larger weight.
struct MasterByte {
  using Rest = int8_t;

  __device__ static float join(gpu::BFloat16 weight, int8_t byte) {
    const float wide = static_cast<float>(weight);
    const float master = __uint_as_float(__float_as_uint(wide) + byte * 256);
    return isnan(master) ? wide : master;
  }
  // `noise` is a random byte.
  __device__ static void split(float master, unsigned noise, gpu::BFloat16& weight, int8_t& byte) {
    const unsigned bits = (isnan(master) ? 0x7fc00000 : __float_as_uint(master)) + noise + 0x8000;
    const uint16_t upper = bits >> 16;
    memcpy(static_cast<void*>(&weight), &upper, sizeof(upper));
    byte = bits >> 8 ^ 0x80;
  }
};

}  // namespace fused_wgrad
