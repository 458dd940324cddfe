#include "plan/plan_json.hpp"

#include <fmt/format.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

constexpr std::string_view kSharedWeights = "shared_weights";
constexpr std::string_view kSharedTokens = "shared_tokens";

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
  stage.tile_width = integer(json, "tile_width", stage.tile_width);
  stage.splits = integer(json, "splits", stage.splits);
  stage.finisher_lead = integer(json, "finisher_lead", stage.finisher_lead);
  stage.slot_depth = integer(json, "slot_depth", stage.slot_depth);
  stage.group_rows = integer(json, "group_rows", stage.group_rows);
  stage.window_kib = integer(json, "window_kib", stage.window_kib);
  stage.stagger_slots = integer(json, "stagger_slots", stage.stagger_slots);
  stage.waiting_window_kib = integer(json, "waiting_window_kib", stage.waiting_window_kib);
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
  for (int index = 0; index < plan.stage_count; ++index) {
    const StagePlan& stage = plan.stages[index];
    json["stages"].push_back(
        {{"tile_width", stage.tile_width},
         {"splits", stage.splits},
         {"finisher_lead", stage.finisher_lead},
         {"slot_depth", stage.slot_depth},
         {"group_rows", stage.group_rows},
         {"pairing", stage.pairing == Pairing::kSharedWeights ? kSharedWeights : kSharedTokens},
         {"stream_weights", stage.stream_weights},
         {"stagger_slots", stage.stagger_slots},
         {"window_kib", stage.window_kib}});
    if (stage.waiting_window_kib != 0)
      json["stages"].back()["waiting_window_kib"] = stage.waiting_window_kib;
    if (stage.mixes_experts) json["stages"].back()["mixes_experts"] = true;
  }
}

void from_json(const nlohmann::json& json, Plan& plan) {
  const nlohmann::json& stages = json.at("stages");
  if (!stages.is_array() || stages.size() > kMaxLayers) {
    throw InvalidArgument(fmt::format("a plan's stages must be a list of at most {}", kMaxLayers));
  }
  plan = {.cluster_size = integer(json, "cluster_size", 1),
          .token_width = integer(json, "token_width", 0)};
  for (const nlohmann::json& stage : stages) plan.stages[plan.stage_count++] = parse_stage(stage);
}

}  // namespace tilepipe
