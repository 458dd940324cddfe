#include "parallel/spread_experts.hpp"

#include <numeric>

#include "backend/processor.hpp"
#include "core/slice.hpp"
#include "parallel/survey.hpp"
#include "program/first_use_check.hpp"
#include "program/lowering.hpp"
#include "program/relocation.hpp"
#include "runtime/executor.hpp"

namespace tilepipe {
namespace {

/// A call's steps, and the workspace that they point into.
struct Steps {
  const Execution& execution;
  Arena arena;
  Program program = {};

  void add(Action action) { program.push_back({std::move(action), execution.device}); }

  void add_experts(const Experts& experts, const Options& options, int queue) {
    const Execution where{execution.device, nullptr, {arena.take(0)}, options};
    Lowering lowering("ParallelMoe", program, where, {}, queue);
    lowering.add(experts);
    arena.take(lowering.workspace_bytes());
  }

  /// Its one target is `out`, however that lies.
  void add_sum(Sum sum, Matrix out, const RankBarrier& barrier = {}) {
    if (is_empty(out)) return add(barrier.own != nullptr ? Action(barrier) : Action());
    const std::optional<Copy> after = stage_output(out, arena);
    sum.targets[sum.target_count++] = out;
    add(SumAfterBarrier{sum, barrier});
    if (after) add(*after);
  }
};

/// Calls `lower(steps)` once to size the workspace, and again with it.
Program lowered(const Execution& execution, const WorkspaceSource& allocate, const auto& lower) {
  Steps sized{execution, Arena(no_workspace())};
  lower(sized);
  const gpu::CurrentDevice current(execution.device.gpu);
  check_first_use(sized.program);
  Steps steps{execution, Arena(allocate(sized.arena.bytes_needed()).data)};
  lower(steps);
  return std::move(steps.program);
}

/// One rank's room for the tokens of all ranks, in rank order.
struct Rows {
  Rows(void* memory, const Experts& experts, std::int64_t tokens) {
    Arena arena(memory);
    x = arena.take_matrix(tokens, experts.chain.x.columns);
    results = arena.take_matrix(tokens, experts.chain.out.columns);
    ids = static_cast<std::int32_t*>(arena.take(tokens * experts.top_k() * sizeof(std::int32_t)));
    weights = static_cast<float*>(arena.take(tokens * experts.top_k() * sizeof(float)));
    bytes = arena.bytes_needed();
  }

  Matrix x;
  Matrix results;
  std::int32_t* ids;
  float* weights;
  std::size_t bytes;
};

Experts on_rows(Experts experts, const Rows& rows) {
  const std::int64_t top_k = experts.top_k();
  experts.chain.x = rows.x;
  experts.chain.out = rows.results;
  experts.choices.ids = {rows.ids, rows.x.rows, top_k};
  experts.choices.weights = {rows.weights, rows.x.rows, top_k};
  experts.choices.id_type = IdType::kInt32;
  experts.choices.has_fp32_weights = true;
  return experts;
}

}  // namespace

bool fits_expert_rows(const Experts& experts, std::int64_t tokens) {
  return experts.top_k() > 0 && experts.chain.x.columns > 0 &&
         Rows(nullptr, experts, tokens).bytes <= kExpertRowBytes;
}

void run_spread_experts(const PeerGroup& group, const Experts& own, const Execution& execution,
                        const ConstVector& owners, std::span<const std::int64_t> tokens_by_rank,
                        std::uint32_t number, const WorkspaceSource& allocate) {
  const auto tokens_before = [&](int rank) {
    return std::reduce(tokens_by_rank.begin(), tokens_by_rank.begin() + rank);
  };
  const std::int64_t all_tokens = tokens_before(group.size());
  const std::int64_t first = tokens_before(group.rank());
  const Chain& chain = own.chain;
  const RankBarrier ranks = group.barrier(execution.options);

  Program program = lowered(execution, allocate, [&](Steps& steps) {
    auto* masks = static_cast<std::uint8_t*>(steps.arena.take(chain.x.rows));
    SharedChoices choices{chain.dtype, own.choices, owners, group.size(), {}, {}, masks};
    choices.choices.has_map = false;
    Sum there{.dtype = chain.dtype, .addend_count = 1, .target_masks = masks};
    Sum back{.dtype = chain.dtype, .addend_masks = masks};
    for (int rank = 0; rank < group.size(); ++rank) {
      const Rows rows(group.memory_of(rank), own, all_tokens);
      choices.ids[rank] = rows.ids + first * own.top_k();
      choices.weights[rank] = rows.weights + first * own.top_k();
      there.targets[there.target_count++] = rows_of(rows.x, first, chain.x.rows);
      back.addends[back.addend_count++] = rows_of(rows.results, first, chain.x.rows);
    }
    // The last call's closing barrier has freed the peers' rows.
    if (chain.x.rows > 0) {
      std::vector<Copy> copies;
      there.addends[0] = stage_rows(chain.x, copies, steps.arena);
      for (const Copy& copy : copies) steps.add(copy);
      steps.add(choices);
      steps.add(SumAfterBarrier{there});
    }
    Entry entry = group.entry(meeting_at(ranks, kEntered));
    entry.stamp = {chain.dtype, static_cast<std::uint32_t>(all_tokens), number};
    steps.add(entry);
    steps.add_experts(on_rows(own, Rows(group.memory_of(group.rank()), own, all_tokens)),
                      execution.options, kCallersQueue);
    steps.add_sum(back, chain.out, meeting_at(ranks, position_after(0)));
    steps.add(Exit{meeting_at(ranks, kFinished), false, chain.out});
  });
  throw_if_missed(group.miss_scope());
  group.take_turn(execution.stream, [&] { execute(program, execution, group.miss_scope()); });
  if (execution.device.is_cpu()) throw_if_missed(group.miss_scope());
}

ExpertDevices::ExpertDevices(std::vector<Processor> devices)
    : devices_(std::move(devices)),
      queues_(memory_of(devices_.front()).is_cpu() ? cpu::make_queues()
                                                   : gpu::make_queues({devices_})) {}

void ExpertDevices::run(std::span<const Experts> shares, const Execution& execution,
                        const WorkspaceSource& allocate) const {
  const Matrix& out = shares.front().chain.out;
  if (is_empty(out)) return;
  const int count = static_cast<int>(devices_.size());
  Program program = lowered(execution, allocate, [&](Steps& steps) {
    Sum sum{.dtype = shares.front().chain.dtype};
    for (int device = 0; device < count; ++device) {
      Experts share = shares[device];
      share.chain.out = steps.arena.take_matrix(out.rows, out.columns);
      sum.addends[sum.addend_count++] = share.chain.out;
      steps.add_experts(share, options_on(devices_[device], execution.options, count), device);
    }
    steps.add_sum(sum, out);
  });
  throw_if_missed();
  const gpu::CurrentDevice current(execution.device.gpu);
  queues_->take_turn(execution.stream, shared_from_this(),
                     [&] { execute(program, execution, {}, queues_.get()); });
  if (execution.device.is_cpu()) throw_if_missed();
}

}  // namespace tilepipe
