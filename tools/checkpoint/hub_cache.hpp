#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

namespace tilepipe::checkpoint {

/// The folder in which huggingface_hub keeps the main branch of a model such as "Qwen/Qwen3-8B", if
/// it has been downloaded. Throws FileError if the cache cannot be read.
std::optional<std::filesystem::path> find_in_hub_cache(std::string_view id);

}  // namespace tilepipe::checkpoint
