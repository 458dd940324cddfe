// The checks of the portable kernel on one GPU, under each scheduler.
#include <array>

#include "call_checker.hpp"
#include "selftest_suite.hpp"

namespace tilepipe::cli {
namespace {

constexpr std::int64_t kMostPortableTokens = 2100;
/// Each shape of the main loop, and several waves of tiles. Neighbours differ in every row's input.
constexpr auto kPortableWindows = std::to_array<Window>(
    {{0, kMostPortableTokens}, {97, 1}, {41, 50}, {173, kMostPortableTokens}, {7, 16}, {59, 129}});

/// A block's operands on the GPU. Its checker has those of the reference on the host.
class DeviceBlock {
 public:
  DeviceBlock(Device device, const BlockSpec& spec)
      : checker(device, spec), operands_{device}, chain_(checker.chain()) {
    for (Layer& layer : chain_.layers()) {
      for (auto* bias : {&layer.bias, &layer.gate_bias}) {
        if (*bias) (*bias)->data = upload({(*bias)->data, 1, (*bias)->size});
      }
      layer.weight.data = upload(layer.weight);
      if (layer.gate) layer.gate->data = upload(*layer.gate);
    }
  }

  CallChecker checker;

  [[nodiscard]] Subject subject(const Options& options, const Overrides& overrides = {}) {
    return [this, options, overrides](const ParallelCall& call) {
      Chain chain = chain_;
      chain.x = call.x;
      chain.residual = call.residual;
      chain.out = call.out;
      Execution execution{operands_.device, call.stream, {}, options};
      // The first call has the most tokens, and is made outside any capture.
      const std::size_t bytes = workspace_size(chain, execution);
      if (bytes > workspace_.bytes()) workspace_ = Buffer(operands_.device, bytes);
      execution.workspace = {workspace_.data(), workspace_.bytes()};
      run(chain, execution, overrides);
    };
  }

 private:
  const void* upload(const ConstMatrix& matrix) {
    const std::size_t values =
        (matrix.rows - 1) * matrix.row_stride + (matrix.columns - 1) * matrix.column_stride + 1;
    return operands_.upload({static_cast<const std::byte*>(matrix.data), values * kElementBytes});
  }

  Operands operands_;
  Chain chain_;
  Buffer workspace_;
};

Verdict checked_and_timed(Harness& harness, const Options& options) {
  const Candidate candidate = harness.record(options);
  return {.relative_error = checked_error(candidate),
          .latency_us = compare({&candidate.replay, 1}).front()};
}

/// Tiles of very different lengths are what tells schedulers apart.
Harness uneven_groups(Device device) {
  std::vector<ChainShape> shapes(16);
  for (int group = 0; group < std::ssize(shapes); ++group)
    shapes[group] = {1024, 1, {LayerShape{std::int64_t{64} << group % 4 * 2, 1024}}};
  return Harness(random_groups(device, DType::kBFloat16, shapes));
}

}  // namespace

Suite portable_suite(Device device, Options options) {
  BlockSpec odd_spec = odd_block(kMostPortableTokens, 549, 2085);
  for (LayerShape& layer : odd_spec.shape.layer_storage) layer.transposed = true;
  const auto odd = lazy([=] { return DeviceBlock(device, odd_spec); });
  const auto gated =
      lazy([=] { return DeviceBlock(device, gated_block(kMostPortableTokens, 1096, 4168)); });
  const auto experts =
      lazy([=] { return Harness(random_operation(device, mixture(1024, 1024, 512, 32, 4))); });
  const auto groups = lazy([=] { return uneven_groups(device); });

  Suite suite{"portable kernel", {{device}}};
  options.kernel = Kernel::kPortable;
  for (const Scheduler scheduler : kNamedSchedulers) {
    options.scheduler = scheduler;
    const auto add = [&](const char* row, std::function<Verdict()> run) {
      suite.checks.push_back({row, std::string(name(scheduler)), std::move(run)});
    };
    const auto calls = [options](DeviceBlock& block, int cycles = 1,
                                 const Overrides& overrides = {}) {
      return Verdict{block.checker.check_calls(block.subject(options, overrides),
                                               repeated(kPortableWindows, cycles))};
    };
    add("token counts", [=] { return calls(gated()); });
    add("output over input", [=] {
      return Verdict{gated().checker.check_in_place(gated().subject(options), kPortableWindows)};
    });
    add("back-to-back calls", [=] { return calls(gated(), 40); });
    add("late tiles", [=] { return calls(gated(), 1, {.probe = kLateTiles}); });
    add("graph replays", [=] {
      return Verdict{gated().checker.check_replays(gated().subject(options), kPortableWindows, 6)};
    });
    add("odd widths, fp16", [=] { return calls(odd()); });
    add("experts", [=] { return checked_and_timed(experts(), options); });
    add("uneven groups", [=] { return checked_and_timed(groups(), options); });
  }
  return suite;
}

}  // namespace tilepipe::cli
