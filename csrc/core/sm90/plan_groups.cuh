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

// One block, with a thread for each group. Jobs are listed longest first: clusters take units in
// turn, so each then gets a like share of the long ones and of the short.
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

  TokenRange tokens{0, 0};
  for (int earlier = 0; earlier < group; ++earlier) tokens.begin = max(tokens.begin, ends[earlier]);
  tokens.end = max(tokens.begin, ends[group]);
  const int size = tokens.end - tokens.begin;
  const int parts = max(size / parameters.part_tokens, int{size > 0 || parameters.visit_empty});
  const int length = size / max(parts, 1);
  length_and_parts[group] = {length, parts};
  __syncthreads();

  int jobs_before = 0, parts_before = 0, splits_before = 0, jobs = 0, splits = 0;
  for (int other = 0; other < parameters.groups; ++other) {
    const auto [its_length, its_parts] = length_and_parts[other];
    jobs += its_parts;
    splits += its_parts > 1;
    if (its_length > length || (its_length == length && other < group)) {
      jobs_before += its_parts;
      parts_before += its_parts > 1 ? its_parts : 0;
      splits_before += its_parts > 1;
    }
  }
  for (int part = 0; part < parts; ++part) {
    plan->jobs[jobs_before + part] = {group, slab, tokens.part(part, parts),
                                      parts > 1 ? parts_before + part : kNotSplit};
  }
  if (parts > 1) plan->splits[splits_before] = {group, slab, parts_before, parts};
  if (group == 0) {
    plan->job_count = jobs;
    plan->split_count = splits;
  }
}

}  // namespace fused_wgrad::sm90
