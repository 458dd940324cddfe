// Follows which products reach each column of each buffer, for every strategy on random chains.
#include "plan/parallel_plan.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "plan/planner.hpp"

namespace tilepipe {
namespace {

constexpr std::array kEveryStrategy{Strategy::kPipeline, Strategy::kMicroBatch, Strategy::kTensor,
                                    Strategy::kTensorPipelined, Strategy::kHybrid};

/// What one column holds: the sum of an output of a layer over some of its inputs.
struct Content {
  int layer = -2;  ///< -1 for x, and -2 for nothing.
  std::int64_t output = 0;
  std::int64_t inputs = 0;
  bool is_finished = false;
  int residuals = 0;
};

class Follower {
 public:
  explicit Follower(const ParallelPlan& plan) : plan_(plan) {
    for (const BufferPlan& buffer : plan.buffers) {
      std::vector<Content>& columns = buffers_.emplace_back(buffer.width);
      if (buffer.role != BufferPlan::Role::kInput) continue;
      for (std::int64_t i = 0; i < buffer.width; ++i) columns[i] = {-1, i, 0, true};
    }
  }

  void follow() {
    for (const Step& step : plan_.steps) {
      if (!step.products.empty()) multiply(step);
      if (step.kind == Step::Kind::kAllReduce && step.device == 0) all_reduce(&step);
      if (step.kind != Step::Kind::kSum && step.kind != Step::Kind::kCopy) continue;
      std::vector<Content> total(step.targets.front().columns.size());
      add_all(total, step);
      if (step.kind == Step::Kind::kSum) {
        EXPECT_EQ(total.front().layer, step.layer);
        EXPECT_EQ(total.front().output, step.columns.begin);
        finish(total);
      }
      for (const Place& target : step.targets) write(target, total, 0);
    }
  }

  void expect_outputs() const {
    int outputs = 0;
    for (std::size_t index = 0; index < buffers_.size(); ++index) {
      if (plan_.buffers[index].role != BufferPlan::Role::kOutput) continue;
      ++outputs;
      expect_finished(buffers_[index], plan_.shape.layer_count - 1, 0, /*residuals=*/1);
    }
    EXPECT_EQ(outputs, plan_.topology.is_group ? plan_.topology.devices : 1);
  }

 private:
  [[nodiscard]] std::vector<Content> read(const Place& place) const {
    const auto first = buffers_[place.buffer].begin() + place.columns.begin;
    return {first, first + place.columns.size()};
  }

  void write(const Place& place, const std::vector<Content>& values, std::int64_t first) {
    ASSERT_EQ(place.columns.begin % block_k(plan_.shape.main_loop()), 0);
    for (std::int64_t i = 0; i < place.columns.size(); ++i) {
      Content& target = buffers_[place.buffer].at(place.columns.begin + i);
      ASSERT_EQ(target.layer, -2) << "written twice";
      target = values.at(first + i);
    }
  }

  static void add(std::vector<Content>& total, const std::vector<Content>& addend) {
    ASSERT_EQ(total.size(), addend.size());
    for (std::size_t i = 0; i < total.size(); ++i) {
      if (total[i].layer == -2) {
        total[i] = addend[i];
      } else if (addend[i].layer != -2) {
        ASSERT_EQ(addend[i].output, total[i].output);
        ASSERT_FALSE(addend[i].is_finished);
        total[i].inputs += addend[i].inputs;
      }
    }
  }

  void add_all(std::vector<Content>& total, const Step& step) const {
    for (const Place& addend : step.addends) add(total, read(addend));
    if (!step.residual) return;
    EXPECT_EQ(step.residual->columns.begin, total.front().output);
    for (Content& each : total) ++each.residuals;
  }

  void finish(std::vector<Content>& values) const {
    for (Content& each : values) {
      ASSERT_EQ(each.inputs, plan_.shape.layers()[each.layer].inputs);
      ASSERT_FALSE(std::exchange(each.is_finished, true));
    }
  }

  static void expect_finished(const std::vector<Content>& values, int layer, std::int64_t first,
                              int residuals) {
    for (const Content& each : values) {
      ASSERT_TRUE(each.is_finished && each.layer == layer && each.output == first++ &&
                  each.residuals == residuals);
    }
  }

  void multiply(const Step& step) {
    std::vector<Content> values;
    for (const Product& product : step.products) {
      const Shard& shard = plan_.shards[product.shard];
      EXPECT_EQ(shard.device, step.device);
      if (product.input) values = read(*product.input);
      ASSERT_EQ(std::ssize(values), shard.inputs.size());
      expect_finished(values, shard.layer - 1, shard.inputs.begin, 0);
      values.clear();
      const int block = block_k(plan_.shape.main_loop());
      EXPECT_EQ(shard.inputs.begin % block, 0);
      EXPECT_EQ(product.outputs.begin % block, 0);
      EXPECT_TRUE(shard.outputs.begin <= product.outputs.begin &&
                  product.outputs.end <= shard.outputs.end);
      for (std::int64_t i = product.outputs.begin; i < product.outputs.end; ++i)
        values.push_back({shard.layer, i, shard.inputs.size()});
      if (&product == &step.products.back() && step.kind == Step::Kind::kSummed &&
          product.finishes) {
        for (const Shard& other : plan_.shards) {
          if (other.layer != shard.layer || other.device == shard.device) continue;
          for (Content& each : values) each.inputs += other.inputs.size();
        }
      }
      if (&product == &step.products.back()) add_all(values, step);
      if (product.finishes) finish(values);
      for (const Delivery& each : product.deliveries) write(each.target, values, each.first_column);
    }
  }

  void all_reduce(const Step* first) {
    const std::span steps(first, plan_.topology.devices);
    std::vector<Content> total(first->targets.front().columns.size());
    for (const Step& step : steps) add(total, read(step.targets.front()));
    for (const Step& step : steps) buffers_[step.targets.front().buffer] = total;
  }

  const ParallelPlan& plan_;
  std::vector<std::vector<Content>> buffers_;
};

/// A step waits for each step of another queue that writes what it reads.
void expect_reads_ordered(const ParallelPlan& plan) {
  std::map<std::pair<int, int>, std::vector<std::pair<int, Span>>> writers;
  for (int index = 0; index < std::ssize(plan.steps); ++index) {
    const Step& step = plan.steps[index];
    for (const Place& read : reads_of(step)) {
      for (const auto& [writer, written] : writers[{step.micro_batch, read.buffer}]) {
        if (written.end <= read.columns.begin || read.columns.end <= written.begin ||
            queue_of(plan, plan.steps[writer]) == queue_of(plan, step)) {
          continue;
        }
        ASSERT_EQ(std::ranges::count(step.after, writer) + std::ranges::count(step.beside, writer),
                  1);
      }
    }
    for (const Place& written : writes_of(step)) {
      writers[{step.micro_batch, written.buffer}].emplace_back(index, written.columns);
    }
  }
}

/// A row pass awaits no tiles and comes first. Only products read and write FP8, in whole stages.
void expect_formats_fit(const ParallelPlan& plan, const Step& step) {
  const auto is_fp8 = [&](const Place& place) { return plan.buffers[place.buffer].is_fp8; };
  EXPECT_TRUE(std::ranges::none_of(step.addends, is_fp8) &&
              std::ranges::none_of(step.targets, is_fp8));
  const ChainShape shape = shape_of(plan, step, 1000);
  for (int stage = 0; stage < shape.layer_count; ++stage) {
    const Product& product = step.products[stage];
    const LayerShape& layer = shape.layers()[stage];
    if (product.input && is_fp8(*product.input) != (layer.main_loop == MainLoop::kFp8)) {
      EXPECT_TRUE(stage == 0 && has_row_pass(plan, step));
      EXPECT_FALSE(plan.buffers[product.input->buffer].has_flags);
    }
    for (const Delivery& each : product.deliveries)
      EXPECT_EQ(is_fp8(each.target), layer.quantizes_output);
    if (!layer.quantizes_output) continue;
    EXPECT_TRUE(product.finishes);
    EXPECT_TRUE(stage + 1 < shape.layer_count ||
                (step.kind == Step::Kind::kFused && step.addends.empty() && !step.residual));
  }
}

/// What the kernel and the executor rely on.
void expect_runnable(const ParallelPlan& plan) {
  if (plan.topology.devices <= kMaxDevices) expect_reads_ordered(plan);
  if (plan.topology.is_group || plan.topology.shares_memory) {
    EXPECT_EQ(queue_count(plan), plan.topology.devices);
  }
  for (int index = 0; index < std::ssize(plan.steps); ++index) {
    const Step& step = plan.steps[index];
    expect_formats_fit(plan, step);
    for (const auto& earlier : {step.after, step.beside}) {
      EXPECT_TRUE(std::ranges::all_of(earlier, [&](int other) { return other < index; }));
    }
    if (step.kind != Step::Kind::kFused) {
      EXPECT_TRUE(step.beside.empty());
      continue;
    }
    for (const Place& place : reads_of(step)) {
      EXPECT_TRUE(!plan.buffers[place.buffer].has_flags ||
                  plan.buffers[place.buffer].device == step.device);
    }
    if (plan.topology.devices > kMaxDevices) continue;
    EXPECT_LE(writes_of(step).size(), kMaxOutlets);
    EXPECT_LT(step.addends.size(), kMaxDevices);
  }
}

TEST(ParallelPlan, EveryColumnIsComputedOnceAndWaitsOnlyOnEarlierSteps) {
  std::mt19937 random(5);
  const auto one_of = [&](std::initializer_list<int> values) {
    return values.begin()[random() % values.size()];
  };
  int summed_plans = 0;
  for (int round = 0; round < 400 && !HasFailure(); ++round) {
    ChainShape shape{.layer_count = one_of({1, 2, 2, 2, 3, 4, 8})};
    const auto width = [&] {
      return static_cast<std::int64_t>(1 + random() % one_of({70, 700, 5000}));
    };
    std::int64_t inputs = width();
    for (int layer = 0; layer < shape.layer_count; ++layer) {
      const std::int64_t outputs = width();
      shape.layer_storage[layer] = {std::exchange(inputs, outputs), outputs,
                                    layer == 0 && shape.layer_count == 2 && random() % 2 == 0};
    }
    shape = with_main_loop(shape, static_cast<MainLoop>(round % 3));
    const Topology topology{one_of({1, 2, 3, 4, 6, 8, 72}), random() % 2 == 0, random() % 2 == 0,
                            random() % 2 == 0};
    for (const Strategy strategy : kEveryStrategy) {
      if (strategy == Strategy::kHybrid && topology.devices % 2 != 0) continue;
      SCOPED_TRACE(testing::Message() << "round " << round << ", " << name(strategy));
      const ParallelPlan plan = make_parallel_plan(shape, topology, strategy);
      Follower follower(plan);
      follower.follow();
      follower.expect_outputs();
      expect_runnable(make_parallel_plan(shape, topology, strategy, 3));
      if (!plan.for_few_tokens) continue;
      ++summed_plans;
      Follower of_few(*plan.for_few_tokens);
      of_few.follow();
      of_few.expect_outputs();
      EXPECT_TRUE(std::ranges::is_permutation(plan.for_few_tokens->shards, plan.shards));
      EXPECT_EQ(plan.for_few_tokens->steps.back().device, 0) << "it waits for the others";
    }
  }
  EXPECT_GT(summed_plans, 20);
}

TEST(ParallelPlan, AGatedBlockIsLevelledAndHeldOnce) {
  const ChainShape shape = mlp_shape(0, 4096, 14336, Activation::kSilu, /*gated=*/true);
  for (const Strategy strategy : kEveryStrategy) {
    for (const int devices : {2, 4, 8}) {
      std::map<int, double> weights;
      for (const Shard& shard : make_parallel_plan(shape, {devices}, strategy).shards) {
        weights[shard.device] += static_cast<double>(shard.outputs.size() * shard.inputs.size() *
                                                     (shard.layer == 0 ? 2 : 1));
      }
      ASSERT_EQ(weights.size(), devices);
      const double share = 3.0 * 4096 * 14336 / devices;
      for (const auto& [device, held] : weights)
        EXPECT_NEAR(held, share, 0.04 * share) << name(strategy);
    }
  }
}

TEST(ParallelPlan, TwoDevicesThatBothHaveXInterleaveTheirLayers) {
  using Held = std::vector<std::tuple<int, int, std::int64_t>>;
  const auto held_by = [](const Topology& topology, Strategy strategy) {
    const ChainShape shape = mlp_shape(0, 8192, 8192, Activation::kIdentity, /*gated=*/false);
    Held held;
    for (const Shard& shard : make_parallel_plan(shape, topology, strategy).shards)
      held.emplace_back(shard.device, shard.layer, shard.outputs.size());
    return held;
  };
  const Held in_order{{0, 0, 8192}, {1, 1, 8192}};
  const Held interleaved{{1, 0, 2048}, {0, 0, 6144}, {0, 1, 2048}, {1, 1, 6144}};
  EXPECT_EQ(held_by({.devices = 2}, Strategy::kPipeline), in_order);
  for (const Topology topology :
       {Topology{.devices = 2, .is_group = true}, {.devices = 2, .shares_memory = true}}) {
    EXPECT_EQ(held_by(topology, Strategy::kPipeline), interleaved);
    EXPECT_EQ(held_by(topology, Strategy::kMicroBatch), in_order);
  }
}

TEST(ParallelPlan, MicroBatchesCoverTheTokensInWholeTiles) {
  const ParallelPlan plan = make_parallel_plan(mlp_shape(0, 512, 512, Activation::kIdentity, false),
                                               {2}, Strategy::kMicroBatch, 4);
  for (const std::int64_t tokens : {0, 1, 128, 129, 777, 4096}) {
    std::int64_t covered = 0;
    for (const Step& step : plan.steps) {
      const Span span = tokens_of(plan, step, tokens);
      if (queue_of(plan, step) != 0 || span.size() == 0) continue;
      EXPECT_EQ(span.begin, covered);
      EXPECT_EQ(span.begin % kTileRows, 0);
      covered = span.end;
    }
    EXPECT_EQ(covered, tokens);
  }
}

TEST(ParallelPlan, BetweenGpusOnlyCopyEnginesMoveMicroBatches) {
  const ChainShape shape = mlp_shape(0, 4096, 14336, Activation::kSilu, /*gated=*/true);
  for (const int devices : {2, 4, 8}) {
    const ParallelPlan plan = make_parallel_plan(shape, {devices}, Strategy::kMicroBatch, 4);
    std::vector<int> last_sent(devices, -1);
    for (const Step& step : plan.steps) {
      ASSERT_EQ(step.on_copy_engine, step.kind == Step::Kind::kCopy);
      const bool writes_locally = std::ranges::all_of(writes_of(step), [&](const Place& place) {
        return plan.buffers[place.buffer].device == step.device;
      });
      if (!step.on_copy_engine) {
        EXPECT_TRUE(writes_locally);
      } else if (!writes_locally) {
        last_sent[step.device] = step.micro_batch;
      } else if (step.micro_batch > 0) {
        EXPECT_LT(last_sent[step.device], step.micro_batch - 1) << "x waits for the GEMM before";
      }
    }
  }
}

TEST(ParallelPlan, TilesOfLinkedStagesCoverWholeFlags) {
  const ParallelPlan plan = make_parallel_plan(mlp_shape(0, 2304, 9216, Activation::kSilu, true),
                                               {4}, Strategy::kPipeline);
  for (const Step& step : plan.steps) {
    if (step.kind != Step::Kind::kFused) continue;
    for (const std::int64_t tokens : {1, 200, 5000}) {
      const ChainShape shape = shape_of(plan, step, tokens);
      const Plan tiles = choose_plan(shape, {kHopperSpec, machine_for("H100"), 32});
      EXPECT_FALSE(tiles.is_swapped());
      for (int stage = 0; stage < shape.layer_count; ++stage) {
        EXPECT_EQ(tile_columns(tiles.stages[stage], shape.layers()[stage]) % kLinkColumns, 0);
      }
    }
  }
}

}  // namespace
}  // namespace tilepipe
