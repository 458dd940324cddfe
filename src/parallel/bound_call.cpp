#include "parallel/bound_call.hpp"

#include <algorithm>
#include <utility>

#include "core/slice.hpp"
#include "core/view.hpp"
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

/// Only the Hopper kernel has links. It also takes quantised weights whatever the tuner may have
/// found, and its schedule takes all that runs on the CPU, so that the workspace that was set aside
/// stays enough.
Execution for_products(Execution execution, const Step& step, const ChainShape& shape) {
  if (step.kind == Step::Kind::kSummed) return execution;
  const bool is_fused = step.kind == Step::Kind::kFused;
  if (is_fused || execution.device.is_cpu() || traits(shape.main_loop()).is_quantized())
    execution.options.kernel = Kernel::kHopper;
  execution.options.pipelined |= is_fused;
  return execution;
}

/// Our own back ends stand in for cuBLASLt on the CPU, and for quantised weights.
void add_unlinked(Lowering& lowering, const Chain& chain, const gpu::CublasLtChoice& choice,
                  Device device) {
  if (device.is_cpu() || chain.layers().front().scales) return lowering.add(chain);
  lowering.add_on_cublaslt(chain, choice);
}

}  // namespace

BoundCall::BoundCall(const ParallelBlock::State& block, const Variant& variant,
                     const ParallelCall& request, const ParallelOverrides& forced, Program& program)
    : mesh(*block.mesh),
      plan(plan_for(mesh, variant.plan, request.x.rows, request.dtype)),
      call(request),
      overrides(forced),
      block_(block),
      variant_(variant),
      program_(program),
      dtype_(call.dtype.value_or(mesh.dtype)),
      needs_epoch_(plan.topology.is_group || is_fused(plan.strategy)),
      buffers_(scratch_of(mesh, plan)) {
  for (int buffer = 0; buffer < std::ssize(plan.buffers) && call.x.rows > 0; ++buffer) {
    if (plan.buffers[buffer].device == mesh.home) bind_callers_tensor(buffer);
  }
}

bool BoundCall::is_out_of_reach(int buffer, const void* data) const {
  const auto is_a_peers = [&](const Step& step) {
    return step.device != mesh.home && touches(step, buffer);
  };
  if (plan.topology.shares_memory || plan.topology.is_group ||
      std::ranges::none_of(plan.steps, is_a_peers)) {
    return false;
  }
  return mesh.overrides.separate_memories || !gpu::is_open_to_peers(data);
}

void BoundCall::bind_callers_tensor(int buffer) {
  const auto bind_input = [&](const ConstMatrix& view, const Matrix& spare) {
    // A row pass reads whole 16 bytes, which must not reach past the caller's tensor.
    const bool is_read_too_far = traits(plan.shape.main_loop()).quantizes_activations() &&
                                 plan.buffers[buffer].role == BufferPlan::Role::kInput &&
                                 view.columns % kStoreUnit != 0;
    const bool is_staged =
        !has_aligned_rows(view) || is_read_too_far || is_out_of_reach(buffer, view.data);
    buffers_[buffer].values = is_staged ? rows_of(spare, 0, view.rows) : as_buffer(view);
    if (is_staged) staged_inputs_.push_back({view, buffers_[buffer].values});
  };
  const BufferPlan::Role role = plan.buffers[buffer].role;
  if (role == BufferPlan::Role::kInput) bind_input(call.x, mesh.staging.x);
  if (role == BufferPlan::Role::kResidual && call.residual) {
    bind_input(*call.residual, mesh.staging.residual);
  }
  if (role != BufferPlan::Role::kOutput) return;

  // With more layers, a row of x has been read in full before any of its output exists.
  const bool is_still_read = plan.shape.layer_count == 1 && may_overlap(call.x, call.out);
  const bool has_whole_stores = call.out.columns * kElementBytes % 16 == 0;
  const bool is_staged = is_still_read || !has_whole_stores || !has_aligned_rows(call.out) ||
                         is_out_of_reach(buffer, call.out.data);
  buffers_[buffer].values = is_staged ? rows_of(mesh.staging.out, 0, call.out.rows) : call.out;
  if (is_staged) staged_output_ = Copy{buffers_[buffer].values, call.out};
}

Execution BoundCall::execution(int device) const {
  Execution result = mesh.devices[device].execution(call.stream);
  if (variant_.is_trial) {
    // A rank may be late only because it is still loading kernels.
    constexpr double kLeastTrialTimeoutS = 30;
    result.options.timeout_s = std::max(kLeastTrialTimeoutS, result.options.timeout_s.value_or(0));
    result.options.on_timeout = OnTimeout::kNan;
  }
  return result;
}

Entry BoundCall::entry(int device) const {
  const MeshDevice& member = mesh.devices[device];
  return {member.signals, member.flags.data(), static_cast<std::uint32_t>(member.flags.size())};
}

StampSource BoundCall::stamp() const {
  constexpr std::uint32_t kMixer = 1021;
  const std::uint32_t kind = 2 * static_cast<std::uint32_t>(dtype_) + (call.residual ? 1 : 0);
  StampSource source{dtype_, static_cast<std::uint32_t>(call.x.rows),
                     (mesh.refusals * kMixer + block_.number) * kMixer + kind};
  for (int i = 0; i < kStampSamples && call.x.rows > 0; ++i) {
    const ConstMatrix& tensor = call.residual && i % 4 == 1 ? *call.residual : call.x;
    const std::int64_t row = (tensor.rows - 1) * i / (kStampSamples - 1);
    const std::int64_t column = std::int64_t{i} * kMixer % tensor.columns;
    source.samples[i] = static_cast<const std::uint16_t*>(tensor.data) + row * tensor.row_stride +
                        column * tensor.column_stride;
  }
  return source;
}

void BoundCall::add(Action action, int device, int queue) const {
  const Execution where = execution(device);
  program_.push_back({std::move(action), where.device, where.options, queue});
}

void BoundCall::prepare(int device, int queue) const {
  const MeshDevice& member = mesh.devices[device];
  const auto fill = [&](void* data, std::size_t bytes, std::uint32_t value) {
    if (bytes == 0) return;
    add(Fill{{static_cast<std::uint32_t*>(data), bytes / sizeof(value)}, value}, device, queue);
  };
  if (overrides.poisons) {
    fill(member.scratch.data(), member.scratch.size(), kPoisonWord);
    fill(member.launch_workspace.data(), member.launch_workspace.bytes(), kPoisonWord);
    if (device == mesh.home) {
      fill(mesh.staging.memory.data(), mesh.staging.memory.bytes(), kPoisonWord);
    }
  }
  if (overrides.epoch) {
    // As a call with this epoch would leave them, had it used every flag.
    fill(&member.signals->header, sizeof(LinkHeader), *overrides.epoch);
    fill(member.flags.data(), member.flags.size_bytes(), *overrides.epoch);
  }
}

void BoundCall::sleep_if_slowed(int device, int queue) const {
  if (device == overrides.slowed_device) add(Sleep{overrides.delay_ns}, device, queue);
}

/// The caller's stream has all SMs, and the sum's kernel is the faster copy where it applies.
void BoundCall::add_copy(const Copy& copy) const {
  if (mesh.device().is_cpu() || !has_aligned_rows(copy.source) || !has_aligned_rows(copy.target)) {
    program_.push_back({copy, mesh.device()});
  } else {
    const Sum sum{dtype_, Activation::kIdentity, 1, 1, {copy.source}, {copy.target}};
    program_.push_back({SumAfterBarrier{sum}, mesh.device()});
  }
}

void BoundCall::stage_inputs() const {
  for (const Copy& copy : staged_inputs_) add_copy(copy);
}

void BoundCall::deliver_output() const {
  if (staged_output_) add_copy(*staged_output_);
}

bool BoundCall::runs(const Step& step) const {
  const bool is_omitted = (step.kind == Step::Kind::kFused || step.kind == Step::Kind::kSummed) &&
                          step.device == overrides.omitted_device;
  return !is_omitted && tokens_of(plan, step, call.x.rows).size() > 0;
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

Sum BoundCall::sum_of(const Step& step) const {
  Sum sum{.dtype = dtype_};
  for (const Inlet& addend : addends_of(step)) sum.addends[sum.addend_count++] = addend.values;
  for (const Place& target : step.targets) {
    sum.targets[sum.target_count++] = view_of(target, step).values;
  }
  if (needs_epoch_) sum.header = &mesh.devices[step.device].signals->header;
  if (step.kind != Step::Kind::kSum) return sum;
  sum.activation = plan.shape.layers()[step.layer].activation;
  if (const void* bias = block_.weights.bias_of(step.device, step.layer)) {
    sum.bias = static_cast<const std::uint16_t*>(bias) + step.columns.begin;
  }
  return sum;
}

PeerSums BoundCall::peers_of(const Step& step) const {
  const MeshDevice& own = mesh.devices[step.device];
  const int devices = plan.topology.devices;
  PeerSums peers{.header = &own.signals->header,
                 .device = step.device,
                 .devices = devices,
                 .sender_words = static_cast<int>(own.inbox.size() / devices),
                 .timeout_ns = timeout_ns(execution(step.device))};
  for (int device = 0; device < (plan.topology.is_group ? devices : 1); ++device)
    peers.inboxes[device] = mesh.devices[device].inbox.data();
  return peers;
}

void BoundCall::add_products(int index, int queue) const {
  const Step& step = plan.steps[index];
  const ChainShape shape = shape_of(plan, step, call.x.rows);
  Chain chain{.operation = block_.operation, .dtype = dtype_};
  Links links{.header = &mesh.devices[step.device].signals->header,
              .device = step.device,
              .addends = addends_of(step),
              .link_gb_per_s = link_gb_per_s(plan_target(execution(step.device)).machine)};
  gpu::CublasLtChoice choice{};
  for (const Product& product : step.products) {
    const int stage = chain.layer_count++;
    Layer& layer = chain.layers()[stage];
    layer = block_.weights.layer_of(plan.shards[product.shard], product.outputs);
    layer.activation = shape.layers()[stage].activation;
    if (!product.finishes) layer.bias = layer.gate_bias = std::nullopt;
    choice[stage] = variant_.library[plan.shards[product.shard].layer];

    if (product.input) {
      const BufferView view = view_of(*product.input, step);
      links.stages[stage].input = {view.values, view.flags, view.scales};
    }
    for (const Delivery& delivery : product.deliveries) {
      const BufferView view = view_of(delivery.target, step);
      links.stages[stage].outlets.push_back(
          {view.values, view.flags, static_cast<int>(delivery.first_column), view.scales});
      links.stages[stage].crosses_link |=
          !plan.topology.shares_memory &&
          plan.buffers[delivery.target.buffer].device != step.device;
    }
  }

  const bool is_fused = step.kind == Step::Kind::kFused;
  const auto found = overrides.steps.find(index);
  Overrides forced = is_fused && found != overrides.steps.end() ? found->second : Overrides{};
  if (is_fused && step.device == overrides.slowed_device) {
    forced.probe = forced.probe.value_or(Probe{});
    forced.probe->delayed_stage = shape.layer_count - 1;
    forced.probe->delay_ns = overrides.delay_ns;
  }
  const Execution where = for_products(execution(step.device), step, shape);
  Lowering lowering(block_.operation, program_, where, forced, queue);
  if (is_fused) {
    lowering.add_linked(chain, shape, std::move(links), has_row_pass(plan, step));
  } else {
    chain.x = links.stages.front().input.values;
    chain.out = links.stages[chain.layer_count - 1].outlets.front().values;
    if (!links.addends.empty()) chain.residual = links.addends.front().values;
    step.kind == Step::Kind::kSummed ? lowering.add_summed(chain, peers_of(step))
                                     : add_unlinked(lowering, chain, choice, where.device);
  }
  if (lowering.workspace_bytes() > where.workspace.bytes) {
    refuse(block_.operation, "a step needs {} bytes of workspace, but has {}",
           lowering.workspace_bytes(), where.workspace.bytes);
  }
}

void BoundCall::add_step(int index, int queue, const RankBarrier& barrier) const {
  const Step& step = plan.steps[index];
  const bool is_by_driver =
      step.kind == Step::Kind::kCopy && (step.on_copy_engine || plan.topology.copies_by_driver);
  if (step.products.empty() && step.kind != Step::Kind::kAllReduce && !is_by_driver) {
    return add(SumAfterBarrier{sum_of(step), barrier}, step.device, queue);
  }
  if (barrier.own != nullptr) add(barrier, step.device, queue);
  if (!step.products.empty()) return add_products(index, queue);
  const Sum sum = sum_of(step);
  const Matrix& target = sum.targets[0];
  if (is_by_driver) return add(DriverCopy{{sum.addends[0], target}}, step.device, queue);
  // The padding of each row is summed too, which makes it one dense reduction.
  const auto count = static_cast<std::size_t>(target.rows * target.row_stride);
  add(AllReduce{mesh.nccl.get(), {target.data, count, dtype_}}, step.device, queue);
}

std::size_t workspace_size(const ParallelPlan& plan, const Step& step, std::int64_t tokens,
                           Device device) {
  const ChainShape shape = shape_of(plan, step, tokens);
  Arena arena;
  if (step.kind == Step::Kind::kFused) {
    if (has_row_pass(plan, step))
      take_row_pass(arena, {nullptr, shape.tokens, shape.layers().front().inputs},
                    shape.main_loop());
    bind_workspace(Chain{}, shape, arena);
    return arena.bytes_needed();
  }

  // Only the layouts of its operands count.
  std::optional<WeightScales> scales;
  if (const MainLoopTraits loop = traits(shape.main_loop()); loop.is_quantized()) {
    scales = WeightScales{{.recipe = loop.typical_recipe, .row_stride = 0, .matrix_stride = 0}};
  }
  Chain chain{.operation = "parallel block",
              .x = arena.take_matrix(shape.tokens, shape.layers().front().inputs),
              .layer_count = shape.layer_count,
              .out = arena.take_matrix(shape.tokens, shape.layers().back().outputs)};
  for (int i = 0; i < shape.layer_count; ++i) {
    const LayerShape& layer = shape.layers()[i];
    Layer& made = chain.layers()[i];
    made = {.weight = arena.take_matrix(layer.outputs, layer.inputs),
            .activation = layer.activation,
            .scales = scales};
    if (!layer.gated) continue;
    made.gate = arena.take_matrix(layer.outputs, layer.inputs);
    made.gate_scales = scales;
  }
  Program unused;
  const Execution where = for_products({device}, step, shape);
  Lowering lowering(chain.operation, unused, where);
  step.kind == Step::Kind::kSummed ? lowering.add_summed(chain, {})
                                   : add_unlinked(lowering, chain, {}, device);
  return lowering.workspace_bytes();
}

const ParallelPlan& plan_for(const Mesh& mesh, const ParallelPlan& plan, std::int64_t tokens,
                             std::optional<DType> dtype) {
  if (!plan.for_few_tokens || tokens > most_summed_tokens(plan)) return plan;
  const ParallelPlan& few = *plan.for_few_tokens;
  const Execution execution = mesh.devices[mesh.home].execution(nullptr);
  return decodes_chain(execution, dtype.value_or(mesh.dtype),
                       shape_of(few, few.steps.back(), tokens))
             ? few
             : plan;
}

Plan linked_plan(const ChainShape& shape, const Execution& execution) {
  return choose_plan(shape, plan_target(for_products(execution, {}, shape)));
}

}  // namespace tilepipe
