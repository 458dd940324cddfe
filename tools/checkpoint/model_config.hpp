// What a Hugging Face folder's config.json says about its MLP blocks. All throw FileError.
#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/block_shape.hpp"
#include "checkpoint/router.hpp"

namespace tilepipe::checkpoint {

class Settings;

/// The block that stands for the model: its routed experts, or else its first dense block.
BlockShape read_main_block(const std::filesystem::path& folder);

/// Refuses a layer that the model does not have.
void require_layer(Settings& settings);

/// Few configs say whether there is a gate or a bias, so the tensors may show otherwise.
BlockShape dense_block(Settings& settings);
/// Nothing if the model has no experts.
std::optional<BlockShape> expert_block(Settings& settings);
/// These two are empty if the config does not say. The bias is that of a dense block.
std::optional<bool> declared_bias(Settings& settings);
std::optional<bool> declared_shared_expert(Settings& settings);

GateClamp read_clamp(Settings& settings, bool of_experts);
/// Refuses a router that neither the config nor its family describes in full.
RouterRule read_router(Settings& settings, const BlockShape& block);

/// Refuses a setting that nothing has asked for, and whose name and value suggest that it changes
/// the block's result. Call it last.
void refuse_unknown_effects(const Settings& settings, bool of_experts);

}  // namespace tilepipe::checkpoint
