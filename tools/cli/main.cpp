#include <fmt/format.h>

#include <csignal>
#include <cstdio>
#include <exception>
#include <new>
#include <string_view>

#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;

int fail(int status, std::string_view message) {
  std::fflush(stdout);
  std::fprintf(stderr, "tilepipe: %.*s\n", static_cast<int>(message.size()), message.data());
  return status;
}

void add_verbs(CLI::App& app) {
  app.require_subcommand(0, 1);
  add_run(app);
  add_bench(app);
  add_tune(app);
  add_trace(app);
  add_selftest(app);
  add_simulate(app);
  add_study(app);
}

int run_command(int argc, char** argv) {
  CLI::App app("Runs MLP blocks as one tile-pipelined launch.", "tilepipe");
  app.set_version_flag("--version", "tilepipe " TILEPIPE_VERSION);
  add_verbs(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ParseError& error) {
    return fail(kMisused, fmt::format("{} (see --help)", error.what()));
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kMisused;
  }
  return std::fflush(stdout) == 0 && std::ferror(stdout) == 0
             ? 0
             : fail(kFailed, "cannot write to standard output");
}

}  // namespace
}  // namespace tilepipe::cli

int main(int argc, char** argv) {
  using namespace tilepipe::cli;
  // A file size limit then fails the write, which cleans up, instead of killing the process.
  std::signal(SIGXFSZ, SIG_IGN);
  // What has been printed then shows at once, also in a pipe.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    return run_command(argc, argv);
  } catch (const std::bad_alloc&) {
    return fail(kFailed, "out of memory");
  } catch (const std::exception& error) {
    return fail(kFailed, error.what());
  }
}
