#include "checkpoint/hub_cache.hpp"

#include <array>
#include <cstdlib>
#include <string>
#include <system_error>
#include <utility>

#include "checkpoint/input_file.hpp"

namespace tilepipe::checkpoint {
namespace {

constexpr std::uint64_t kLongestRevision = 200;

std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set one.
  return value == nullptr ? "" : value;
}

std::filesystem::path hub_folder() {
  constexpr auto kPlaces = std::to_array<std::pair<const char*, const char*>>({
      {"HF_HUB_CACHE", ""},
      {"HUGGINGFACE_HUB_CACHE", ""},
      {"HF_HOME", "/hub"},
      {"XDG_CACHE_HOME", "/huggingface/hub"},
  });
  for (const auto& [name, below] : kPlaces) {
    const std::string place = variable(name);
    if (place.starts_with("~/")) return variable("HOME") + place.substr(1) + below;
    if (!place.empty()) return place + below;
  }
  return variable("HOME") + "/.cache/huggingface/hub";
}

}  // namespace

std::optional<std::filesystem::path> find_in_hub_cache(std::string_view id) {
  std::string name = "models--";
  for (const char letter : id) name += letter == '/' ? "--" : std::string(1, letter);
  const std::filesystem::path model = hub_folder() / name;
  std::error_code ignored;
  if (!is_regular_file(model / "refs" / "main", ignored)) return std::nullopt;
  const std::string revision = InputFile(model / "refs" / "main").read(kLongestRevision);
  return model / "snapshots" / revision.substr(0, revision.find_first_of("\r\n"));
}

}  // namespace tilepipe::checkpoint
