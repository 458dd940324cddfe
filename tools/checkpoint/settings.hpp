#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace tilepipe::checkpoint {

/// The names that families give to one setting. The first that is not null counts.
using Keys = std::initializer_list<std::string_view>;

/// The language model's part of a config.json, with what its family adds, as one layer sees it: a
/// list has a value for each layer. Every method throws FileError.
class Settings {
 public:
  static constexpr std::int64_t kLargestSize = 1 << 28;

  Settings(const std::filesystem::path& folder, std::int64_t layer);

  [[nodiscard]] std::int64_t layer() const { return layer_; }
  /// As the file has it, lists included.
  [[nodiscard]] const nlohmann::json& all() const { return config_; }
  /// Whether one of the methods below has been given this key.
  [[nodiscard]] bool was_asked(const std::string& key) const { return asked_.contains(key); }

  [[nodiscard]] bool has(Keys keys) { return find(keys).value != nullptr; }
  [[nodiscard]] bool is_null(std::string_view key) const {
    const auto value = config_.find(key);
    return value != config_.end() && value->is_null();
  }
  /// These four refuse an absent setting, unless it has a fallback.
  std::int64_t size(Keys keys, std::optional<std::int64_t> fallback = {}, std::int64_t least = 1,
                    std::int64_t most = kLargestSize);
  double number(Keys keys, std::optional<double> fallback = {});
  bool flag(Keys keys, std::optional<bool> fallback = {});
  std::string text(Keys keys, const std::optional<std::string>& fallback = {});

  /// Quotes the setting, and says what it must be.
  [[noreturn]] void refuse(Keys keys, std::string_view rule);
  [[noreturn]] void refuse(const std::string& cause) const;

 private:
  struct Found {
    std::string_view key;
    const nlohmann::json* value = nullptr;
  };
  Found find(Keys keys);

  std::filesystem::path path_;
  std::int64_t layer_;
  nlohmann::json config_;
  std::set<std::string> asked_;
};

}  // namespace tilepipe::checkpoint
