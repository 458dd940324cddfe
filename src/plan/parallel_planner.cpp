// Turns a strategy into shards, buffers and steps.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "plan/parallel_builder.hpp"

namespace tilepipe {
namespace {

using Kind = Step::Kind;

Span counted_from(std::int64_t origin, Span span) {
  return {span.begin - origin, span.end - origin};
}

/// Wide enough for whole tiles where the layer has room for that, and never splits a block of
/// scales.
std::int64_t cutting_unit(std::int64_t width, int parts, MainLoop main_loop) {
  std::int64_t unit = kMaxTileWidth;
  while (unit > block_k(main_loop) && width < 16 * unit * parts) unit /= 2;
  return unit;
}

/// Part `index` of `parts` nearly equal ones. The last ones may be empty.
Span even_part(std::int64_t width, int index, int parts, MainLoop main_loop) {
  const std::int64_t unit = cutting_unit(width, parts, main_loop);
  const auto start_of = [&](int part) {
    return std::min(width, ceil_div(ceil_div(width, unit) * part, parts) * unit);
  };
  return {start_of(index), start_of(index + 1)};
}

double work_of(const Shard& shard, const ChainShape& shape) {
  return static_cast<double>(shard.inputs.size() * shard.outputs.size()) *
         (shape.layers()[shard.layer].gated ? 2 : 1);
}

/// Lays the layers' output columns end to end, and gives each device the same work. The layers are
/// consecutive, and each shard's device counts from `first_device`. The last device also takes the
/// first `lead` of the work, in units of one device's.
std::vector<Shard> level(const std::vector<Shard>& layers, const ChainShape& shape,
                         int first_device, int devices, double lead = 0) {
  double share = 0;
  for (const Shard& layer : layers) share += work_of(layer, shape) / devices;

  std::vector<Shard> shards;
  double before = 0;
  for (const Shard& layer : layers) {
    const Span columns = layer.outputs;
    const double work = work_of(layer, shape);
    const std::int64_t unit =
        cutting_unit(columns.size(), static_cast<int>(std::ceil(work / share)), shape.main_loop());
    const auto start_of = [&](int device) {
      // A sliver of a layer costs a stage and a link, and saves next to nothing.
      const double sliver = std::min(share / 32, work / 2);
      const double into = (device + lead) * share - before;
      if (device < 0 || into < sliver) return columns.begin;
      if (device == devices || into > work - sliver) return columns.end;
      const double units =
          into / work * static_cast<double>(columns.size()) / static_cast<double>(unit);
      return std::min<std::int64_t>(columns.end, columns.begin + std::llround(units) * unit);
    };
    for (int device = -1; device < devices; ++device) {
      const Span part{start_of(device), start_of(device + 1)};
      if (part.size() > 0)
        shards.push_back(
            {first_device + (device + devices) % devices, layer.layer, layer.inputs, part});
    }
    before += work;
  }
  return shards;
}

std::vector<int> devices_of(const std::vector<Shard>& shards, int layer) {
  std::vector<int> devices;
  for (const Shard& shard : shards) {
    if (shard.layer == layer) devices.push_back(shard.device);
  }
  return devices;
}

/// Some columns, and the device or the pair that has them.
struct Part {
  int index;
  Span columns;
};

/// Goes through the layers. Each part of it reads `input_` and writes `results_`.
class Planner {
 public:
  Planner(ParallelPlan& plan, Kind kind)
      : plan_(plan),
        builder_(plan, kind),
        devices_(plan.topology.devices),
        layers_(plan.shape.layer_count),
        main_loop_(plan.shape.main_loop()) {}

  void plan_pipeline() {
    std::vector<Shard> layers;
    for (int layer = 0; layer < layers_; ++layer)
      layers.push_back(by_outputs(0, layer, outputs_of(layer)));
    const std::vector<Shard> shards = level(layers, plan_.shape, 0, devices_, lead_for(layers));
    for (int layer = 0; layer < layers_; ++layer) {
      const std::vector<int> next = devices_of(shards, layer + 1);
      const bool stays = next.size() == 1 && next == devices_of(shards, layer);
      move_on(layer, stays ? std::vector<int>() : next, plan_.strategy != Strategy::kMicroBatch);
      for (const Shard& shard : shards) {
        if (shard.layer != layer) continue;
        finish_columns(shard, input_on(shard));
        // The lead is a launch of its own, so that no launch waits for a later one.
        if (shard == shards.front() && shard.device != 0 && !stays) builder_.end_steps();
      }
    }
    builder_.finish();
  }

  /// Layers go in pairs: the first is cut by outputs and the second by inputs, so that only the
  /// second needs a reduction. An odd last layer is cut by outputs.
  void plan_tensor() {
    std::vector<int> everyone(devices_);
    std::iota(everyone.begin(), everyone.end(), 0);
    // A stage with addends cannot write FP8, and the pass that then quantises awaits no tiles.
    const bool has_flags =
        plan_.strategy == Strategy::kTensorPipelined && !traits(main_loop_).quantizes_activations();
    for (int first = 0; first < layers_; first += 2) {
      move_on(std::min(first + 1, layers_ - 1), everyone, has_flags);
      if (first + 1 == layers_) {
        plan_odd_layer(first);
      } else if (plan_.strategy == Strategy::kTensorPipelined) {
        plan_fused_reduction(first, first + 1);
      } else if (plan_.strategy == Strategy::kHybrid) {
        plan_pipelined_pairs(first, first + 1);
      } else {
        plan_library_pair(first, first + 1);
      }
      builder_.end_steps();
    }
    builder_.finish();
  }

  /// The same for two layers, as one launch on each device. The first device comes last, since in a
  /// process it alone waits. False if the layers are too narrow for some device.
  bool plan_summed_pair() {
    const std::vector<Part> workers = parts_of(outputs_of(0).end, devices_);
    if (std::ssize(workers) < devices_) return false;
    for (auto worker = workers.rbegin(); worker != workers.rend(); ++worker) {
      const auto& [device, middle] = *worker;
      const Shard shard = by_outputs(device, 0, middle);
      builder_.multiply(shard, input_on(shard), {});
      const Shard second{device, 1, middle, outputs_of(1)};
      if (const std::optional<Place> y = builder_.output().place_on(device)) {
        builder_.multiply(second, std::nullopt, {{*y}}).residual =
            residual_of(1, device, y->columns);
      } else {
        multiply_partial(second, std::nullopt);
      }
    }
    builder_.finish();
    return true;
  }

 private:
  [[nodiscard]] Span inputs_of(int layer) const { return {0, plan_.shape.layers()[layer].inputs}; }
  [[nodiscard]] Span outputs_of(int layer) const {
    return {0, plan_.shape.layers()[layer].outputs};
  }
  [[nodiscard]] Shard by_outputs(int device, int layer, Span columns) const {
    return {device, layer, inputs_of(layer), columns};
  }

  /// A pipeline's second device idles while it fills, and the first while it drains. In an
  /// interleaved one the second starts on part of layer 0, and the first ends on part of layer 1.
  /// That pays where both have x.
  [[nodiscard]] double lead_for(const std::vector<Shard>& layers) const {
    constexpr double kFirstDevicesShareOfLayer0 = 0.75;
    const bool both_have_x = plan_.topology.is_group || plan_.topology.shares_memory;
    if (plan_.strategy == Strategy::kMicroBatch || devices_ != 2 || layers_ != 2 || !both_have_x)
      return 0;
    const double first = work_of(layers[0], plan_.shape);
    const double share = (first + work_of(layers[1], plan_.shape)) / 2;
    return std::max(0.0, first / share - kFirstDevicesShareOfLayer0);
  }

  [[nodiscard]] std::vector<Part> parts_of(std::int64_t width, int count) const {
    std::vector<Part> parts;
    for (int index = 0; index < count; ++index) {
      const Span columns = even_part(width, index, count, main_loop_);
      if (columns.size() > 0) parts.push_back({index, columns});
    }
    return parts;
  }

  /// Makes room for the results of `layer` on the devices that read them.
  void move_on(int layer, const std::vector<int>& readers, bool has_flags) {
    input_ = std::exchange(results_,
                           layer + 1 == layers_
                               ? builder_.output()
                               : builder_.activations(readers, outputs_of(layer).end, has_flags));
  }

  std::optional<Place> input_on(const Shard& shard) {
    std::optional<Place> place =
        shard.layer == 0 ? builder_.input(shard.device) : input_.place_on(shard.device);
    if (place) place->columns = shard.inputs;
    return place;
  }

  std::optional<Place> residual_of(int layer, int device, Span columns) {
    return layer + 1 == layers_ ? std::optional(builder_.residual(device, columns)) : std::nullopt;
  }

  void finish_columns(const Shard& shard, const std::optional<Place>& input) {
    builder_.multiply(shard, input, results_.deliveries(shard.outputs)).residual =
        residual_of(shard.layer, shard.device, shard.outputs);
  }

  void sum(int layer, const Part& owned, std::vector<Place> addends, std::vector<Place> targets) {
    builder_.add({.kind = Kind::kSum,
                  .device = owned.index,
                  .addends = std::move(addends),
                  .residual = residual_of(layer, owned.index, owned.columns),
                  .targets = std::move(targets),
                  .layer = layer,
                  .columns = owned.columns});
  }

  /// The whole layer's output over the shard's inputs, in the device's own memory.
  Place multiply_partial(const Shard& shard, const std::optional<Place>& input) {
    const Place partial = builder_.scratch(shard.device, shard.outputs.size(), false);
    builder_.multiply(shard, input, {{partial}}, /*finishes=*/false);
    return partial;
  }

  void plan_odd_layer(int layer) {
    if (plan_.strategy != Strategy::kTensor || !plan_.topology.keeps_steps_local()) {
      for (const auto& [device, columns] : parts_of(outputs_of(layer).end, devices_)) {
        const Shard shard = by_outputs(device, layer, columns);
        finish_columns(shard, input_on(shard));
      }
      return;
    }
    // An all-reduce may be the only way between these devices.
    Replicas partials;
    for (const auto& [device, inputs] : parts_of(inputs_of(layer).end, devices_)) {
      const Shard shard{device, layer, inputs, outputs_of(layer)};
      partials.copies.emplace_back(device, multiply_partial(shard, input_on(shard)));
    }
    all_reduce(layer, partials);
  }

  void plan_library_pair(int first, int second) {
    Replicas partials;
    for (const auto& [device, middle] : parts_of(outputs_of(first).end, devices_)) {
      const Shard shard = by_outputs(device, first, middle);
      builder_.multiply(shard, input_on(shard), {});
      partials.copies.emplace_back(
          device, multiply_partial({device, second, middle, outputs_of(second)}, std::nullopt));
    }
    if (plan_.topology.keeps_steps_local()) return all_reduce(second, partials);
    for (const Part& owned : parts_of(outputs_of(second).end, devices_)) {
      sum(second, owned, partials.places(owned.columns), results_.places(owned.columns));
    }
  }

  /// Each device that needs the result fetches all partial sums, and adds them in one order.
  void reduce_by_copies(int layer, const Replicas& partials) {
    for (const auto& [device, target] : results_.copies) {
      std::vector<Place> addends;
      for (const auto& [source, partial] : partials.copies) {
        addends.push_back(source == device ? partial : builder_.fetch(device, partial));
      }
      sum(layer, {device, outputs_of(layer)}, addends, {target});
    }
  }

  void all_reduce(int layer, Replicas& partials) {
    if (plan_.topology.copies_by_driver) return reduce_by_copies(layer, partials);
    for (int device = 0; device < devices_; ++device) {
      if (partials.place_on(device)) continue;
      partials.copies.emplace_back(device, builder_.scratch(device, outputs_of(layer).end, false));
      builder_.add(
          {.kind = Kind::kCopy, .device = device, .targets = {*partials.place_on(device)}});
    }
    for (int device = 0; device < devices_; ++device) {
      builder_.add(
          {.kind = Kind::kAllReduce, .device = device, .targets = {*partials.place_on(device)}});
    }
    for (const auto& [device, target] : results_.copies) {
      sum(layer, {device, outputs_of(layer)}, {*partials.place_on(device)}, {target});
    }
  }

  /// Each device first multiplies the columns that others own, and sends them. A second launch
  /// multiplies its own and adds what arrives. So no launch waits for one that is submitted later.
  void plan_fused_reduction(int first, int second) {
    const std::vector<Part> workers = parts_of(outputs_of(first).end, devices_);
    if (workers.size() == 2 && results_.copies.size() == 1)
      return plan_one_owner(first, second, workers);
    const std::vector<Part> owners =
        parts_of(outputs_of(second).end, static_cast<int>(workers.size()));
    std::vector<std::vector<Place>> arriving(workers.size());
    std::vector<Place> hidden;
    for (int worker = 0; worker < std::ssize(workers); ++worker) {
      const auto& [device, middle] = workers[worker];
      const Shard shard = by_outputs(device, first, middle);
      hidden.push_back(builder_.activations({device}, middle.size(), true).copies.front().second);
      builder_.multiply(shard, input_on(shard), {{hidden.back()}});

      // Each starts after itself, so that they do not all send to one owner at a time.
      for (const bool is_later : {true, false}) {
        Span others;
        std::vector<Delivery> deliveries;
        for (const auto& [owner, columns] : owners) {
          if (is_later ? owner <= worker : owner >= worker) continue;
          others = {deliveries.empty() ? columns.begin : others.begin, columns.end};
          arriving[owner].push_back(builder_.scratch(workers[owner].index, columns.size(), true));
          deliveries.push_back({arriving[owner].back(), columns.begin - others.begin});
        }
        if (deliveries.empty()) continue;
        builder_.multiply({device, second, middle, outputs_of(second)}, hidden.back(), deliveries,
                          /*finishes=*/false, others);
      }
    }
    builder_.end_steps();
    for (const auto& [owner, columns] : owners) {
      const auto& [device, middle] = workers[owner];
      Step& step = builder_.multiply({device, second, middle, outputs_of(second)}, hidden[owner],
                                     results_.deliveries(columns), /*finishes=*/true, columns);
      step.addends = arriving[owner];
      step.residual = residual_of(second, device, columns);
    }
  }

  /// Where only the first of two devices needs the result, as many bytes reach it if it owns every
  /// column. That takes one launch on each.
  void plan_one_owner(int first, int second, const std::vector<Part>& workers) {
    const Span columns = outputs_of(second);
    const Place arriving = builder_.scratch(0, columns.size(), true);
    for (const auto& [device, middle] : {workers[1], workers[0]}) {
      const Shard shard = by_outputs(device, first, middle);
      builder_.multiply(shard, input_on(shard), {});
      const bool owns = device == 0;
      Step& step = builder_.multiply(
          {device, second, middle, columns}, std::nullopt,
          owns ? results_.deliveries(columns) : std::vector<Delivery>{{arriving}}, owns);
      if (!owns) continue;
      step.addends = {arriving};
      step.residual = residual_of(second, device, columns);
    }
  }

  /// Each pair pipelines a slice of the middle width, and sends its tiles to their owners as they
  /// are done. Those add them up at the end.
  void plan_pipelined_pairs(int first, int second) {
    const std::vector<Part> owners = parts_of(outputs_of(second).end, devices_);
    std::vector<std::vector<Place>> arriving(devices_);
    for (const auto& [pair, middle] : parts_of(outputs_of(first).end, devices_ / 2)) {
      const std::vector<Shard> shards =
          level({by_outputs(0, first, middle), {0, second, middle, outputs_of(second)}},
                plan_.shape, 2 * pair, 2);
      const Replicas hidden = builder_.activations(devices_of(shards, second), middle.size(), true);
      for (const auto& [owner, columns] : owners) {
        arriving[owner].push_back(builder_.scratch(owner, columns.size(), false));
      }
      for (const Shard& shard : shards) {
        const Span made = shard.outputs;
        if (shard.layer == first) {
          builder_.multiply(shard, input_on(shard),
                            hidden.deliveries(counted_from(middle.begin, made)));
          continue;
        }
        std::vector<Delivery> deliveries;
        for (const auto& [owner, columns] : owners) {
          const Span common{std::max(made.begin, columns.begin), std::min(made.end, columns.end)};
          if (common.size() <= 0) continue;
          deliveries.push_back(
              {{arriving[owner].back().buffer, counted_from(columns.begin, common)},
               common.begin - made.begin});
        }
        builder_.multiply(shard, hidden.place_on(shard.device), deliveries, /*finishes=*/false);
      }
    }
    for (const Part& owned : owners)
      sum(second, owned, arriving[owned.index], results_.places(owned.columns));
  }

  ParallelPlan& plan_;
  ParallelBuilder builder_;
  int devices_;
  int layers_;
  MainLoop main_loop_;
  Replicas input_;
  Replicas results_;
};

}  // namespace

ParallelPlan make_parallel_plan(const ChainShape& shape, const Topology& topology,
                                Strategy strategy, int micro_batches) {
  ParallelPlan plan{strategy, topology, shape, micro_batches};
  const bool is_on_library = strategy == Strategy::kTensor || strategy == Strategy::kMicroBatch;
  Planner planner(plan, is_on_library ? Kind::kLibrary : Kind::kFused);
  const bool is_one_pipeline = strategy == Strategy::kPipeline ||
                               strategy == Strategy::kMicroBatch ||
                               (strategy == Strategy::kHybrid && topology.devices <= 2) ||
                               (strategy == Strategy::kTensorPipelined && topology.devices == 1);
  if (is_one_pipeline) {
    planner.plan_pipeline();
  } else {
    planner.plan_tensor();
  }
  if (strategy == Strategy::kTensorPipelined && !is_one_pipeline && shape.layer_count == 2 &&
      topology.devices <= kMaxDevices && most_summed_tokens(plan) > 0) {
    ParallelPlan few{strategy, topology, shape};
    if (Planner(few, Kind::kSummed).plan_summed_pair())
      plan.for_few_tokens = std::make_shared<const ParallelPlan>(std::move(few));
  }
  return plan;
}

}  // namespace tilepipe
