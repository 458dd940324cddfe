// The portable chain kernel: mma.sync and cp.async, for sm_80 and later. One kernel serves every
// operation, both number formats and any plan without links.
//
// A block's eight warps do everything together: draw a ticket, await the input, multiply, store and
// publish. It has no cluster, so like a CPU thread it runs each rank's task of a ticket in turn.
#include <new>

#include "kernels/common/combine.cuh"
#include "kernels/common/row_pass.cuh"
#include "kernels/portable/epilogue.cuh"
#include "kernels/portable/main_loop.cuh"

namespace tilepipe::kernels::portable {
namespace {

/// It is in another warp than the first thread, which publishes the last task meanwhile.
constexpr int kDrawingThread = 32;
/// The ring drains at each wait, so a tile waits for at least this much of its input at once.
constexpr int kFewestRunBlocks = 16;

TILEPIPE_DEVICE void set_up_tickets(const Parameters& parameters, SharedStorage& shared) {
  new (&shared.tickets) TicketSource(parameters.rules, parameters.signals, blockIdx.x);
  shared.launch_control.init();
  shared.rank = parameters.schedule.cluster_size;
  if (parameters.probe.records != nullptr) shared.start_ns = now_ns();
  if (parameters.operation != OperationKind::kExperts) return;
  ptx::wait_for_earlier_kernels();  // Only the routing says how many tickets there are.
  const ExpertSchedule& experts = parameters.experts.schedule;
  shared.row_tiles = __ldcg(experts.routing.row_tiles);
  shared.tickets.set_rules(
      rules_for_routing(parameters.rules, parameters.schedule, experts, shared.row_tiles));
}

/// Posts the block's next task that has a tile.
TILEPIPE_DEVICE void draw_task(const Parameters& parameters, SharedStorage& shared) {
  const Schedule& schedule = parameters.schedule;
  do {
    if (++shared.rank >= schedule.cluster_size) {
      shared.rank = 0;
      shared.ticket =
          ptx::LaunchControl::kExists && parameters.draws_by_permit
              ? shared.tickets.next_by_permit([&] { return shared.launch_control.try_cancel(); })
              : shared.tickets.next();
      shared.epoch = shared.tickets.epoch();
      if (shared.ticket == kNoTicket) return;
    }
    if (parameters.operation == OperationKind::kChain) {
      shared.task = task(schedule, parameters.norm, shared.ticket, shared.rank);
    } else if (parameters.operation == OperationKind::kGroups) {
      shared.task = task(schedule, parameters.groups, shared.ticket, shared.rank);
    } else {
      shared.task =
          task(schedule, parameters.experts.schedule, shared.row_tiles, shared.ticket, shared.rank);
    }
  } while (!shared.task.has_tile);
}

/// Waits for the input from K block `k` on, and returns the block up to which it is there.
TILEPIPE_DEVICE int await_input(Block& block, const Tile& tile, int k) {
  const Schedule& schedule = block.schedule();
  const Task& work = tile.work;
  // Every K block needs all of the norm's flags.
  const bool follows_tiles = work.stage > 0;
  const FlagRange flags = follows_tiles ? input_flags(schedule, work, k, work.k_end)
                                        : norm_flags(schedule, block.parameters.norm, work);
  if (flags.begin == flags.end) return work.k_end;
  tile.prefetch_weights(ptx::thread_number(), k);
  const int run_end = smaller(k + kFewestRunBlocks, work.k_end);
  const int missing = block.await_flags(
      flags, follows_tiles ? input_flags(schedule, work, k, run_end).end : flags.end);
  return missing == flags.end ? work.k_end : blocks_before_flag(schedule, work, missing);
}

TILEPIPE_DEVICE void run_pass(Block& block, const Tile& tile, const Pass& pass) {
  const Task& work = tile.work;
  Accumulators acc = {};
#pragma unroll 1
  for (int k = work.k_begin; k < work.k_end;) {
    k = multiply(block, tile, pass, k, await_input(block, tile, k), acc);
  }
  if (pass.row + pass.column == 0) block.mark(&TaskRecord::multiplied_ns);
#pragma unroll 1
  for (int row = pass.row; row < smaller(work.rows, pass.row + pass.shape.tokens);
       row += kBandRows) {
    Band(block, tile, pass, row).finish(acc);
  }
}

TILEPIPE_DEVICE void run_product(Block& block) {
  const Tile tile{block.parameters, block.shared.task};
  Pass pass{tile.shape(), 0, 0};
#pragma unroll 1
  do {
    run_pass(block, tile, pass);
    pass.column += tile.columns_in(pass.shape.width);
    if (pass.column >= tile.columns()) pass = {pass.shape, pass.row + pass.shape.tokens, 0};
  } while (pass.row < tile.work.rows);
}

/// Returns the flag to publish, or -1.
TILEPIPE_DEVICE int run_task(Block& block) {
  static_assert(kRowPassWarps == kWarps && kCombineItems == kWarps);
  const Parameters& parameters = block.parameters;
  const Task& work = block.shared.task;
  if (work.kind == StageKind::kRowPass) {
    const NormSchedule& norm = parameters.norm;
    const int thread = ptx::thread_number();
    RowPass<AnyElement, /*kQuantizes=*/false>(block.element(), norm.operands,
                                              work.row_tile << norm.row_shift, norm.row_shift,
                                              thread / 32, thread % 32)
        .run(block.shared.norm_totals);
    return norm_flag(block.schedule(), work.row_tile);
  }
  if (work.kind == StageKind::kCombine) {
    const int thread = ptx::thread_number();
    if (thread / 32 >= work.rows) return -1;
    Combiner(parameters, parameters.experts, block.element(), work, thread / 32, thread % 32)
        .run(block.shared.epoch, parameters.probe.skip_waits);
    return -1;
  }
  run_product(block);
  return published_flag(block.schedule(), work);
}

TILEPIPE_DEVICE void begin_record(const Block& block) {
  TaskRecord* record = block.record();
  if (record == nullptr) return;
  record->worker = ptx::sm_number();
  record->worker_start_ns = block.shared.start_ns;
  record->drawn_ns = now_ns();
  record->input_wait_ns = 0;
  if (block.shared.task.kind != StageKind::kRowPass) record->taken_ns = now_ns();
}

__global__ __launch_bounds__(kThreads, 1) void portable_chain_kernel(
    const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_bytes);
  Block block{parameters, shared};

  // Until wait_for_earlier_kernels(), only signal state touches global memory. No chain kernel lets
  // its successor start early, so the signal slot is free by now.
  if (ptx::thread_number() == kDrawingThread) set_up_tickets(parameters, shared);
#pragma unroll 1
  for (;;) {
    if (ptx::thread_number() == kDrawingThread) draw_task(parameters, shared);
    __syncthreads();
    ptx::wait_for_earlier_kernels();
    if (shared.ticket == kNoTicket) return;
    begin_record(block);
    const int flag = run_task(block);

    // The next draw overwrites the task.
    const bool publishes = flag >= 0 && shared.ticket != parameters.probe.dropped_ticket;
    const std::uint32_t epoch = shared.epoch;
    TaskRecord* record = shared.task.kind == StageKind::kRowPass ? nullptr : block.record();
    __syncthreads();
    if (record != nullptr) record->stored_ns = now_ns();
    if (ptx::thread_number() == 0 && publishes) publish(parameters.signals.flags[flag], epoch);
    if (record != nullptr) record->published_ns = now_ns();
  }
}

}  // namespace

const void* chain_kernel() {
  return reinterpret_cast<const void*>(&portable_chain_kernel);
}

}  // namespace tilepipe::kernels::portable
