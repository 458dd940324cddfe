// From weights and a setup to a block that is ready to run.
#include <algorithm>

#include "core/chain_parts.hpp"
#include "core/refuse.hpp"
#include "cuda/gpu.hpp"
#include "parallel/choosing.hpp"
#include "parallel/executor.hpp"
#include "parallel/survey.hpp"
#include "tune/random_block.hpp"
#include "tune/reference.hpp"

namespace tilepipe {
namespace {

using BlockState = std::shared_ptr<ParallelBlock::State>;

BlockState store_weights(const Chain& chain, Device source, std::shared_ptr<Team> team) {
  const auto block = std::make_shared<ParallelBlock::State>(chain.operation, std::move(team));
  block->has_16_bit_values = std::ranges::any_of(chain.layers(), [](const Layer& layer) {
    return !layer.scales || layer.bias || layer.gate_bias;
  });
  for (const ParallelPlan& plan : block->team->plans) {
    block->weights.add(*block->team, plan, chain, source);
  }
  return block;
}

bool all_take_quantized(const DeviceFacts& facts, Kernel kernel) {
  return (kernel == Kernel::kAuto || kernel == Kernel::kHopper) &&
         std::ranges::all_of(facts.compute_capability, [](int capability) {
           return capability == 0 || capability == gpu::kHopperCapability;
         });
}

/// Runs a small block in which the devices send tiles to one another, and throws DeviceError if
/// its result is wrong. Some machines report peer access and yet corrupt what crosses it.
void test_transfers(const ParallelBlock::State& block, const Chain& chain) {
  const Team& team = *block.team;
  const auto copy_of = [&](const ConstMatrix& view) {
    Buffer memory(team.device(), view.rows * view.row_stride * kElementBytes);
    memory.upload(view.data, memory.bytes());
    return memory;
  };
  const Buffer x = copy_of(chain.x);
  const Buffer out = copy_of(chain.out);
  ParallelCall call{.x = chain.x, .out = chain.out};
  call.x.data = x.data();
  call.out.data = out.data();
  execute(block, {.plan = team.plans.front(), .timeout_s = kBuildTimeoutS}, call,
          {.poisons = true});
  out.download(chain.out.data, out.bytes());
  const double error = relative_error(to_floats(chain.dtype, chain.out), reference(chain));
  if (error < error_limit(team.shape)) return;
  try {
    check();  // The fallback deals with a missed deadline, so the user's next check must not see
              // it.
  } catch (const TimeoutError& missed) {
    throw DeviceError(missed.what());
  }
  throw DeviceError(fmt::format("its relative error was {:.3g}", error));
}

class BlockBuilder {
 public:
  BlockBuilder(const Chain& chain, const ParallelSetup& setup, const BuildOverrides& overrides,
               Ranks& ranks)
      : chain_(chain), setup_(setup), overrides_(overrides), ranks_(ranks) {}

  BlockState build() {
    validate(chain_, setup_);
    const std::shared_ptr<Team> shared = shared_team();
    require_agreement(shared.get());
    if constexpr (TILEPIPE_HAS_CUDA) {
      if (!setup_.weights_device.is_cpu())
        gpu::synchronize(setup_.weights_device.gpu, setup_.stream);
    }
    const Verdict verdict = shared ? shared->verdict : find_what_works();
    const UniformChain uniform(chain_, setup_.weights_device, verdict.takes_quantized);
    if (shared) return store_weights(uniform.chain(), setup_.weights_device, shared);

    const BlockState block =
        store_weights(uniform.chain(), setup_.weights_device,
                      make_team(uniform.chain(), setup_, overrides_, verdict, ranks_));
    block->team->description = describe(chain_, setup_);
    block->team->nccl = nccl_;
    ranks_.gather_text({});  // Copying can take one rank longer than a call's deadline.
    choose_plans(*block, ranks_);
    block->weights.keep_only_used(*block->team);
    return block;
  }

 private:
  [[nodiscard]] std::shared_ptr<Team> shared_team() const {
    if (setup_.share_with == nullptr) return nullptr;
    const std::shared_ptr<Team>& team = setup_.share_with->state().team;
    const std::string description = describe(chain_, setup_);
    if (team->description != description || team->device() != memory_of(own_devices(setup_)[0])) {
      refuse(chain_.operation,
             "share_with is a block of ({}), but must have the shape, setup and devices of this "
             "one ({})",
             team->description, description);
    }
    return team;
  }

  void require_agreement(const Team* shared) {
    std::string mine = describe(chain_, setup_);
    for (int i = 0; i < chain_.layer_count; ++i) {
      if (chain_.layers()[i].bias) mine += fmt::format(", a bias in layer {}", i);
      if (chain_.layers()[i].gate_bias) mine += ", a gate bias";
      for (const auto& each : {chain_.layers()[i].gate_scales, chain_.layers()[i].scales}) {
        if (each)
          mine += fmt::format(", {} {} in layer {}", name(each->scales.recipe),
                              name(each->scales.format), i);
      }
    }
    if (shared != nullptr) mine += fmt::format(", sharing workspace {:08x}", shared->identity);
    const std::vector<std::string> all = ranks_.gather_text(mine);
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      if (all[rank] == all[0]) continue;
      refuse(chain_.operation, "rank 0 builds ({}) and rank {} builds ({}), but all must agree",
             all[0], rank, all[rank]);
    }
  }

  /// Tries what the facts promise, and decides again after each failure.
  Verdict find_what_works() {
    DeviceFacts facts = survey(setup_, overrides_, ranks_);
    const auto verdict = [&] {
      Verdict decided = decide(facts, setup_.strategy, setup_.options.kernel);
      decided.takes_quantized = all_take_quantized(facts, setup_.options.kernel);
      return decided;
    };
    if (const Verdict first = verdict();
        first.has_links && first.topology.devices > 1 && !first.topology.shares_memory) {
      const bool has_fused = std::ranges::any_of(first.strategies, is_fused);
      std::string failure = try_transfers(
          first, has_fused ? Strategy::kTensorPipelined : Strategy::kTensor, Precision::k16Bit);
      // The scales of FP8 activations travel apart from their tiles.
      if (failure.empty() && has_fused && chain_.layers().front().precision() == Precision::kFp8 &&
          is_one_part(chain_, first.takes_quantized)) {
        failure = try_transfers(first, Strategy::kPipeline, Precision::kFp8);
      }
      if (!failure.empty()) facts.transfer_failure = "the transfer self-test failed: " + failure;
    }
    if (verdict().topology.has_nccl) facts.nccl_failure = try_nccl();
    if (overrides_.needs_nccl && !facts.nccl_failure.empty()) {
      throw DeviceError(fmt::format("tilepipe.{}: {}", chain_.operation, facts.nccl_failure));
    }
    return verdict();
  }

  std::string try_transfers(Verdict verdict, Strategy strategy, Precision precision) {
    verdict.strategies = {strategy};
    verdict.topology.has_nccl = false;
    ParallelSetup setup = setup_;
    setup.max_tokens = kTileRows + 8;
    const std::int64_t width = std::int64_t{block_k(precision)} * verdict.topology.devices;
    BlockSpec spec{chain_.dtype,
                   mlp_shape(setup.max_tokens, width, width, Activation::kIdentity, false)};
    if (precision == Precision::kFp8) spec = quantized(spec, Quantization{Recipe::kFp8Block});
    RandomBlock data(Device::cpu(), spec);
    data.poison_output();
    const Chain chain = data.chain(0, setup.max_tokens);

    std::shared_ptr<Team> team;
    try {
      team = make_team(chain, setup, overrides_, verdict, ranks_);
    } catch (const LinkError& error) {
      return error.what();
    }
    const BlockState block = store_weights(chain, Device::cpu(), team);
    ranks_.gather_text({});
    return ranks_.attempt([&] { test_transfers(*block, chain); });
  }

  std::string try_nccl() {
    std::string failure;
    if constexpr (TILEPIPE_HAS_CUDA) {
      std::vector<int> ordinals;
      for (const Processor& each : own_devices(setup_)) ordinals.push_back(memory_of(each).gpu);
      if (!setup_.group) return ranks_.attempt([&] { nccl_ = gpu::connect_gpus(ordinals); });
      // A rank that lacks NCCL must say so before the others block in it.
      gpu::NcclId id{};
      failure = ranks_.attempt([&] { id = gpu::prepare_nccl(/*makes_id=*/ranks_.rank() == 0); });
      if (!failure.empty()) return failure;
      id = ranks_.gather(id).front();
      failure = ranks_.attempt(
          [&] { nccl_ = gpu::connect_ranks(id, ranks_.rank(), ranks_.size(), ordinals.front()); });
      if (!failure.empty()) nccl_.reset();
    }
    return failure;
  }

  const Chain& chain_;
  const ParallelSetup& setup_;
  const BuildOverrides& overrides_;
  Ranks& ranks_;
  std::shared_ptr<gpu::Nccl> nccl_;
};

template <typename Arguments>
ParallelBlock build_from(std::string_view operation, const Arguments& arguments,
                         const ParallelSetup& setup, const BuildOverrides& overrides) {
  Ranks ranks(operation, setup.group);
  BlockState block;
  ranks.together([&] {
    const Chain chain = make_chain(arguments, operation);
    block = BlockBuilder(chain, setup, overrides, ranks).build();
  });
  return ParallelBlock(block);
}

/// An x or an out of no tokens, which lets the weights be validated on their own.
Matrix no_tokens(std::int64_t columns) {
  return {nullptr, 0, std::clamp<std::int64_t>(columns, 0, kMaxExtent)};
}

}  // namespace

ParallelBlock build(const MlpWeights& weights, const ParallelSetup& setup,
                    const BuildOverrides& overrides) {
  const auto& [dtype, up, down, activation, gate, up_bias, gate_bias, down_bias, up_scales,
               gate_scales, down_scales] = weights;
  MlpArguments arguments{dtype,
                         no_tokens(up.columns),
                         up,
                         down,
                         activation,
                         gate,
                         up_bias,
                         gate_bias,
                         down_bias,
                         std::nullopt,
                         no_tokens(down.rows)};
  arguments.up_scales = up_scales;
  arguments.gate_scales = gate_scales;
  arguments.down_scales = down_scales;
  return build_from("ParallelMlp", arguments, setup, overrides);
}

ParallelBlock build(const ChainWeights& weights, const ParallelSetup& setup,
                    const BuildOverrides& overrides) {
  const auto& [dtype, layers, activation, scales] = weights;
  return build_from(
      "ParallelChain",
      ChainArguments{dtype, no_tokens(layers.empty() ? 0 : layers.front().columns), layers,
                     activation, no_tokens(layers.empty() ? 0 : layers.back().rows), scales},
      setup, overrides);
}

}  // namespace tilepipe
