// From weights and a setup to a block that is ready to run.
#include <algorithm>
#include <cstring>

#include "backend/cuda/streams.hpp"
#include "core/quantized_weight.hpp"
#include "core/refuse.hpp"
#include "measure/random_block.hpp"
#include "measure/reference.hpp"
#include "parallel/autotune.hpp"
#include "parallel/call.hpp"
#include "parallel/survey.hpp"
#include "program/chain_parts.hpp"

namespace tilepipe {
namespace {

using BlockState = std::shared_ptr<ParallelBlock::State>;

BlockState store_weights(const Chain& chain, Device source, std::shared_ptr<Mesh> mesh) {
  const auto block = std::make_shared<ParallelBlock::State>(chain.operation, std::move(mesh));
  block->has_16_bit_values = std::ranges::any_of(chain.layers(), [](const Layer& layer) {
    return !layer.scales || layer.bias || layer.gate_bias;
  });
  for (const ParallelPlan& plan : block->mesh->plans) {
    block->weights.add(*block->mesh, plan, chain, source);
  }
  return block;
}

bool all_take_quantized(const DeviceFacts& facts, Kernel kernel) {
  return (kernel == Kernel::kAuto || kernel == Kernel::kHopper || kernel == Kernel::kDecode) &&
         std::ranges::all_of(facts.compute_capability, [](int capability) {
           return capability == 0 || capability == gpu::kHopperCapability;
         });
}

/// Runs a small block in which the devices send tiles to one another, and throws DeviceError if
/// its result is wrong. Some machines report peer access and yet corrupt what crosses it.
void test_transfers(const ParallelBlock::State& block, const Chain& chain, bool corrupts) {
  const Mesh& mesh = *block.mesh;
  const auto copy_of = [&](const ConstMatrix& view) {
    Buffer memory(mesh.device(), view.rows * view.row_stride * kElementBytes);
    memory.upload(view.data, memory.bytes());
    return memory;
  };
  const Buffer x = copy_of(chain.x);
  const Buffer out = copy_of(chain.out);
  ParallelCall call{.x = chain.x, .out = chain.out};
  call.x.data = x.data();
  call.out.data = out.data();
  execute(block, {.plan = mesh.plans.front(), .is_trial = true}, call, {.poisons = true});
  out.download(chain.out.data, out.bytes());
  if (const auto miss = take_miss(mesh.miss_scope)) throw DeviceError(*miss);
  if (corrupts) std::memset(chain.out.data, 0, chain.out.columns * kElementBytes);
  const double error = relative_error(to_floats(chain.dtype, chain.out), reference(chain));
  if (error < error_limit(mesh.shape)) return;
  throw DeviceError(fmt::format("its relative error was {:.3g}", error));
}

class BlockBuilder {
 public:
  BlockBuilder(const Chain& chain, const ParallelSetup& setup, const BuildOverrides& overrides,
               Ranks& ranks)
      : chain_(chain), setup_(setup), overrides_(overrides), ranks_(ranks) {}

  BlockState build() {
    validate(chain_, setup_);
    const std::shared_ptr<Mesh> shared = shared_mesh();
    require_agreement(shared.get());
    if (!setup_.weights_device.is_cpu()) gpu::synchronize(setup_.weights_device.gpu, setup_.stream);
    require_same_weights();
    const Capabilities capabilities = shared ? shared->capabilities : find_what_works();
    const UniformChain uniform(chain_, setup_.weights_device, capabilities.takes_quantized);
    if (shared) return store_weights(uniform.chain(), setup_.weights_device, shared);

    const BlockState block =
        store_weights(uniform.chain(), setup_.weights_device,
                      make_mesh(uniform.chain(), setup_, overrides_, capabilities, ranks_));
    block->mesh->description = describe(chain_, setup_);
    block->mesh->nccl = nccl_;
    ranks_.gather_text({});  // Copying can take one rank longer than a call's deadline.
    choose_plans(*block, ranks_);
    block->weights.keep_only_used(*block->mesh);
    return block;
  }

 private:
  [[nodiscard]] std::shared_ptr<Mesh> shared_mesh() const {
    if (setup_.share_with == nullptr) return nullptr;
    const std::shared_ptr<Mesh>& mesh = setup_.share_with->state().mesh;
    const std::string description = describe(chain_, setup_);
    if (mesh->description != description || mesh->device() != memory_of(own_devices(setup_)[0])) {
      refuse(chain_.operation,
             "share_with is a block of ({}), but must have the shape, setup and devices of this "
             "one ({})",
             mesh->description, description);
    }
    return mesh;
  }

  void require_agreement(const Mesh* shared) {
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

  void require_same_weights() {
    if (ranks_.size() == 1) return;
    const std::vector<std::size_t> all = ranks_.gather(fingerprint(chain_, setup_.weights_device));
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      if (all[rank] == all[0]) continue;
      refuse(chain_.operation,
             "ranks 0 and {} have different weights or biases, but each must pass the same whole "
             "ones, or its shards with sharded=True and the same down_bias",
             rank);
    }
  }

  /// Tries what the facts promise, and decides again after each failure.
  Capabilities find_what_works() {
    DeviceFacts facts = survey(setup_, overrides_, ranks_);
    const auto capabilities = [&] {
      Capabilities decided = decide(facts, setup_.strategy, setup_.options.kernel);
      decided.takes_quantized = all_take_quantized(facts, setup_.options.kernel);
      return decided;
    };
    if (const Capabilities first = capabilities();
        first.has_links && first.topology.devices > 1 && !first.topology.shares_memory) {
      const bool has_fused = std::ranges::any_of(first.strategies, is_fused);
      std::string failure = try_transfers(
          first, has_fused ? Strategy::kTensorPipelined : Strategy::kTensor, MainLoop::k16Bit);
      // The scales of FP8 activations travel apart from their tiles.
      const MainLoop main_loop = chain_.layers().front().main_loop();
      if (failure.empty() && has_fused && traits(main_loop).quantizes_activations() &&
          is_one_part(chain_, first.takes_quantized)) {
        failure = try_transfers(first, Strategy::kPipeline, main_loop);
      }
      if (!failure.empty()) facts.transfer_failure = "the transfer self-test failed: " + failure;
    }
    if (capabilities().topology.has_nccl) facts.fallback_failure = try_nccl();
    // NCCL and the driver may well use the very link that has just failed.
    if (const Capabilities second = capabilities(); second.topology.keeps_steps_local()) {
      const std::string failure = try_transfers(second, Strategy::kTensor, MainLoop::k16Bit);
      if (!failure.empty()) {
        nccl_.reset();
        facts.fallback_failure =
            fmt::format("the self-test of {} failed: {}",
                        facts.is_group ? "NCCL" : "the driver's copies", failure);
      }
    }
    if (overrides_.needs_nccl && !facts.fallback_failure.empty()) {
      throw DeviceError(fmt::format("tilepipe.{}: {}", chain_.operation, facts.fallback_failure));
    }
    facts.has_corrupt_link = has_corrupt_link_;
    return capabilities();
  }

  std::string try_transfers(Capabilities capabilities, Strategy strategy, MainLoop main_loop) {
    capabilities.strategies = {strategy};
    capabilities.topology.has_nccl = nccl_ != nullptr;
    ParallelSetup setup = setup_;
    setup.max_tokens = kTileRows + 8;
    const std::int64_t width = std::int64_t{block_k(main_loop)} * capabilities.topology.devices;
    BlockSpec spec{chain_.dtype,
                   mlp_shape(setup.max_tokens, width, width, Activation::kIdentity, false)};
    if (traits(main_loop).is_quantized())
      spec = quantized(spec, Quantization{traits(main_loop).typical_recipe});
    RandomBlock data(Device::cpu(), spec);
    data.poison_output();
    const Chain chain = data.chain(0, setup.max_tokens);

    std::shared_ptr<Mesh> mesh;
    try {
      mesh = make_mesh(chain, setup, overrides_, capabilities, ranks_);
    } catch (const LinkError& error) {
      return error.what();
    }
    mesh->nccl = nccl_;
    const BlockState block = store_weights(chain, Device::cpu(), mesh);
    ranks_.gather_text({});
    const bool corrupts = self_tests_++ < overrides_.corrupted_tests;
    std::string failure = ranks_.attempt([&] { test_transfers(*block, chain, corrupts); });
    if (failure.empty() && mesh->plans.front().for_few_tokens) {
      constexpr int kFewTokens = 5;
      data.poison_output();
      failure = ranks_.attempt([&] { test_transfers(*block, data.chain(0, kFewTokens), false); });
    }
    has_corrupt_link_ |= !failure.empty();
    return failure;
  }

  std::string try_nccl() {
    std::string failure;
    // A rank that lacks NCCL must say so before the others block in it.
    gpu::NcclId id{};
    failure = ranks_.attempt([&] { id = gpu::prepare_nccl(/*makes_id=*/ranks_.rank() == 0); });
    if (!failure.empty()) return failure;
    id = ranks_.gather(id).front();
    failure = ranks_.attempt([&] {
      nccl_ = gpu::connect_ranks(id, ranks_.rank(), ranks_.size(),
                                 memory_of(own_devices(setup_).front()).gpu);
    });
    if (!failure.empty()) nccl_.reset();
    return failure;
  }

  const Chain& chain_;
  const ParallelSetup& setup_;
  const BuildOverrides& overrides_;
  Ranks& ranks_;
  std::shared_ptr<gpu::Nccl> nccl_;
  int self_tests_ = 0;
  bool has_corrupt_link_ = false;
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
                         no_tokens(inputs_of(up, weight_scales(up_scales, up))),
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
  const ConstMatrix first = layers.empty() ? ConstMatrix{} : layers.front();
  const auto first_scales = weight_scales(scales.empty() ? std::nullopt : scales.front(), first);
  return build_from(
      "ParallelChain",
      ChainArguments{dtype, no_tokens(inputs_of(first, first_scales)), layers, activation,
                     no_tokens(layers.empty() ? 0 : layers.back().rows), scales},
      setup, overrides);
}

}  // namespace tilepipe
