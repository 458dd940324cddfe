#include "outputs.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <utility>
#include <vector>

#include "backend/gpus.hpp"
#include "checkpoint/file_error.hpp"
#include "checkpoint/hub_cache.hpp"
#include "checkpoint/tensor_store.hpp"
#include "runtime/tuning_cache.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

namespace fs = std::filesystem;

/// A file that an output must not replace.
struct ProtectedFile {
  fs::path path;
  std::string role;
};

/// Any text may, unless it is checked against a list of names.
bool may_name_a_file(const CLI::Option& flag) {
  const std::string type = flag.get_type_name();
  return !type.starts_with("INT") && !type.starts_with("FLOAT") && type != "TEXT:NAME" &&
         !type.starts_with("TEXT:{");
}

std::vector<ProtectedFile> inputs_of(const CLI::App& verb, const std::list<Output>& outputs) {
  std::vector<ProtectedFile> inputs;
  const auto add = [&inputs](const fs::path& path, const std::string& role) {
    std::error_code ignored;
    if (fs::is_directory(path, ignored)) {
      for (const fs::path& file : checkpoint::files_of(path))
        inputs.push_back({file, "part of the checkpoint in " + role});
    } else if (fs::exists(path, ignored)) {
      inputs.push_back({path == "-" ? "./-" : path, role});
    }
  };
  for (const CLI::Option* flag : verb.get_options()) {
    if (!may_name_a_file(*flag) || std::ranges::count(outputs, flag->get_name(), &Output::flag) > 0)
      continue;
    for (const std::string& value : flag->results()) {
      add(value, flag->get_name());
      if (const auto cached = checkpoint::find_in_hub_cache(value)) add(*cached, flag->get_name());
    }
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): we never set one.
  if (const char* machine = std::getenv("TILEPIPE_MACHINE")) add(machine, "$TILEPIPE_MACHINE");
  for (const fs::path& entry : cache_files(cache_directory())) add(entry, "the tuning cache");
  return inputs;
}

}  // namespace

void Output::write(std::string_view text) const {
  file.value().write({std::as_bytes(std::span(text))});
}

Output& Outputs::add(CLI::App& verb, const std::string& flag, const std::string& description,
                     const std::string& in_place_of) {
  Output& output = outputs_.emplace_back(Output{flag, in_place_of});
  verb.add_option(flag, output.path, description + "; - is standard output")->type_name("FILE");
  return output;
}

void Outputs::run(CLI::App& verb, std::function<void()> work) {
  verb_ = &verb;
  add(verb, "--json", "Also write the results as JSON");
  verb.callback([this, work = std::move(work)] {
    open();
    work();
  });
}

void Outputs::open() {
  std::vector<ProtectedFile> taken = inputs_of(*verb_, outputs_);
  bool takes_standard_output = false;
  for (Output& output : outputs_) {
    if (!output.path) continue;
    for (const auto& [path, role] : taken) {
      if (role == output.in_place_of || !checkpoint::same_destination(*output.path, path)) continue;
      throw checkpoint::FileError(
          *output.path,
          fmt::format("{} must not be the same file as {} ({})", output.flag, path.string(), role));
    }
    taken.push_back({*output.path, output.flag});
    takes_standard_output |= output.file.emplace(*output.path).is_standard_output();
  }
  // The file has kept its own descriptor.
  if (takes_standard_output) dup2(STDERR_FILENO, STDOUT_FILENO);
}

void Outputs::write_report(Device device, const Json& fields) const {
  if (!outputs_.back().file) return;
  Json report = {{"format_version", kReportFormatVersion},
                 {"tilepipe_version", TILEPIPE_VERSION},
                 {"verb", verb_->get_name()},
                 {"device", device_name(device)},
                 {"gpu", nullptr}};
  if (!device.is_cpu()) report["gpu"] = gpu::properties(device.gpu).name;
  report.update(fields);
  // A folder's name need not be UTF-8.
  outputs_.back().write(report.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

}  // namespace tilepipe::cli
