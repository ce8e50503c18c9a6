// Hopper's barriers, bulk copies (TMA) and cluster instructions, by name.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cstring>

namespace fused_wgrad::sm90 {

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// True in one lane of the warp, the same one each time.
__device__ inline bool is_elected() {
  int elected;
  asm volatile(
      "{\n"
      ".reg .pred chosen;\n"
      "elect.sync _|chosen, 0xffffffff;\n"
      "selp.b32 %0, 1, 0, chosen;\n"
      "}"
      : "=r"(elected));
  return elected;
}

// Tells the compiler that all lanes hold this value, so that it needs one register for the warp.
__device__ inline int uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

// Values derived from this are computed where they are used, not kept in registers across a loop.
__device__ inline int lane_read_anew() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 32;
}

// A phase ends when the set number of threads have arrived and all announced bytes have landed.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives at this barrier's twin in the cluster's block `rank`.
  __device__ void arrive_in_block_if(bool condition, int rank) {
    asm volatile(
        "{\n"
        ".reg .pred arrives;\n"
        ".reg .b32 twin;\n"
        "setp.ne.b32 arrives, %2, 0;\n"
        "@arrives mapa.shared::cluster.u32 twin, %0, %1;\n"
        "@arrives mbarrier.arrive.shared::cluster.b64 _, [twin];\n"
        "}" ::"r"(address()),
        "r"(rank), "r"(int{condition})
        : "memory");
  }

  // Returns once the phase of this parity has ended.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "RETRY: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra RETRY;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Stores `value` in the twin of `place` in the cluster's block `rank`, and ends a phase of the twin
// of `landed`.
template <typename T>
__device__ void send_to_block(int rank, const T& value, T& place, Barrier& landed) {
  const auto twin = [&](uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  };
  const uint32_t barrier = twin(landed.address()), target = twin(shared_address(&place));
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
               "n"(sizeof(T))
               : "memory");
  uint4 vectors[sizeof(T) / sizeof(uint4)];
  static_assert(sizeof(vectors) == sizeof(T));
  memcpy(vectors, &value, sizeof(T));
#pragma unroll
  for (uint32_t i = 0; i < sizeof(T) / sizeof(uint4); ++i) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target + i * uint32_t{sizeof(uint4)}),
        "r"(vectors[i].x), "r"(vectors[i].y), "r"(vectors[i].z), "r"(vectors[i].w), "r"(barrier)
        : "memory");
  }
}

// What a thread wrote before it stored the flag is visible to one that has waited for that value.
__device__ inline void store_and_release(int* flag, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

__device__ inline void add_and_release(int* counter, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

__device__ inline int load_and_acquire(const int* flag) {
  int seen;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  return seen;
}

__device__ inline void wait_until_equal(const int* flag, int value) {
  while (load_and_acquire(flag) != value) {
  }
}

__device__ inline int64_t nanoseconds() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Returns false if the time ran out first.
__device__ inline bool wait_until_equal(const int* flag, int value, int64_t most_nanoseconds) {
  for (const int64_t start = nanoseconds(); load_and_acquire(flag) != value;) {
    if (nanoseconds() - start > most_nanoseconds) return false;
  }
  return true;
}

// Orders this thread's TMA transfers in global memory with its ordinary accesses.
__device__ inline void order_global_transfers() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// A box's corner in a tensor map. Elements outside the tensor load as zero and are not stored.
struct Corner {
  int column, row, slab;
};

// What L2 is told of a transfer's lines. main_grad is touched once, and should not evict operands.
enum class Keep : uint64_t { kNormally = 0x1000000000000000, kBriefly = 0x12f0000000000000 };

__device__ inline void tma_load(void* box, const CUtensorMap& map, Corner at, Barrier& landed,
                                Keep keep = Keep::kNormally) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.slab), "r"(landed.address()),
      "l"(static_cast<uint64_t>(keep))
      : "memory");
}

// Loads into the same place in both blocks of the cluster, and tells each block's own barrier.
__device__ inline void tma_load_for_both(void* box, const CUtensorMap& map, Corner at,
                                         Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.slab), "r"(landed.address()),
      "h"(uint16_t{0b11})
      : "memory");
}

__device__ inline void tma_store(const void* box, const CUtensorMap& map, Corner at, Keep keep) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%1, {%2, %3, %4}], [%0], %5;\n"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.slab), "l"(static_cast<uint64_t>(keep))
      : "memory");
}

// As tma_store, but L2 adds the box to what is there.
__device__ inline void tma_add(const void* box, const CUtensorMap& map, Corner at, Keep keep) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile.bulk_group.L2::cache_hint"
      " [%1, {%2, %3, %4}], [%0], %5;\n"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.slab), "l"(static_cast<uint64_t>(keep))
      : "memory");
}

// TMA without a tensor map: bytes that lie side by side.
__device__ inline void bulk_load(void* buffer, const void* from, int bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(buffer)),
      "l"(from), "r"(bytes), "r"(landed.address())
      : "memory");
}

__device__ inline void bulk_store(const void* buffer, void* to, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%1], [%0], %2;\n"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(buffer)),
      "l"(to), "r"(bytes)
      : "memory");
}

// Returns once all but this thread's latest stores have read their boxes.
template <int kLatest>
__device__ void wait_for_stores_except() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kLatest) : "memory");
}

__device__ inline void wait_for_stores_to_land() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and to the tensor cores.
__device__ inline void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void publish_barrier_inits() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

template <int kRegisters>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Our kernels may start while the one before them in the stream still runs. Each calls this before
// it touches global memory.
__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace fused_wgrad::sm90
