// Sorts the slots by expert. One block does it all for a few. For many, a first kernel counts each
// block's share, so no block waits for another and no memory has to start at zero. A row's result
// does not depend on its place, so the order within an expert is left to the atomics.
#include "kernels/route.hpp"

namespace tilepipe::kernels {
namespace {

constexpr int kRouteThreads = 1024;

constexpr int kExpertsPerThread = kMaxExperts / kRouteThreads;

struct RouteTables {
  int rows[kMaxExperts];
  int placed[kMaxExperts];   ///< By earlier blocks, and then by this one.
  int2 starts[kMaxExperts];  ///< The first row and the first token tile.
  std::int16_t order[kMaxExperts];
  int2 warp_totals[32];
};

__device__ __forceinline__ int2 operator+(int2 a, int2 b) {
  return {a.x + b.x, a.y + b.y};
}

/// The sum over this lane and those before it.
__device__ __forceinline__ int2 scan_warp(int2 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int2 other{__shfl_up_sync(~0U, value.x, distance),
                     __shfl_up_sync(~0U, value.y, distance)};
    if (threadIdx.x % 32 >= distance) value = value + other;
  }
  return value;
}

/// Calls `visit(token, slot, expert)` for the slots in [begin, end), with several loads in flight.
template <typename Visit>
__device__ __forceinline__ void for_each_slot(const Choices& choices,
                                              const ExpertSchedule& schedule, Divisor top_k,
                                              int begin, int end, Visit visit) {
  constexpr int kAtOnce = 8;
  for (int first = begin + threadIdx.x; first < end; first += kAtOnce * kRouteThreads) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int slot = smaller(first + i * kRouteThreads, end - 1);
      const int token = slot / top_k;
      experts[i] = choices.expert(token, slot - token * top_k.value, schedule.experts);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int slot = first + i * kRouteThreads;
      if (slot < end) visit(slot / top_k, slot, experts[i]);
    }
  }
}

__device__ __forceinline__ void put_busiest_first(RouteTables& tables, int experts) {
  for (int expert = threadIdx.x; expert < experts; expert += kRouteThreads) {
    const int rows = tables.rows[expert];
    int ahead = 0;
#pragma unroll 8
    for (int other = 0; other < experts; ++other)
      ahead += tables.rows[other] + (other < expert ? 1 : 0) > rows ? 1 : 0;
    tables.order[ahead] = static_cast<std::int16_t>(expert);
  }
  __syncthreads();
}

__device__ __forceinline__ void find_starts(RouteTables& tables, const ExpertSchedule& schedule,
                                            Divisor tile_rows) {
  int2 before[kExpertsPerThread];
  int2 own{0, 0};
#pragma unroll
  for (int i = 0; i < kExpertsPerThread; ++i) {
    const int rows = tables.rows[tables.order[threadIdx.x * kExpertsPerThread + i]];
    before[i] = own;
    own = own + int2{round_up(rows, kExpertRowStep), (rows + tile_rows.value - 1) / tile_rows};
  }
  const int2 through = scan_warp(own);
  if (threadIdx.x % 32 == 31) tables.warp_totals[threadIdx.x / 32] = through;
  __syncthreads();
  const int2 earlier =
      threadIdx.x % 32 < threadIdx.x / 32 ? tables.warp_totals[threadIdx.x % 32] : int2{0, 0};
  const int2 start{__reduce_add_sync(~0U, earlier.x) + through.x - own.x,
                   __reduce_add_sync(~0U, earlier.y) + through.y - own.y};
#pragma unroll
  for (int i = 0; i < kExpertsPerThread; ++i)
    tables.starts[tables.order[threadIdx.x * kExpertsPerThread + i]] = start + before[i];
  if (blockIdx.x == 0 && threadIdx.x + 1 == kRouteThreads)
    *schedule.routing.row_tiles = start.y + own.y;
  __syncthreads();
}

/// What both kernels take. A block's slots are `share` long.
struct RouteWork {
  Choices choices;
  ExpertSchedule schedule;
  Divisor top_k;
  Divisor tile_rows;
  int share;

  [[nodiscard]] __device__ __forceinline__ int start_of(unsigned block) const {
    return smaller(static_cast<int>(block) * share, schedule.tokens * top_k.value);
  }
};

/// Lets the next kernel set itself up, and waits for the ids.
__device__ __forceinline__ void begin_routing() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
  __syncthreads();
}

__device__ __forceinline__ void count_share(const RouteWork& work, int* rows) {
  for_each_slot(work.choices, work.schedule, work.top_k, work.start_of(blockIdx.x),
                work.start_of(blockIdx.x + 1), [&](int /*token*/, int /*slot*/, int expert) {
                  if (expert >= 0) atomicAdd(&rows[expert], 1);
                });
}

__global__ __launch_bounds__(kRouteThreads) void count_kernel(
    const __grid_constant__ RouteWork work) {
  __shared__ int rows[kMaxExperts];
  const int experts = work.schedule.experts;
  for (int expert = threadIdx.x; expert < experts; expert += kRouteThreads) rows[expert] = 0;
  begin_routing();
  count_share(work, rows);
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += kRouteThreads) {
    work.schedule.routing.counts[blockIdx.x * experts + expert] = rows[expert];
  }
}

__device__ __forceinline__ void add_up_counts(RouteTables& tables, const ExpertSchedule& schedule) {
  const int earlier = static_cast<int>(blockIdx.x) * schedule.experts;
#pragma unroll 4
  for (int index = threadIdx.x; index < static_cast<int>(gridDim.x) * schedule.experts;
       index += kRouteThreads) {
    const int count = __ldcg(schedule.routing.counts + index);
    atomicAdd(&tables.rows[index % schedule.experts], count);
    if (index < earlier) atomicAdd(&tables.placed[index % schedule.experts], count);
  }
}

__global__ __launch_bounds__(kRouteThreads) void route_kernel(
    const __grid_constant__ RouteWork work) {
  __shared__ RouteTables tables;
  const ExpertSchedule& schedule = work.schedule;
  const Divisor tile_rows = work.tile_rows;
  for (int expert = threadIdx.x; expert < kMaxExperts; expert += kRouteThreads) {
    tables.rows[expert] = tables.placed[expert] = 0;
    tables.order[expert] = static_cast<std::int16_t>(expert);
  }
  begin_routing();
  if (gridDim.x == 1) {
    count_share(work, tables.rows);
  } else {
    add_up_counts(tables, schedule);
  }
  __syncthreads();
  if (schedule.is_busiest_first) put_busiest_first(tables, schedule.experts);
  find_starts(tables, schedule, tile_rows);

  const Routing& routing = schedule.routing;
  for_each_slot(work.choices, schedule, work.top_k, work.start_of(blockIdx.x),
                work.start_of(blockIdx.x + 1), [&](int token, int slot, int expert) {
                  if (expert < 0) {
                    routing.places[slot] = {-1, -1};
                    return;
                  }
                  const int2 start = tables.starts[expert];
                  const int rank = atomicAdd(&tables.placed[expert], 1);
                  const int tile = rank / tile_rows;
                  routing.places[slot] = {start.x + rank, start.y + tile};
                  routing.token_of_row[start.x + rank] = token;
                  if (rank == tile * tile_rows.value) {
                    routing.bands[start.y + tile] =
                        band_of(schedule, {expert, start.y, start.x, tables.rows[expert]}, tile);
                  }
                });
}

}  // namespace

const void* route_function() {
  return reinterpret_cast<const void*>(&route_kernel);
}

cudaError_t launch_route(const Choices& choices, const ExpertSchedule& schedule,
                         const SmallLaunch& launch) {
  const int slots = schedule.tokens * schedule.top_k;
  const int blocks = route_blocks(slots);
  const RouteWork work{
      choices, schedule, {schedule.top_k}, {schedule.tile_rows}, ceil_div(slots, blocks)};
  const cudaError_t status =
      blocks > 1 ? launch(count_kernel, blocks, kRouteThreads, work) : cudaSuccess;
  return status != cudaSuccess ? status : launch(route_kernel, blocks, kRouteThreads, work);
}

}  // namespace tilepipe::kernels
