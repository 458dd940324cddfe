// The checks of the parallel strategies. A new one is a row of strategy_checks().
#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <optional>
#include <tuple>

#include "backend/backend.hpp"
#include "call_checker.hpp"
#include "selftest_suite.hpp"
#include "strategy_blocks.hpp"

namespace tilepipe::cli {
namespace {

/// No width is a multiple of a tile. On a GPU, the most tokens take several waves of tiles.
struct Scale {
  std::int64_t hidden;
  std::int64_t intermediate;
  std::int64_t max_tokens;
  int burst_cycles;
  int replay_rounds;
};

constexpr Scale kGpuScale{1096, 4168, 2100, 60, 6};
constexpr Scale kCpuScale{136, 328, 130, 2, 0};
constexpr int kCallsPerCycle = 4;

/// One strategy's block for one checker.
struct BlockUnderTest {
  CallChecker& checker;
  const ParallelBlock& block;
  const Scale& scale;
  int devices;

  [[nodiscard]] Subject plain() const {
    return [this](const ParallelCall& call) { block(call); };
  }

  [[nodiscard]] Subject forced(ParallelOverrides overrides) const {
    // Left alone, micro-batching would take one chunk for so small a block.
    if (choice_at(block, scale.max_tokens).strategy == Strategy::kMicroBatch) {
      overrides.micro_batches = 3;
    }
    return [this, overrides](const ParallelCall& call) { run(block, call, overrides); };
  }

  /// Every row's input changes from one call that has the row to the next, so a stale tile shows.
  [[nodiscard]] std::vector<Window> windows(int cycles = 1) const {
    const std::array<Window, kCallsPerCycle> cycle{
        {{0, scale.max_tokens}, {97, 77}, {173, scale.max_tokens}, {41, 129}}};
    return repeated(cycle, cycles);
  }
};

double with_each_token_count(const BlockUnderTest& tested) {
  const std::int64_t most = tested.scale.max_tokens;
  double worst = 0;
  std::int64_t first_row = 0;
  for (const std::int64_t tokens : std::array<std::int64_t, 7>{1, 0, 7, 128, 777, 1024, most}) {
    if (tokens > most) continue;
    const Window window{++first_row, tokens};
    worst = std::max(worst, tested.checker.check_calls(tested.plain(), {&window, 1}));
  }
  return worst;
}

double with_a_few_calls(const BlockUnderTest& tested) {
  return tested.checker.check_calls(tested.forced({}), tested.windows());
}

double with_poison(const BlockUnderTest& tested) {
  return tested.checker.check_calls(tested.forced({.poisons = true}), tested.windows());
}

double in_place(const BlockUnderTest& tested) {
  return tested.checker.check_in_place(tested.forced({}), tested.windows());
}

double back_to_back(const BlockUnderTest& tested) {
  return tested.checker.check_calls(tested.forced({}), tested.windows(tested.scale.burst_cycles));
}

double with_each_device_slowed(const BlockUnderTest& tested) {
  int calls = 0;
  const Subject slowing_in_turn = [&](const ParallelCall& call) {
    tested.forced({.slowed_device = calls++ / kCallsPerCycle, .delay_ns = kLateNs})(call);
  };
  return tested.checker.check_calls(slowing_in_turn, tested.windows(tested.devices));
}

double from_a_graph(const BlockUnderTest& tested) {
  return tested.checker.check_replays(tested.forced({}), tested.windows(),
                                      tested.scale.replay_rounds);
}

/// The block that a check runs on.
struct CheckedProblem {
  std::string name;
  BlockSpec spec;
  /// Takes the paths of separate GPUs.
  bool separate_memories = false;
};

struct StrategyCheck {
  std::string name;
  CheckedProblem problem;
  double (*run)(const BlockUnderTest&);
};

/// Neighbours with one problem share a block.
std::vector<StrategyCheck> strategy_checks(const Scale& scale, int devices) {
  const CheckedProblem gated{"gated",
                             gated_block(scale.max_tokens, scale.hidden, scale.intermediate)};
  const BlockSpec odd =
      odd_block(scale.max_tokens, scale.hidden / 2 + 1, scale.intermediate / 2 + 1);
  const BlockSpec chain = square_chain(scale.max_tokens, scale.hidden, std::max(devices, 3));
  std::vector<StrategyCheck> checks{
      {"token counts", gated, with_each_token_count},
      {"poisoned buffers", gated, with_poison},
      {"output over input", gated, in_place},
      {"back-to-back calls", gated, back_to_back},
      {"each device slowed", gated, with_each_device_slowed},
      {"graph replays", gated, from_a_graph},
      {"separate memories", {gated.name, gated.spec, /*separate_memories=*/true}, with_poison},
      {"odd widths, fp16", {"odd", odd}, with_a_few_calls},
      {"chain", {"chain", chain}, with_poison}};
  for (const MainLoop loop : kMainLoops) {
    // Parallel blocks dequantise 4-bit weights.
    if (!traits(loop).is_quantized() || loop == MainLoop::k4Bit) continue;
    const Quantization kind{traits(loop).typical_recipe};
    const std::string row = precision_name({.quantization = kind}) + " weights";
    checks.push_back(
        {row, {row, quantized(gated.spec, kind), /*separate_memories=*/true}, with_poison});
  }
  return checks;
}

/// Makes checkers and blocks as the checks ask for them, and keeps one block at a time.
class StrategyRunner {
 public:
  StrategyRunner(DeviceSet devices, const Options& options, const Scale& scale)
      : devices_(std::move(devices)), options_(options), scale_(scale) {}

  Verdict run_check(const StrategyCheck& row, Strategy strategy) {
    if (row.run == from_a_graph && devices_.device().is_cpu())
      return {.why_skipped = "graphs need a GPU"};
    const auto& [problem, spec, separate_memories] = row.problem;
    Options options = options_;  // A parallel block does not follow TILEPIPE_PORTABLE.
    if (options.kernel == Kernel::kAuto) options.kernel = Kernel::kHopper;
    for (int member = 0; spec.quantization && member < devices_.size(); ++member) {
      if (!takes_quantized({.device = devices_.device(member), .options = options}))
        return {.why_skipped = "these devices dequantise their weights"};
    }
    CallChecker& checker = checkers_.try_emplace(problem, devices_.device(), spec).first->second;
    if (!block_ || built_for_ != std::tuple(problem, separate_memories, strategy)) {
      block_.reset();
      const ParallelSetup setup{.devices = devices_.members,
                                .strategy = strategy,
                                .max_tokens = scale_.max_tokens,
                                .options = options_};
      block_ = build_from(checker.chain(), setup, {.separate_memories = separate_memories});
      built_for_ = {problem, separate_memories, strategy};
    }
    if (has_corrupt_link(*block_)) throw DeviceError(block_->fallback_reason());
    return {.relative_error = row.run({checker, *block_, scale_, devices_.size()}),
            .fallback_reason = block_->fallback_reason()};
  }

 private:
  DeviceSet devices_;
  Options options_;
  Scale scale_;
  std::map<std::string, CallChecker> checkers_;
  std::optional<ParallelBlock> block_;
  std::tuple<std::string, bool, Strategy> built_for_;
};

}  // namespace

Suite strategy_suite(const DeviceSet& devices, const Options& options) {
  const Scale& scale = devices.device().is_cpu() ? kCpuScale : kGpuScale;
  const auto runner = std::make_shared<StrategyRunner>(devices, options, scale);
  std::vector<Strategy> strategies = strategies_for(devices.size());
  strategies.push_back(Strategy::kAuto);
  Suite suite{"strategies", devices};
  for (const Strategy strategy : strategies) {
    for (const StrategyCheck& row : strategy_checks(scale, devices.size())) {
      suite.checks.push_back({row.name, std::string(name(strategy)),
                              [=] { return runner->run_check(row, strategy); }});
    }
  }
  return suite;
}

}  // namespace tilepipe::cli
