// The files that a verb writes, and --json in particular.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/output_file.hpp"
#include "tilepipe/types.hpp"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace tilepipe::cli {

using Json = nlohmann::ordered_json;

/// Raised whenever a field of a report is removed or changes its meaning.
inline constexpr int kReportFormatVersion = 1;

/// Call it before the work, so that a bad path is refused at once. If the file is standard output,
/// all text goes to standard error from then on.
checkpoint::OutputFile open_output(const std::string& path);

/// The --json flag and its file.
class JsonReport {
 public:
  /// The object must outlive the parsing.
  void add_to(CLI::App& verb);
  [[nodiscard]] const std::optional<std::string>& path() const { return path_; }

  /// Throws if `other`, the file of another flag, is the report's too.
  void refuse_same_file(std::string_view flag, const std::optional<std::string>& other) const;
  /// Call it before the work; see open_output(). Like write(), it does nothing without --json.
  void open();
  /// Writes format_version, tilepipe_version, verb, device and gpu, and then `fields`.
  void write(std::string_view verb, Device device, const nlohmann::ordered_json& fields);

 private:
  std::optional<std::string> path_;
  std::optional<checkpoint::OutputFile> file_;
};

}  // namespace tilepipe::cli
