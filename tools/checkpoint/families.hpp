// What a family's code knows and its config.json does not say, written as settings of that file. A
// family needs a row only where its config leaves something out, or could mislead.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace tilepipe::checkpoint {

/// A decoder's `model_type` may end in "_text".
void add_family_settings(std::string_view model_type, nlohmann::json& config);

}  // namespace tilepipe::checkpoint
