#include "parallel/call.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "parallel/bound_call.hpp"
#include "runtime/executor.hpp"

namespace tilepipe {
namespace {

/// The later the step the earlier it comes, as far as `after` and each device's own order allow.
std::vector<int> consumers_first(const ParallelPlan& plan) {
  const int count = static_cast<int>(plan.steps.size());
  std::vector<int> order;
  std::vector<bool> is_placed(count);
  while (std::ssize(order) < count) {
    std::array<bool, kMaxDevices> has_next{};
    int latest = 0;
    for (int index = 0; index < count; ++index) {
      const Step& step = plan.steps[index];
      if (is_placed[index] || std::exchange(has_next[step.device], true)) continue;
      if (std::ranges::all_of(step.after, [&](int earlier) { return is_placed[earlier]; })) {
        latest = index;
      }
    }
    is_placed[latest] = true;
    order.push_back(latest);
  }
  return order;
}

/// Within a process each of the plan's queues is a stream or a thread.
void lower_for_process(const BoundCall& bound, Program& program) {
  const ParallelPlan& plan = bound.plan;
  const int devices = plan.topology.devices;
  for (int device = 0; device < devices; ++device) bound.prepare(device, device);
  if (!program.empty()) program.emplace_back();  // It joins the queues.
  bound.stage_inputs();

  const bool is_reversed = bound.overrides.consumers_first && is_fused(plan.strategy);
  for (int i = 0; i < devices; ++i) {
    const int device = is_reversed ? devices - 1 - i : i;
    if (bound.needs_epoch()) bound.add(bound.entry(device), device, device);
    bound.sleep_if_slowed(device, device);
  }
  std::vector<int> order(plan.steps.size());
  std::iota(order.begin(), order.end(), 0);
  if (is_reversed) order = consumers_first(plan);
  std::vector<int> ends(order.size());
  for (const int index : order) {
    const Step& step = plan.steps[index];
    const std::size_t first = program.size();
    const int queue = queue_of(plan, step);
    bound.runs(step) ? bound.add_step(index, queue) : bound.add({}, step.device, queue);
    for (const int earlier : step.after) program[first].after.push_back(ends[earlier]);
    ends[index] = static_cast<int>(program.size()) - 1;
  }
  bound.deliver_output();
}

/// A rank runs its own steps on the caller's stream, with barriers among the ranks between them.
class RankLowering {
 public:
  explicit RankLowering(const BoundCall& bound)
      : bound_(bound), mesh_(bound.mesh), rank_(mesh_.home), listeners_(bound.plan.steps.size()) {
    blank_ = {.own = mesh_.devices[rank_].signals,
              .timeout_ns = timeout_ns(bound.execution(rank_)),
              .rank = rank_,
              .only_peer = mesh_.devices.size() == 2 ? 1 - rank_ : -1};
    for (int peer = 0; peer < std::ssize(mesh_.devices); ++peer) {
      if (peer != rank_) blank_.peers[peer] = mesh_.devices[peer].signals;
    }
    for (const Step& step : bound.plan.steps) {
      for (const int earlier : step.after) listeners_[earlier].push_back(step.device);
      if (step.kind == Step::Kind::kAllReduce) blank_.watch = gpu::watch_of(*mesh_.nccl);
    }
    next_ = blank_;
  }

  void lower() {
    bound_.prepare(rank_, kCallersQueue);
    bound_.stage_inputs();
    Entry entry = bound_.entry(rank_);
    entry.barrier = meeting_at(blank_, kEntered);
    entry.stamp = bound_.stamp();
    add(entry);
    bound_.sleep_if_slowed(rank_, kCallersQueue);

    for (int index = 0; index < std::ssize(bound_.plan.steps); ++index) {
      if (bound_.plan.steps[index].device == rank_) add_step(index);
    }

    bound_.deliver_output();
    const bool votes = !mesh_.capabilities.has_links;
    if (votes) vote();
    // This also tells the peers of any step that they have yet to hear of.
    add(Exit{meeting_at(blank_, kFinished), votes, bound_.call.out});
  }

 private:
  void add(Action action) const { bound_.add(std::move(action), rank_, kCallersQueue); }

  /// What is still to be told or heard, or no barrier.
  RankBarrier take_barrier() {
    const auto is_set = [](std::uint32_t position) { return position != 0; };
    const bool is_due =
        std::ranges::any_of(next_.signalled, is_set) || std::ranges::any_of(next_.awaited, is_set);
    return is_due ? std::exchange(next_, blank_) : RankBarrier{};
  }

  void add_step(int index) {
    const Step& step = bound_.plan.steps[index];
    // NCCL orders the ranks itself, and it may be all that joins them.
    if (step.kind != Step::Kind::kAllReduce) {
      for (const int earlier : step.after) {
        std::uint32_t& awaited = next_.awaited[bound_.plan.steps[earlier].device];
        awaited = std::max(awaited, position_after(earlier));
      }
    }
    if (bound_.runs(step)) bound_.add_step(index, kCallersQueue, take_barrier());
    for (const int peer : listeners_[index]) {
      if (next_.peers[peer] != nullptr) next_.signalled[peer] = position_after(index);
    }
  }

  /// Finds out whether all ranks were in the same call, and none gave up: an all-reduce that is
  /// aborted on one rank may end with wrong sums on another.
  void vote() {
    RankBarrier barrier = blank_;
    barrier.votes = true;
    add(barrier);
    add(AllReduce{mesh_.nccl.get(),
                  {blank_.own->vote, 2 * sizeof(CallStamp) / sizeof(float), std::nullopt}});
  }

  const BoundCall& bound_;
  const Mesh& mesh_;
  int rank_;
  std::vector<std::vector<int>> listeners_;  ///< The ranks that wait for each step.
  RankBarrier blank_;
  RankBarrier next_;
};

}  // namespace

void execute(const ParallelBlock::State& block, const Variant& variant, const ParallelCall& call,
             const ParallelOverrides& overrides) {
  const Mesh& mesh = *block.mesh;
  const bool is_group = mesh.capabilities.topology.is_group;
  // Ranks pass the barriers even for no tokens, or one with some would join the others' next call.
  if (call.x.rows == 0 && !is_group) return;
  const gpu::CurrentDevice current(mesh.device().gpu);
  Program program;
  program.reserve(variant.plan.steps.size() + mesh.devices.size() + 2);
  const BoundCall bound(block, variant, call, overrides, program);
  is_group ? RankLowering(bound).lower() : lower_for_process(bound, program);
  // The graphs of a trial end before the build does.
  mesh.queues->take_turn(call.stream, variant.is_trial ? nullptr : block.shared_from_this(), [&] {
    execute(program, bound.execution(mesh.home), mesh.miss_scope, mesh.queues.get());
  });
}

}  // namespace tilepipe
