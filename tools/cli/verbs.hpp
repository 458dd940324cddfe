// The verbs of the command. Each adds a subcommand whose callback does the work, and fails by
// throwing: main() prints the message as one line and exits non-zero.
#pragma once

#include "flag_checks.hpp"
#include "outputs.hpp"

namespace tilepipe::cli {

void add_run(CLI::App& app);
void add_bench(CLI::App& app);
void add_tune(CLI::App& app);
void add_trace(CLI::App& app);
void add_selftest(CLI::App& app);
void add_simulate(CLI::App& app);
void add_study(CLI::App& app);

}  // namespace tilepipe::cli
