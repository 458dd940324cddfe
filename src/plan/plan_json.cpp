#include "plan/plan_json.hpp"

#include <fmt/format.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

constexpr std::string_view kSharedWeights = "shared_weights";
constexpr std::string_view kSharedTokens = "shared_tokens";
constexpr auto kStageCounts = std::to_array<std::pair<const char*, int StagePlan::*>>(
    {{"tile_width", &StagePlan::tile_width},
     {"splits", &StagePlan::splits},
     {"finisher_lead", &StagePlan::finisher_lead},
     {"slot_depth", &StagePlan::slot_depth},
     {"group_rows", &StagePlan::band_tiles},
     {"window_kib", &StagePlan::window_kib},
     {"stagger_slots", &StagePlan::stagger_slots},
     {"waiting_window_kib", &StagePlan::waiting_window_kib}});

/// The library's own conversion would truncate 1.5 and wrap 2^32 + 1.
int integer(const nlohmann::json& object, const char* key, int fallback) {
  const auto found = object.find(key);
  if (found == object.end()) return fallback;
  if (!found->is_number_integer() || *found < 0 || *found > std::numeric_limits<int>::max()) {
    throw InvalidArgument(
        fmt::format("a plan's {} is {}, but must be a whole number", key, found->dump()));
  }
  return found->get<int>();
}

StagePlan parse_stage(const nlohmann::json& json) {
  StagePlan stage;
  for (const auto& [key, member] : kStageCounts) stage.*member = integer(json, key, stage.*member);
  stage.stream_weights = json.value("stream_weights", stage.stream_weights);
  stage.mixes_experts = json.value("mixes_experts", stage.mixes_experts);
  const std::string pairing = json.value("pairing", std::string(kSharedWeights));
  if (pairing != kSharedWeights && pairing != kSharedTokens) {
    throw InvalidArgument(fmt::format("a plan's pairing is '{}', but must be {} or {}", pairing,
                                      kSharedWeights, kSharedTokens));
  }
  stage.pairing = pairing == kSharedWeights ? Pairing::kSharedWeights : Pairing::kSharedTokens;
  return stage;
}

}  // namespace

void to_json(nlohmann::json& json, const Plan& plan) {
  json = {{"cluster_size", plan.cluster_size},
          {"token_width", plan.token_width},
          {"stages", nlohmann::json::array()}};
  if (plan.is_decode) json["decode"] = true;
  for (int index = 0; index < plan.stage_count; ++index) {
    const StagePlan& stage = plan.stages[index];
    nlohmann::json& fields = json["stages"].emplace_back();
    for (const auto& [key, member] : kStageCounts) fields[key] = stage.*member;
    fields["pairing"] = stage.pairing == Pairing::kSharedWeights ? kSharedWeights : kSharedTokens;
    fields["stream_weights"] = stage.stream_weights;
    if (stage.waiting_window_kib == 0) fields.erase("waiting_window_kib");
    if (stage.mixes_experts) fields["mixes_experts"] = true;
  }
}

void from_json(const nlohmann::json& json, Plan& plan) {
  const nlohmann::json& stages = json.at("stages");
  if (!stages.is_array() || stages.size() > kMaxLayers) {
    throw InvalidArgument(fmt::format("a plan's stages must be a list of at most {}", kMaxLayers));
  }
  plan = {.cluster_size = integer(json, "cluster_size", 1),
          .token_width = integer(json, "token_width", 0),
          .is_decode = json.value("decode", false)};
  for (const nlohmann::json& stage : stages) plan.stages[plan.stage_count++] = parse_stage(stage);
}

}  // namespace tilepipe
