// The checks of the parallel strategies. A new one is a row of kStrategyChecks.
#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <optional>

#include "api/backends.hpp"
#include "parallel_testbed.hpp"
#include "selftest_rig.hpp"
#include "selftest_suite.hpp"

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
/// Many times a tile's time, so the other devices must wait.
constexpr int kSlowdownNs = 200'000;

enum class Form : std::uint8_t {
  kGated,      ///< With biases and a residual.
  kSeparate,   ///< The same, on the paths that separate GPUs take.
  kOddWidths,  ///< In FP16. No row is aligned.
  kChain,      ///< One layer for each device, but at least three.
  kFp8,        ///< As kSeparate, with block-scaled weights.
  kMxfp8,
};

BlockSpec spec_for(Form form, const Scale& scale, int devices) {
  if (form == Form::kOddWidths) {
    return {.dtype = DType::kFloat16,
            .shape = mlp_shape(scale.max_tokens, scale.hidden / 2 + 1, scale.intermediate / 2 + 1,
                               Activation::kGeluTanh, /*gated=*/false),
            .biased = true};
  }
  if (form == Form::kChain) {
    ChainShape shape{.tokens = scale.max_tokens, .layer_count = std::max(devices, 3)};
    std::fill_n(shape.layer_storage.begin(), shape.layer_count,
                LayerShape{scale.hidden, scale.hidden, false, false, Activation::kRelu});
    shape.layer_storage[shape.layer_count - 1].activation = Activation::kIdentity;
    return {.shape = shape};
  }
  const BlockSpec gated{
      .shape = mlp_shape(scale.max_tokens, scale.hidden, scale.intermediate, Activation::kSilu,
                         /*gated=*/true),
      .biased = true,
      .residual = true};
  if (form == Form::kFp8) return quantized(gated, Quantization{Recipe::kFp8Block});
  return form == Form::kMxfp8 ? quantized(gated, Quantization{Recipe::kMxfp8}) : gated;
}

/// One strategy's block for one rig.
struct Specimen {
  Rig& rig;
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
    std::vector<Window> result;
    for (int i = 0; i < cycles; ++i) result.insert(result.end(), cycle.begin(), cycle.end());
    return result;
  }
};

double with_each_token_count(const Specimen& specimen) {
  const std::int64_t most = specimen.scale.max_tokens;
  double worst = 0;
  std::int64_t first_row = 0;
  for (const std::int64_t tokens : std::array<std::int64_t, 7>{1, 0, 7, 128, 777, 1024, most}) {
    if (tokens > most) continue;
    const Window window{++first_row, tokens};
    worst = std::max(worst, specimen.rig.check_calls(specimen.plain(), {&window, 1}));
  }
  return worst;
}

double with_a_few_calls(const Specimen& specimen) {
  return specimen.rig.check_calls(specimen.forced({}), specimen.windows());
}

double with_poison(const Specimen& specimen) {
  return specimen.rig.check_calls(specimen.forced({.poisons = true}), specimen.windows());
}

double in_place(const Specimen& specimen) {
  return specimen.rig.check_in_place(specimen.forced({}), specimen.windows());
}

double back_to_back(const Specimen& specimen) {
  return specimen.rig.check_calls(specimen.forced({}),
                                  specimen.windows(specimen.scale.burst_cycles));
}

double with_each_device_slowed(const Specimen& specimen) {
  int calls = 0;
  const Subject slowing_in_turn = [&](const ParallelCall& call) {
    specimen.forced({.slowed_device = calls++ / kCallsPerCycle, .delay_ns = kSlowdownNs})(call);
  };
  return specimen.rig.check_calls(slowing_in_turn, specimen.windows(specimen.devices));
}

double from_a_graph(const Specimen& specimen) {
  return specimen.rig.check_replays(specimen.forced({}), specimen.windows(),
                                    specimen.scale.replay_rounds);
}

struct StrategyCheck {
  std::string_view name;
  Form form;
  double (*run)(const Specimen&);
  bool needs_graphs = false;
};

/// Neighbours of one form share a block.
constexpr auto kStrategyChecks = std::to_array<StrategyCheck>({
    {"token counts", Form::kGated, with_each_token_count},
    {"poisoned buffers", Form::kGated, with_poison},
    {"output over input", Form::kGated, in_place},
    {"back-to-back calls", Form::kGated, back_to_back},
    {"each device slowed", Form::kGated, with_each_device_slowed},
    {"graph replays", Form::kGated, from_a_graph, /*needs_graphs=*/true},
    {"separate memories", Form::kSeparate, with_poison},
    {"odd widths, fp16", Form::kOddWidths, with_a_few_calls},
    {"chain", Form::kChain, with_poison},
    {"fp8_block weights", Form::kFp8, with_poison},
    {"mxfp8 weights", Form::kMxfp8, with_poison},
});

/// Makes rigs and blocks as the checks ask for them, and keeps one block at a time.
class Workshop {
 public:
  Workshop(DeviceSet devices, const Options& options)
      : devices_(std::move(devices)),
        options_(options),
        scale_(devices_.device().is_cpu() ? kCpuScale : kGpuScale) {}

  Verdict run_check(const StrategyCheck& row, Strategy strategy) {
    if (row.needs_graphs && devices_.device().is_cpu()) return {.why_skipped = "graphs need a GPU"};
    const bool is_quantized = row.form == Form::kFp8 || row.form == Form::kMxfp8;
    Options options = options_;  // A parallel block does not follow TILEPIPE_PORTABLE.
    if (options.kernel == Kernel::kAuto) options.kernel = Kernel::kHopper;
    for (int member = 0; is_quantized && member < devices_.size(); ++member) {
      if (!takes_quantized({.device = devices_.device(member), .options = options}))
        return {.why_skipped = "these devices dequantise their weights"};
    }
    Rig& rig = rig_for(row.form == Form::kSeparate ? Form::kGated : row.form);
    if (!block_ || built_for_ != std::pair(row.form, strategy)) {
      block_.reset();
      const ParallelSetup setup{.devices = devices_.members,
                                .strategy = strategy,
                                .max_tokens = scale_.max_tokens,
                                .options = options_};
      block_ = build_from(rig.chain(), setup,
                          {.separate_memories = row.form == Form::kSeparate || is_quantized});
      built_for_ = {row.form, strategy};
    }
    return {.relative_error = row.run({rig, *block_, scale_, devices_.size()}),
            .fallback_reason = block_->fallback_reason()};
  }

 private:
  Rig& rig_for(Form form) {
    return rigs_.try_emplace(form, devices_.device(), spec_for(form, scale_, devices_.size()))
        .first->second;
  }

  DeviceSet devices_;
  Options options_;
  Scale scale_;
  std::map<Form, Rig> rigs_;
  std::optional<ParallelBlock> block_;
  std::pair<Form, Strategy> built_for_;
};

}  // namespace

Suite strategy_suite(const DeviceSet& devices, const Options& options) {
  const auto workshop = std::make_shared<Workshop>(devices, options);
  std::vector<Strategy> strategies = strategies_for(devices.size());
  strategies.push_back(Strategy::kAuto);
  Suite suite{"strategies", devices};
  for (const Strategy strategy : strategies) {
    for (const StrategyCheck& row : kStrategyChecks) {
      suite.checks.push_back({std::string(row.name), std::string(name(strategy)),
                              [=] { return workshop->run_check(row, strategy); }});
    }
  }
  return suite;
}

}  // namespace tilepipe::cli
