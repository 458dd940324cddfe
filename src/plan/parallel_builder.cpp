#include "plan/parallel_builder.hpp"

#include <algorithm>
#include <tuple>

namespace tilepipe {
namespace {

using Role = BufferPlan::Role;

bool overlap(const Place& a, const Place& b) {
  return a.buffer == b.buffer && a.columns.begin < b.columns.end && b.columns.begin < a.columns.end;
}

}  // namespace

std::optional<Place> Replicas::place_on(int device) const {
  const auto found = std::ranges::find(copies, device, &std::pair<int, Place>::first);
  return found == copies.end() ? std::nullopt : std::optional(found->second);
}

std::vector<Place> Replicas::places(Span columns) const {
  std::vector<Place> all;
  for (const auto& [device, place] : copies) all.push_back({place.buffer, columns});
  return all;
}

std::vector<Delivery> Replicas::deliveries(Span columns) const {
  std::vector<Delivery> all;
  for (const Place& place : places(columns)) all.push_back({place});
  return all;
}

ParallelBuilder::ParallelBuilder(ParallelPlan& plan, Step::Kind kind) : plan_(plan), kind_(kind) {
  end_steps();
  const Topology& topology = plan.topology;
  const std::int64_t width = plan.shape.layers().back().outputs;
  // Other processes cannot write the caller's y.
  const bool is_written_locally = topology.devices == 1 || kind == Step::Kind::kSummed ||
                                  (plan.strategy == Strategy::kTensor && topology.has_nccl);
  for (int device = 0; device < (topology.is_group ? topology.devices : 1); ++device) {
    output_.copies.emplace_back(device, topology.is_group && !is_written_locally
                                            ? scratch(device, width, false)
                                            : callers(Role::kOutput, device, width));
  }
}

Place ParallelBuilder::buffer(const BufferPlan& buffer) {
  plan_.buffers.push_back(buffer);
  return {static_cast<int>(plan_.buffers.size()) - 1, {0, buffer.width}};
}

Place ParallelBuilder::scratch(int device, std::int64_t width, bool has_flags) {
  return buffer({Role::kScratch, device, width, has_flags});
}

Replicas ParallelBuilder::activations(const std::vector<int>& devices, std::int64_t width,
                                      bool has_flags) {
  const bool is_fp8 = has_flags && traits(plan_.shape.main_loop()).quantizes_activations();
  Replicas replicas;
  for (const int device : devices)
    replicas.copies.emplace_back(device,
                                 buffer({Role::kScratch, device, width, has_flags, is_fp8}));
  return replicas;
}

Place ParallelBuilder::callers(Role role, int device, std::int64_t width) {
  const int holder = plan_.topology.is_group ? device : 0;
  const auto found = std::ranges::find_if(plan_.buffers, [&](const BufferPlan& each) {
    return each.role == role && each.device == holder;
  });
  if (found == plan_.buffers.end()) return buffer({role, holder, width});
  return {static_cast<int>(found - plan_.buffers.begin()), {0, width}};
}

Place ParallelBuilder::input(int device) {
  const Place x = callers(Role::kInput, device, plan_.shape.layers().front().inputs);
  if (plan_.buffers[x.buffer].device == device || plan_.topology.shares_memory) return x;
  // Every column tile reads it again, and L2 does not keep another GPU's memory.
  return fetch(device, x);
}

Place ParallelBuilder::fetch(int device, const Place& source) {
  const Place local = scratch(device, source.columns.size(), false);
  copy(device, source, local);
  return local;
}

Place ParallelBuilder::residual(int device, Span columns) {
  return {callers(Role::kResidual, device, plan_.shape.layers().back().outputs).buffer, columns};
}

bool ParallelBuilder::uses_copy_engines() const {
  // A rank has only the caller's stream.
  return plan_.strategy == Strategy::kMicroBatch && !plan_.topology.shares_memory &&
         !plan_.topology.is_group;
}

void ParallelBuilder::copy(int device, const Place& source, const Place& target) {
  add({.kind = Step::Kind::kCopy,
       .device = device,
       .on_copy_engine = uses_copy_engines(),
       .addends = {source},
       .targets = {target}});
}

Step& ParallelBuilder::multiply(const Shard& shard, const std::optional<Place>& input,
                                std::vector<Delivery> deliveries, bool finishes,
                                std::optional<Span> outputs) {
  const bool is_fused = kind_ != Step::Kind::kLibrary;
  int& open = open_steps_[shard.device];
  if (open < 0 || (!is_fused && input)) {
    open = static_cast<int>(plan_.steps.size());
    add({.kind = kind_, .device = shard.device});
  }
  // cuBLASLt writes to one place, and stores to a peer would hold its GEMM up.
  if (!is_fused && deliveries.size() > (uses_copy_engines() ? 0U : 1U)) {
    const auto local = std::ranges::find(deliveries, shard.device, [&](const Delivery& each) {
      return plan_.buffers[each.target.buffer].device;
    });
    const Place first = local != deliveries.end()
                            ? local->target
                            : scratch(shard.device, shard.outputs.size(), false);
    for (const Delivery& each : deliveries) {
      if (each.target.buffer != first.buffer) copy(shard.device, first, each.target);
    }
    deliveries = {{first}};
  }
  const auto number = std::ranges::find(plan_.shards, shard) - plan_.shards.begin();
  if (number == std::ssize(plan_.shards)) plan_.shards.push_back(shard);
  Step& step = plan_.steps[open];
  step.products.push_back({static_cast<int>(number), outputs.value_or(shard.outputs), input,
                           std::move(deliveries), finishes});
  return step;
}

void ParallelBuilder::end_steps() {
  open_steps_.assign(plan_.topology.devices, -1);
}

void ParallelBuilder::finish() {
  const int working_steps = static_cast<int>(plan_.steps.size());
  for (const auto& [device, place] : output_.copies) {
    if (plan_.buffers[place.buffer].role == Role::kScratch) {
      copy(device, place, callers(Role::kOutput, device, place.columns.size()));
    }
  }
  find_dependencies();
  repeat_for_micro_batches(working_steps);
}

void ParallelBuilder::find_dependencies() {
  std::vector<std::vector<std::pair<int, Place>>> writers(plan_.buffers.size());
  for (int index = 0; index < std::ssize(plan_.steps); ++index) {
    Step& step = plan_.steps[index];
    for (const Place& read : reads_of(step)) {
      std::vector<int>& list = plan_.buffers[read.buffer].has_flags ? step.beside : step.after;
      for (const auto& [writer, written] : writers[read.buffer]) {
        if (queue_of(plan_, plan_.steps[writer]) != queue_of(plan_, step) &&
            overlap(read, written) && std::ranges::count(list, writer) == 0) {
          list.push_back(writer);
        }
      }
    }
    for (const Place& written : writes_of(step))
      writers[written.buffer].emplace_back(index, written);
  }
}

void ParallelBuilder::repeat_for_micro_batches(int working_steps) {
  const std::vector<Step> steps = std::exchange(plan_.steps, {});
  const int count = static_cast<int>(steps.size());
  const auto delay_of = [&](int index) {
    // The copies into y come after all the work, or a rank would wait there for each micro-batch.
    if (index >= working_steps) return plan_.micro_batches;
    // x is fetched one micro-batch ahead, or it would queue behind results that are still to come.
    const Step& step = steps[index];
    const bool fetches_x =
        step.on_copy_engine && plan_.buffers[step.addends.front().buffer].role == Role::kInput;
    return fetches_x ? -1 : 0;
  };
  std::vector<std::tuple<int, int, int>> order;
  for (int micro_batch = 0; micro_batch < plan_.micro_batches; ++micro_batch) {
    for (int index = 0; index < count; ++index) {
      order.emplace_back(micro_batch + delay_of(index), index, micro_batch);
    }
  }
  std::ranges::sort(order);

  std::vector<int> new_indices(order.size());
  for (const auto& [turn, index, micro_batch] : order) {
    const auto moved = std::span(new_indices).subspan(steps.size() * micro_batch);
    Step step = steps[index];
    step.micro_batch = micro_batch;
    for (int& earlier : step.after) earlier = moved[earlier];
    for (int& earlier : step.beside) earlier = moved[earlier];
    moved[index] = static_cast<int>(plan_.steps.size());
    add(std::move(step));
  }
}

}  // namespace tilepipe
