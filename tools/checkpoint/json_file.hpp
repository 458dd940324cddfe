// JSON as Python writes it, for config.json and the index of shards.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

namespace tilepipe::checkpoint {

/// Reads a file that holds one object. Python's NaN and Infinity become null. Throws FileError.
nlohmann::json read_json_object(const std::filesystem::path& path);

/// The member, or nullptr if it is absent or null, or `object` is not an object.
const nlohmann::json* find_member(const nlohmann::json& object, std::string_view key);

/// A short form of the value for a message.
std::string quote(const nlohmann::json& value);
/// A parser's message without its error code.
std::string explain(const nlohmann::json::exception& error);

}  // namespace tilepipe::checkpoint
