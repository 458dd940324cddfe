#include "progress.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

namespace tilepipe::cli {

Progress::Progress(std::size_t steps) : steps_(steps), terminal_(isatty(STDERR_FILENO) == 1) {}

Progress::~Progress() {
  clear();
}

void Progress::step(std::string_view what) {
  ++started_;
  if (!terminal_ && std::chrono::steady_clock::now() - start_ < std::chrono::seconds(1)) return;
  clear();
  fmt::print(stderr, "[{}/{}] {}{}", started_, steps_, what, terminal_ ? "" : "\n");
}

void Progress::clear() const {
  if (terminal_) std::fputs("\r\033[K", stderr);
}

}  // namespace tilepipe::cli
