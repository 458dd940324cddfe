#include "parallel/bound_call.hpp"

#include <algorithm>
#include <utility>

#include "core/slice.hpp"
#include "parallel/device_work.hpp"
#include "parallel/window.hpp"

namespace tilepipe {
namespace {

/// Not a number in both halves and both formats.
constexpr std::uint32_t kPoisonWord = 0xFFFFFFFF;

bool touches(const Step& step, int buffer) {
  const auto is_there = [&](const Place& place) { return place.buffer == buffer; };
  return std::ranges::any_of(reads_of(step), is_there) ||
         std::ranges::any_of(writes_of(step), is_there);
}

/// Inputs are bound like all other buffers, and no plan writes to them.
Matrix as_buffer(const ConstMatrix& view) {
  return {const_cast<void*>(view.data), view.rows, view.columns, view.row_stride,
          view.column_stride};
}

}  // namespace

BoundCall::BoundCall(const ParallelBlock::State& block, const Way& way, const ParallelCall& request,
                     const ParallelOverrides& forced)
    : team(*block.team),
      plan(way.plan),
      call(request),
      overrides(forced),
      block_(block),
      way_(way),
      dtype_(call.dtype.value_or(team.dtype)),
      needs_epoch_(plan.topology.is_group || is_fused(plan.strategy)),
      buffers_(scratch_of(team, plan)) {
  for (int buffer = 0; buffer < std::ssize(plan.buffers) && call.x.rows > 0; ++buffer) {
    if (plan.buffers[buffer].device == team.home) bind_callers_tensor(buffer);
  }
}

bool BoundCall::is_out_of_reach(int buffer, [[maybe_unused]] const void* data) const {
  const auto is_a_peers = [&](const Step& step) {
    return step.device != team.home && touches(step, buffer);
  };
  if (plan.topology.shares_memory || plan.topology.is_group ||
      std::ranges::none_of(plan.steps, is_a_peers)) {
    return false;
  }
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (!team.overrides.separate_memories) return !gpu::is_open_to_peers(data);
  }
  return true;
}

void BoundCall::bind_callers_tensor(int buffer) {
  const auto bind_input = [&](const ConstMatrix& view, const Matrix& spare) {
    // A row pass reads whole 16 bytes, which must not reach past the caller's tensor.
    const bool is_read_too_far = plan.shape.precision() == Precision::kFp8 &&
                                 plan.buffers[buffer].role == BufferPlan::Role::kInput &&
                                 view.columns % kStoreUnit != 0;
    const bool is_staged =
        !has_aligned_rows(view) || is_read_too_far || is_out_of_reach(buffer, view.data);
    buffers_[buffer].values = is_staged ? rows_of(spare, 0, view.rows) : as_buffer(view);
    if (is_staged) staged_inputs_.push_back({view, buffers_[buffer].values});
  };
  const BufferPlan::Role role = plan.buffers[buffer].role;
  if (role == BufferPlan::Role::kInput) bind_input(call.x, team.staging.x);
  if (role == BufferPlan::Role::kResidual && call.residual) {
    bind_input(*call.residual, team.staging.residual);
  }
  if (role != BufferPlan::Role::kOutput) return;

  // With more layers, a row of x has been read in full before any of its output exists.
  const bool is_still_read = plan.shape.layer_count == 1 && may_overlap(call.x, call.out);
  const bool has_whole_stores = call.out.columns * kElementBytes % 16 == 0;
  const bool is_staged = is_still_read || !has_whole_stores || !has_aligned_rows(call.out) ||
                         is_out_of_reach(buffer, call.out.data);
  buffers_[buffer].values = is_staged ? rows_of(team.staging.out, 0, call.out.rows) : call.out;
  if (is_staged) staged_output_ = Copy{buffers_[buffer].values, call.out};
}

Execution BoundCall::execution(int device, CUstream_st* stream) const {
  Execution result = team.members[device].execution(stream);
  result.options.timeout_s = way_.timeout_s.value_or(result.options.timeout_s);
  return result;
}

Entry BoundCall::entry(int device) const {
  const Member& member = team.members[device];
  return {member.signals, member.flags.data(), static_cast<std::uint32_t>(member.flags.size())};
}

void BoundCall::prepare(int device, CUstream_st* stream) const {
  const Member& member = team.members[device];
  const auto fill = [&](void* data, std::size_t bytes, std::uint32_t value) {
    run_fill({static_cast<std::uint32_t*>(data), bytes / sizeof(value)}, value,
             execution(device, stream));
  };
  if (overrides.poisons) {
    fill(member.scratch.data(), member.scratch.size(), kPoisonWord);
    fill(member.launch_workspace.data(), member.launch_workspace.bytes(), kPoisonWord);
    if (device == team.home) {
      fill(team.staging.memory.data(), team.staging.memory.bytes(), kPoisonWord);
    }
  }
  if (overrides.epoch) {
    // As a call with this epoch would leave them, had it used every flag.
    fill(&member.signals->header, sizeof(LinkHeader), *overrides.epoch);
    fill(member.flags.data(), member.flags.size_bytes(), *overrides.epoch);
  }
}

void BoundCall::sleep_if_slowed(int device, CUstream_st* stream) const {
  if (device == overrides.slowed_device) run_sleep(overrides.delay_ns, execution(device, stream));
}

void BoundCall::stage_inputs() const {
  for (const Copy& copy : staged_inputs_) {
    run_copy(dtype_, copy, {team.device(), call.stream});
  }
}

void BoundCall::deliver_output() const {
  if (staged_output_) run_copy(dtype_, *staged_output_, {team.device(), call.stream});
}

bool BoundCall::runs(const Step& step) const {
  const bool is_omitted =
      step.kind == Step::Kind::kFused && step.device == overrides.omitted_device;
  return !is_omitted && tokens_of(plan, step, call.x.rows).size() > 0;
}

bool BoundCall::holds_meetings(const Step& step) {
  return step.kind == Step::Kind::kSum || step.kind == Step::Kind::kCopy;
}

BufferView BoundCall::view_of(const Place& place, const Step& step) const {
  const Span tokens = tokens_of(plan, step, call.x.rows);
  BufferView view = buffers_[place.buffer];
  const bool is_fp8 = plan.buffers[place.buffer].is_fp8;
  view.values = window_of(view.values, tokens, place.columns, is_fp8 ? 1 : kElementBytes);
  if (is_fp8)
    view.scales.data += place.columns.begin / kTokenScaleValues * view.scales.stride + tokens.begin;
  if (view.flags.first != nullptr) {
    view.flags.first = view.flags.row(static_cast<int>(tokens.begin / kTileRows)) +
                       place.columns.begin / kLinkColumns;
  }
  return view;
}

std::vector<Inlet> BoundCall::addends_of(const Step& step) const {
  std::vector<Inlet> addends;
  const auto add = [&](const Place& place) {
    const BufferView view = view_of(place, step);
    addends.push_back({view.values, view.flags});
  };
  std::ranges::for_each(step.addends, add);
  if (step.residual && call.residual) add(*step.residual);
  return addends;
}

LinkedLaunch BoundCall::launch_of(const Step& step) const {
  LinkedLaunch launch{.chain = {.operation = block_.operation, .dtype = dtype_},
                      .shape = shape_of(plan, step, call.x.rows),
                      .links = {.header = &team.members[step.device].signals->header,
                                .device = step.device,
                                .addends = addends_of(step)},
                      .has_row_pass = has_row_pass(plan, step)};
  for (const Product& product : step.products) {
    const int stage = launch.chain.layer_count++;
    Layer& layer = launch.chain.layers()[stage];
    layer = block_.weights.layer_of(plan.shards[product.shard]);
    layer.activation = launch.shape.layers()[stage].activation;
    if (!product.finishes) layer.bias = layer.gate_bias = std::nullopt;

    StageLinks& links = launch.links.stages[stage];
    if (product.input) {
      const BufferView view = view_of(*product.input, step);
      links.input = {view.values, view.flags, view.scales};
    }
    for (const Delivery& delivery : product.deliveries) {
      const BufferView view = view_of(delivery.target, step);
      links.outlets.push_back(
          {view.values, view.flags, static_cast<int>(delivery.first_column), view.scales});
    }
  }
  return launch;
}

Sum BoundCall::sum_of(const Step& step) const {
  Sum sum{.dtype = dtype_};
  for (const Inlet& addend : addends_of(step)) sum.addends[sum.addend_count++] = addend.values;
  for (const Place& target : step.targets) {
    sum.targets[sum.target_count++] = view_of(target, step).values;
  }
  if (needs_epoch_) sum.header = &team.members[step.device].signals->header;
  if (step.kind == Step::Kind::kCopy) return sum;
  sum.activation = plan.shape.layers()[step.layer].activation;
  if (const void* bias = block_.weights.bias_of(step.device, step.layer)) {
    sum.bias = static_cast<const std::uint16_t*>(bias) + step.columns.begin;
  }
  return sum;
}

void BoundCall::run_fused(int index, const Execution& execution) const {
  const Step& step = plan.steps[index];
  LinkedLaunch launch = launch_of(step);
  const auto found = overrides.steps.find(index);
  Overrides forced = found == overrides.steps.end() ? Overrides{} : found->second;
  if (step.device == overrides.slowed_device) {
    forced.probe = forced.probe.value_or(Probe{});
    forced.probe->delayed_stage = launch.shape.layer_count - 1;
    forced.probe->delay_ns = overrides.delay_ns;
  }
  run_linked(std::move(launch), execution, forced);
}

void BoundCall::run_on_library(const Step& step, const Execution& execution) const {
  const LinkedLaunch launch = launch_of(step);
  const Links& links = launch.links;
  Chain chain = launch.chain;
  chain.x = links.stages.front().input.values;
  chain.out = links.stages[chain.layer_count - 1].outlets.front().values;
  if (!links.addends.empty()) chain.residual = links.addends.front().values;
  gpu::CublasLtChoice choice{};
  for (int stage = 0; stage < chain.layer_count; ++stage) {
    choice[stage] = way_.library[plan.shards[step.products[stage].shard].layer];
  }
  run_library(chain, choice, execution);
}

void BoundCall::run_step(int index, CUstream_st* stream, const Meeting& meeting) const {
  const Step& step = plan.steps[index];
  const Execution where = execution(step.device, stream);
  if (step.kind == Step::Kind::kFused) return run_fused(index, where);
  if (step.kind == Step::Kind::kLibrary) return run_on_library(step, where);
  const Sum sum = sum_of(step);
  if constexpr (TILEPIPE_HAS_CUDA) {
    const bool lacks_peer_access = step.kind == Step::Kind::kCopy && sum.addend_count == 1 &&
                                   !team.verdict.has_links && !plan.topology.is_group;
    if (!where.device.is_cpu() && (step.on_copy_engine || lacks_peer_access)) {
      return gpu::copy_by_driver({sum.addends[0], sum.targets[0]}, stream);
    }
  }
  run_sum(sum, meeting, where);
}

void BoundCall::all_reduce(std::span<const std::pair<int, CUstream_st*>> steps) const {
  std::vector<gpu::Contribution> parts;
  Matrix values;
  for (const auto& [index, stream] : steps) {
    values = view_of(plan.steps[index].targets.front(), plan.steps[index]).values;
    parts.push_back({values.data, stream});
  }
  // The padding of each row is summed too, which makes it one dense reduction.
  if constexpr (TILEPIPE_HAS_CUDA) {
    gpu::sum_by_nccl(*team.nccl, parts, dtype_, values.rows * values.row_stride);
  }
}

}  // namespace tilepipe
