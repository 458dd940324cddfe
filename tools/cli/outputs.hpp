// The files that a verb writes. They are opened here alone, so that none can replace an input.
#pragma once

#include <functional>
#include <list>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/output_file.hpp"
#include "device_set.hpp"

namespace tilepipe::cli {

/// Raised whenever a field of a report is removed or changes its meaning.
inline constexpr int kReportFormatVersion = 1;

struct Output {
  std::string flag;
  /// The one flag whose file this may replace, because that is read whole before.
  std::string in_place_of;
  std::optional<std::string> path = std::nullopt;
  /// Open while the verb works, if there is a path.
  std::optional<checkpoint::OutputFile> file = std::nullopt;

  void write(std::string_view text) const;
};

/// A verb need not declare its inputs. They are whatever its other flags name, a checkpoint's files
/// if that is a folder, $TILEPIPE_MACHINE and the tuning cache.
class Outputs {
 public:
  Output& add(CLI::App& verb, const std::string& flag, const std::string& description,
              const std::string& in_place_of = "");

  /// Adds --json, and makes `work` the verb's action. Before it starts, every output is opened, and
  /// one that is an input or another output is refused. If one is standard output, all text goes to
  /// standard error.
  void run(CLI::App& verb, std::function<void()> work);

  /// With --json, writes format_version, tilepipe_version, verb, device and gpu, and then `fields`.
  void write_report(Device device, const Json& fields) const;

 private:
  void open();

  const CLI::App* verb_ = nullptr;
  std::list<Output> outputs_;  ///< The report is the last.
};

}  // namespace tilepipe::cli
