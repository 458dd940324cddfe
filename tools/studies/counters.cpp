#include "counters.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include "measure/timing.hpp"

namespace tilepipe::studies {
namespace {

struct NoCounters : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Appends what arrives until the writers are gone. False if the time runs out first.
bool read_to_end(int descriptor, double limit_s, std::string& output) {
  const Stopwatch watch;
  std::array<char, 4096> piece{};
  while (watch.elapsed_s() < limit_s) {
    pollfd wanted{.fd = descriptor, .events = POLLIN, .revents = 0};
    if (poll(&wanted, 1, /*timeout=*/50) <= 0) continue;
    const ssize_t bytes = read(descriptor, piece.data(), piece.size());
    if (bytes <= 0) return true;
    output.append(piece.data(), bytes);
  }
  return false;
}

/// Both of ncu's output streams.
std::string run_ncu(std::vector<std::string> words, double limit_s) {
  std::vector<char*> arguments(words.size() + 1);
  std::transform(words.begin(), words.end(), arguments.begin(),
                 [](std::string& word) { return word.data(); });
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category());
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
  // In a group of its own, the profiled program can be stopped together with ncu.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  const int error = posix_spawnp(&child, "ncu", &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);

  std::string output;
  const bool finished = error == 0 && read_to_end(ends[0], limit_s, output);
  close(ends[0]);
  if (error == ENOENT) throw NoCounters("ncu (Nsight Compute) is not on PATH");
  if (error != 0) throw NoCounters("ncu cannot start: " + std::generic_category().message(error));
  if (!finished) kill(-child, SIGKILL);
  waitpid(child, nullptr, 0);
  if (!finished) throw NoCounters("ncu took too long, and was stopped");
  return output;
}

/// ncu quotes every field.
std::vector<std::string> fields_of(const std::string& line) {
  std::vector<std::string> fields;
  std::istringstream stream(line);
  for (std::string between, field;
       std::getline(stream, between, '"') && std::getline(stream, field, '"');) {
    fields.push_back(field);
  }
  return fields;
}

double figure_in(std::string field, const std::string& metric) {
  std::erase(field, ',');
  double value = 0;
  const char* end = field.data() + field.size();
  if (field.empty() || std::from_chars(field.data(), end, value).ptr != end) {
    throw NoCounters("ncu gives '" + field + "' for " + metric);
  }
  return value;
}

std::vector<std::vector<double>> sum_groups(const std::string& output,
                                            const std::vector<std::string>& metrics) {
  std::vector<std::vector<double>> groups;
  std::vector<double> totals(metrics.size());
  std::vector<std::string> headings;
  std::istringstream lines(output);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("==ERROR== ")) throw NoCounters("ncu says: " + line.substr(10));
    if (!line.starts_with('"')) continue;
    const std::vector<std::string> fields = fields_of(line);
    const auto field = [&](const std::string& heading) {
      const std::size_t index =
          std::find(headings.begin(), headings.end(), heading) - headings.begin();
      if (index >= fields.size()) throw NoCounters("ncu does not report " + heading);
      return fields[index];
    };
    if (headings.empty()) {
      headings = fields;
    } else if (field("Kernel Name").find(kGroupEndKernel) != std::string::npos) {
      groups.push_back(totals);
      totals.assign(metrics.size(), 0);
    } else if (!field("ID").empty()) {  // The row of units has none.
      for (std::size_t i = 0; i < totals.size(); ++i) {
        totals[i] += figure_in(field(metrics[i]), metrics[i]);
      }
    }
  }
  return groups;
}

}  // namespace

Counters read_counters(const std::vector<std::string>& command,
                       const std::vector<std::string>& metrics, std::size_t groups,
                       double limit_s) {
  std::vector<std::string> words{"ncu",
                                 "--clock-control=none",
                                 "--cache-control=none",
                                 "--profile-from-start=off",
                                 "--csv",
                                 "--page=raw",
                                 "--print-units=base",
                                 fmt::format("--metrics={}", fmt::join(metrics, ","))};
  words.insert(words.end(), command.begin(), command.end());
  try {
    Counters counters{sum_groups(run_ncu(words, limit_s), metrics)};
    if (counters.groups.size() == groups) return counters;
    return {.why_missing =
                fmt::format("ncu reported {} of {} launches", counters.groups.size(), groups)};
  } catch (const NoCounters& reason) {
    return {.why_missing = reason.what()};
  }
}

}  // namespace tilepipe::studies
