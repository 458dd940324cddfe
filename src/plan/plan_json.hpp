// Plans as JSON, for the tuning cache, reports and tests.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "plan/plan.hpp"

namespace tilepipe {

/// {"cluster_size": 2, "stages": [{"tile_width": 256, "splits": 1, ...}, ...]}
void to_json(nlohmann::json& json, const Plan& plan);
/// A stage's missing fields take their defaults. Throws on malformed input; the result still has
/// to pass find_flaw().
void from_json(const nlohmann::json& json, Plan& plan);

}  // namespace tilepipe
