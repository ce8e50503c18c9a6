// Turns the groups' end offsets into jobs, on the device, so that the host never reads them.
#pragma once

#include "ptx.cuh"
#include "schedule.h"

namespace fused_wgrad::sm90 {

struct GroupParameters {
  const void* ends;
  bool ends_are_int64;
  int groups, tokens;
  int part_tokens;   // a group with at least twice as many is split
  bool visit_empty;  // to zero their gradients, or to take their norms
  int slabs[GroupPlan::kMostGroups];
};

// A tile's parts are added one after another, each in the time that about 256 tokens take.
__device__ inline int most_useful_parts(int tokens) { return __fsqrt_rn(tokens / 256); }

// One block, with a thread for each group. Jobs are listed longest first: the short ones then fill
// the clusters' time evenly at the end.
__global__ void plan_groups(const __grid_constant__ GroupParameters parameters, GroupPlan* plan) {
  __shared__ int ends[GroupPlan::kMostGroups];
  __shared__ int2 length_and_parts[GroupPlan::kMostGroups];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int group = threadIdx.x;
  const int slab = parameters.slabs[group];
  const int64_t end = parameters.ends_are_int64
                          ? static_cast<const int64_t*>(parameters.ends)[group]
                          : static_cast<const int32_t*>(parameters.ends)[group];
  ends[group] = max(int64_t{0}, min(end, int64_t{parameters.tokens}));
  __syncthreads();

  Range tokens{0, 0};
  for (int earlier = 0; earlier < group; ++earlier) tokens.begin = max(tokens.begin, ends[earlier]);
  tokens.end = max(tokens.begin, ends[group]);
  const int size = tokens.end - tokens.begin;
  const int parts = max(min(size / parameters.part_tokens, most_useful_parts(size)),
                        int{size > 0 || parameters.visit_empty});
  const int length = size / max(parts, 1);
  length_and_parts[group] = {length, parts};
  __syncthreads();

  int jobs_before = 0, jobs = 0;
  for (int other = 0; other < parameters.groups; ++other) {
    const auto [its_length, its_parts] = length_and_parts[other];
    jobs += its_parts;
    if (its_length > length || (its_length == length && other < group)) jobs_before += its_parts;
  }
  for (int part = 0; part < parts; ++part) {
    plan->jobs[jobs_before + part] = {group, slab, tokens.part(part, parts), part, parts};
  }
  if (group == 0) plan->job_count = jobs;
}

}  // namespace fused_wgrad::sm90
