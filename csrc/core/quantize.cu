// Quantizes a matrix to FP8 in two launches.
//
// `find_maxima` leaves one maximum for each block, so nothing is cleared and no atomics are needed.
// In `cast_tiles` a block takes a tile of 128 x 128, and a thread 8 x 8 of that, which it
// transposes in registers. Shared memory then swaps the threads' squares, so that both layouts are
// written in whole lines of 128 bytes.
#include <algorithm>

#include "fp8.h"
#include "numeric.cuh"

namespace fused_wgrad {
namespace {

constexpr int kTile = kFp8Grain, kSquare = 8, kSquares = kTile / kSquare;
constexpr int kCastThreads = kSquares * kSquares;
constexpr int kScanThreads = 1024, kLoadsInFlight = 4;
constexpr int kMostMaxima = kCastThreads;

// Magnitudes are compared by their bits, in whose order NaN is above Inf.
constexpr uint32_t kMagnitude = 0x7fffffff;
// 2^-116. With a smaller maximum, such as zero, the scale or its inverse would not be normal.
constexpr uint32_t kLeastMaximum = (127 - 116) << 23;

struct Max {
  __device__ uint32_t operator()(uint32_t a, uint32_t b) const { return a > b ? a : b; }
};

template <typename T>
__global__ void __launch_bounds__(kScanThreads)
    find_maxima(const uint4* vectors, int64_t count, float* maxima) {
  constexpr int kStep = kScanThreads * kLoadsInFlight;
  const Max max;
  uint32_t most = 0;  // in its upper half, for a 16-bit type
  for (int64_t first = int64_t{blockIdx.x} * kStep + threadIdx.x; first < count;
       first += int64_t{gridDim.x} * kStep) {
    uint4 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t index = first + i * kScanThreads;
      loaded[i] = index < count ? vectors[index] : make_uint4(0, 0, 0, 0);
    }
#pragma unroll
    for (const uint4& vector : loaded) {
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (const uint32_t word : words) {
        most = max(most, word & kMagnitude);
        if constexpr (sizeof(T) == 2) most = max(most, word << 16 & kMagnitude);
      }
    }
  }
  most = block_reduce(most, max) >> (32 - 8 * sizeof(T));
  if (threadIdx.x == 0) {
    maxima[blockIdx.x] = static_cast<float>(unpack<T>(make_uint4(most, 0, 0, 0)).values[0]);
  }
}

template <Fp8Format format>
constexpr float kLargest = format == Fp8Format::kE4M3 ? 448.0f : 240.0f;

// To nearest, ties to even, and saturating. NaN need not be kept, since the scale carries it.
template <Fp8Format format>
__device__ uint32_t encode(float value) {
  constexpr int kBias = format == Fp8Format::kE4M3 ? 7 : 8;
  const float magnitude = fminf(fabsf(value), kLargest<format>);
  const uint32_t bits = __float_as_uint(magnitude);
  const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - kBias) << 3);
  const uint32_t subnormal = static_cast<uint32_t>(rintf(magnitude * (4 << kBias)));
  const uint32_t code = magnitude < 2.0f / (1 << kBias) ? subnormal : normal;
  // In gfx942's format, the bits of -0 mean NaN.
  const bool has_sign = format == Fp8Format::kE4M3 || code != 0;
  return code | (has_sign ? __float_as_uint(value) >> 24 & 0x80 : 0);
}

template <Fp8Format format>
__device__ uint32_t encode_pair(float low, float high) {
#if !defined(FUSED_WGRAD_ROCM) && !defined(FUSED_WGRAD_ROCM_RULES) && __CUDA_ARCH__ >= 890
  if constexpr (format == Fp8Format::kE4M3) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
#endif
  return encode<format>(low) | encode<format>(high) << 8;
}

// Of 4 x 4 bytes, with a row in each word.
__device__ uint4 transpose(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return make_uint4(__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
                    __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632));
}

__device__ float largest_magnitude(const Span& maxima) {
  uint32_t most = kLeastMaximum;
  if (threadIdx.x < maxima.numel) {
    const float own = with_type(maxima.dtype, [&](auto element) {
      return static_cast<float>(static_cast<const decltype(element)*>(maxima.data)[threadIdx.x]);
    });
    most = Max{}(most, __float_as_uint(own) & kMagnitude);
  }
  return __uint_as_float(block_reduce(most, Max{}));
}

// Of FP8 rows of `length` elements and their padding.
__device__ uint2& eight_at(uint8_t* matrix, int64_t length, int64_t row, int64_t column) {
  return *reinterpret_cast<uint2*>(matrix + row * ((length + kTile - 1) / kTile * kTile) + column);
}

template <typename T, Fp8Format format>
__global__ void __launch_bounds__(kCastThreads)
    cast_tiles(const Quantization problem, uint32_t tiles_across) {
  constexpr int kPerVector = Vector<T>::kSize, kVectors = kSquare / kPerVector;
  const int64_t rows = problem.source.rows, columns = problem.source.columns;
  // From the end, which the kernel before this one has left in the cache.
  const uint32_t tile = gridDim.x - 1 - blockIdx.x;
  const int64_t top = int64_t{tile / tiles_across} * kTile;
  const int64_t left = int64_t{tile % tiles_across} * kTile;
  const int across = threadIdx.x % kSquares, down = threadIdx.x / kSquares;
  const int64_t row = top + down * kSquare, column = left + across * kSquare;

  uint4 loaded[kSquare][kVectors];
#pragma unroll
  for (int i = 0; i < kSquare; ++i) {
    const T* start = static_cast<const T*>(problem.source.data) + (row + i) * columns + column;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      loaded[i][v] = row + i < rows && column < columns
                         ? gpu::load_streaming(reinterpret_cast<const uint4*>(start) + v)
                         : make_uint4(0, 0, 0, 0);
    }
  }

  const float largest = largest_magnitude(problem.largest);
  const float factor = kLargest<format> / largest;
  if (tile == 0 && threadIdx.x == 0) {
    problem.scale[0] = 1.0f / factor;
    problem.scale[1] = largest;
  }

  uint32_t codes[kSquare][2];
#pragma unroll
  for (int i = 0; i < kSquare; ++i) {
    const auto pair = [&](int j) {
      const Vector<T> vector = unpack<T>(loaded[i][j / kPerVector]);
      return encode_pair<format>(static_cast<float>(vector.values[j % kPerVector]) * factor,
                                 static_cast<float>(vector.values[j % kPerVector + 1]) * factor);
    };
    codes[i][0] = pair(0) | pair(2) << 16;
    codes[i][1] = pair(4) | pair(6) << 16;
    if (problem.copy != nullptr && row + i < rows) {
      eight_at(problem.copy, columns, row + i, column) = make_uint2(codes[i][0], codes[i][1]);
    }
  }
  if (problem.transposed == nullptr) return;

  // The exclusive or keeps both the writes and the reads clear of bank conflicts.
  __shared__ uint2 staged[kTile][kSquares];
  const int place = across ^ down;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 upper = transpose(codes[0][half], codes[1][half], codes[2][half], codes[3][half]);
    const uint4 lower = transpose(codes[4][half], codes[5][half], codes[6][half], codes[7][half]);
    const int first = across * kSquare + half * 4;
    staged[first][place] = make_uint2(upper.x, lower.x);
    staged[first + 1][place] = make_uint2(upper.y, lower.y);
    staged[first + 2][place] = make_uint2(upper.z, lower.z);
    staged[first + 3][place] = make_uint2(upper.w, lower.w);
  }
  __syncthreads();
  if (left + down * kSquare >= columns) return;
#pragma unroll
  for (int i = 0; i < kSquare; ++i) {
    const int line = down * kSquare + i;
    eight_at(problem.transposed, rows, left + line, top + across * kSquare) = staged[line][place];
  }
}

template <typename T>
void launch(Quantization problem, const Context& context) {
  const Matrix& source = problem.source;
  Scratch maxima;
  if (problem.largest.numel == 0) {
    const int64_t vectors = source.rows * source.columns / Vector<T>::kSize;
    const unsigned blocks =
        std::min<int64_t>(ceil_div(vectors, kScanThreads * kLoadsInFlight), kMostMaxima);
    maxima = context.allocate(blocks * sizeof(float));
    problem.largest = {maxima.get(), blocks, DType::kFloat32};
    find_maxima<T><<<blocks, kScanThreads, 0, context.stream>>>(
        static_cast<const uint4*>(source.data), vectors, static_cast<float*>(maxima.get()));
    GPU_CHECK(GPU(GetLastError)());
  }
  const unsigned across = ceil_div(source.columns, kTile);
  const unsigned tiles = across * ceil_div(source.rows, kTile);
  if (problem.format == Fp8Format::kE4M3) {
    cast_tiles<T, Fp8Format::kE4M3><<<tiles, kCastThreads, 0, context.stream>>>(problem, across);
  } else {
    cast_tiles<T, Fp8Format::kE4M3Fnuz>
        <<<tiles, kCastThreads, 0, context.stream>>>(problem, across);
  }
  GPU_CHECK(GPU(GetLastError)());
}

}  // namespace

void quantize(const Quantization& problem, const Context& context) {
  if (problem.source.dtype == DType::kFloat32) return launch<float>(problem, context);
  if (problem.source.dtype == DType::kFloat16) return launch<__half>(problem, context);
  launch<gpu::BFloat16>(problem, context);
}

}  // namespace fused_wgrad
