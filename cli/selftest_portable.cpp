// The checks of the portable kernel on one GPU, under each scheduler.
#include <fmt/format.h>

#include <array>
#include <memory>
#include <optional>

#include "api/ragged_testbed.hpp"
#include "scheduler_race.hpp"
#include "selftest_rig.hpp"
#include "selftest_suite.hpp"

namespace tilepipe::cli {
namespace {

constexpr std::int64_t kMostPortableTokens = 2100;
/// Each shape of the main loop, and several waves of tiles. Neighbours differ in every row's input.
constexpr auto kPortableWindows = std::to_array<Window>(
    {{0, kMostPortableTokens}, {97, 1}, {41, 50}, {173, kMostPortableTokens}, {7, 16}, {59, 129}});

/// A block's operands on the GPU. Its rig has those of the reference on the host.
class PortableBlock {
 public:
  PortableBlock(Device device, const BlockSpec& spec)
      : device_(device), rig_(device, spec), chain_(rig_.chain()) {
    for (Layer& layer : chain_.layers()) {
      for (auto* bias : {&layer.bias, &layer.gate_bias}) {
        if (*bias) (*bias)->data = upload({(*bias)->data, 1, (*bias)->size});
      }
      layer.weight.data = upload(layer.weight);
      if (layer.gate) layer.gate->data = upload(*layer.gate);
    }
  }

  [[nodiscard]] Rig& rig() { return rig_; }

  [[nodiscard]] Subject subject(const Options& options, const Overrides& overrides = {}) {
    return [this, options, overrides](const ParallelCall& call) {
      Chain chain = chain_;
      chain.x = call.x;
      chain.residual = call.residual;
      chain.out = call.out;
      Execution execution{device_, call.stream, {}, options};
      // The first call has the most tokens, and is made outside any capture.
      const std::size_t bytes = workspace_size(chain, execution);
      if (bytes > workspace_.bytes()) workspace_ = Buffer(device_, bytes);
      execution.workspace = {workspace_.data(), workspace_.bytes()};
      run(chain, execution, overrides);
    };
  }

 private:
  const void* upload(const ConstMatrix& matrix) {
    const std::int64_t values =
        (matrix.rows - 1) * matrix.row_stride + (matrix.columns - 1) * matrix.column_stride + 1;
    Buffer& buffer = buffers_.emplace_back(device_, values * kElementBytes);
    buffer.upload(matrix.data, buffer.bytes());
    return buffer.data();
  }

  Device device_;
  Rig rig_;
  Chain chain_;
  std::vector<Buffer> buffers_;
  Buffer workspace_;
};

/// Makes each problem when a check first asks for it.
class PortableBench {
 public:
  explicit PortableBench(Device device) : device_(device) {}

  Verdict with_each_token_count(const Options& options) {
    return {gated().rig().check_calls(gated().subject(options), kPortableWindows)};
  }

  Verdict in_place(const Options& options) {
    return {gated().rig().check_in_place(gated().subject(options), kPortableWindows)};
  }

  Verdict back_to_back(const Options& options) {
    std::vector<Window> windows;
    for (int cycle = 0; cycle < 40; ++cycle)
      windows.insert(windows.end(), kPortableWindows.begin(), kPortableWindows.end());
    return {gated().rig().check_calls(gated().subject(options), windows)};
  }

  Verdict with_late_tiles(const Options& options) {
    const Overrides late{.probe = Probe{.delayed_stage = 0, .delay_ns = 200'000}};
    return {gated().rig().check_calls(gated().subject(options, late), kPortableWindows)};
  }

  Verdict from_a_graph(const Options& options) {
    return {gated().rig().check_replays(gated().subject(options), kPortableWindows, 6)};
  }

  Verdict with_odd_widths(const Options& options) {
    if (!odd_) {
      BlockSpec spec{.dtype = DType::kFloat16,
                     .shape = mlp_shape(kMostPortableTokens, 549, 2085, Activation::kGeluTanh,
                                        /*gated=*/false),
                     .biased = true};
      for (LayerShape& layer : spec.shape.layer_storage) layer.transposed = true;
      odd_.emplace(device_, spec);
    }
    return {odd_->rig().check_calls(odd_->subject(options), kPortableWindows)};
  }

  Verdict with_experts(const Options& options) {
    const ExpertShape shape{mlp_shape(1024, 1024, 512, Activation::kSilu, /*gated=*/true), 32, 4};
    if (!experts_) experts_.emplace(random_experts(device_, {.shape = shape, .biased = true}));
    return checked_and_timed(*experts_, options, error_limit(shape.chain));
  }

  /// Tiles of very different lengths are what tells schedulers apart.
  Verdict with_uneven_groups(const Options& options) {
    std::vector<ChainShape> shapes;
    for (int group = 0; group < 16; ++group) {
      shapes.push_back({1024, 1, {LayerShape{std::int64_t{64} << group % 4 * 2, 1024}}});
    }
    if (!groups_) groups_.emplace(device_, DType::kBFloat16, shapes);
    return checked_and_timed(*groups_, options, error_limit(shapes.front()));
  }

 private:
  PortableBlock& gated() {
    if (!gated_) {
      gated_.emplace(device_, BlockSpec{.shape = mlp_shape(kMostPortableTokens, 1096, 4168,
                                                           Activation::kSilu, /*gated=*/true),
                                        .biased = true,
                                        .residual = true});
    }
    return *gated_;
  }

  static Verdict checked_and_timed(RaggedTestbed& testbed, const Options& options, double limit) {
    const Recording recording = testbed.record(options);
    const double error = testbed.error_of(recording);
    check();
    if (!(error < limit)) {
      throw WrongResult(
          fmt::format("the relative error is {:.1e}, but must be under {:.1e}", error, limit));
    }
    return {.relative_error = error, .latency_us = compare({&recording, 1}).front()};
  }

  Device device_;
  std::optional<PortableBlock> gated_;
  std::optional<PortableBlock> odd_;
  std::optional<ExpertTestbed> experts_;
  std::optional<GroupTestbed> groups_;
};

struct PortableCheck {
  std::string_view name;
  Verdict (PortableBench::*run)(const Options&);
};

constexpr auto kPortableChecks = std::to_array<PortableCheck>({
    {"token counts", &PortableBench::with_each_token_count},
    {"output over input", &PortableBench::in_place},
    {"back-to-back calls", &PortableBench::back_to_back},
    {"late tiles", &PortableBench::with_late_tiles},
    {"graph replays", &PortableBench::from_a_graph},
    {"odd widths, fp16", &PortableBench::with_odd_widths},
    {"experts", &PortableBench::with_experts},
    {"uneven groups", &PortableBench::with_uneven_groups},
});

}  // namespace

Suite portable_suite(Device device, Options options) {
  const auto bench = std::make_shared<PortableBench>(device);
  Suite suite{"portable kernel", {{device}}};
  options.kernel = Kernel::kPortable;
  for (const Scheduler scheduler : kRacedSchedulers) {
    options.scheduler = scheduler;
    for (const PortableCheck& row : kPortableChecks) {
      suite.checks.push_back({std::string(row.name), std::string(name(scheduler)),
                              [=] { return (*bench.*row.run)(options); }});
    }
  }
  return suite;
}

}  // namespace tilepipe::cli
