#include "report.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <span>

#include "checkpoint/file_error.hpp"
#include "cuda/gpu.hpp"
#include "problem.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {

checkpoint::OutputFile open_output(const std::string& path) {
  checkpoint::OutputFile file(path);
  if (file.is_standard_output()) {
    std::fflush(stdout);
    dup2(STDERR_FILENO, STDOUT_FILENO);  // The file has kept its own descriptor.
  }
  return file;
}

void JsonReport::add_to(CLI::App& verb) {
  verb.add_option("--json", path_, "Also write the results as JSON; - is standard output")
      ->type_name("FILE");
}

void JsonReport::refuse_same_file(std::string_view flag,
                                  const std::optional<std::string>& other) const {
  if (!path_ || !other || !checkpoint::same_destination(*other, *path_)) return;
  throw checkpoint::FileError(*path_, fmt::format("--json must not be the same file as {}", flag));
}

void JsonReport::open() {
  if (path_ && !file_) file_ = open_output(*path_);
}

void JsonReport::write(std::string_view verb, Device device, const nlohmann::ordered_json& fields) {
  open();
  if (!file_) return;
  nlohmann::ordered_json report = {{"format_version", kReportFormatVersion},
                                   {"tilepipe_version", TILEPIPE_VERSION},
                                   {"verb", verb},
                                   {"device", device_name(device)},
                                   {"gpu", nullptr}};
  if (!device.is_cpu()) report["gpu"] = gpu::properties(device.gpu).name;
  report.update(fields);
  // A folder's name need not be UTF-8.
  const std::string text =
      report.dump(2, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + '\n';
  file_->write({std::as_bytes(std::span(text))});
}

}  // namespace tilepipe::cli
