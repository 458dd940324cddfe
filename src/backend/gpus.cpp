#include "backend/gpus.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {
namespace {

pid_t cuda_process() {
  static const pid_t process = getpid();
  return process;
}

const Inventory& inventory() {
  static const Inventory instance = [] {
    cuda_process();
    return take_inventory();
  }();
  return instance;
}

}  // namespace

int count() {
  return static_cast<int>(inventory().gpus.size());
}

bool is_forked_child() {
  return cuda_process() != getpid();
}

std::string why_unavailable() {
  return inventory().why_empty;
}

const Properties& properties(int ordinal) {
  if (ordinal < 0 || ordinal >= count()) {
    throw InvalidArgument(fmt::format(
        "tilepipe cannot use GPU {}: {}", ordinal,
        count() == 0 ? why_unavailable() : fmt::format("the last one is GPU {}", count() - 1)));
  }
  return inventory().gpus[ordinal];
}

std::optional<std::string> why_too_old(const Properties& card) {
  const int capability = card.compute_capability;
  if (capability >= kAmpereCapability) return std::nullopt;
  return fmt::format("{} has compute capability {}.{}, but tilepipe needs 8.0 or later", card.name,
                     capability / 10, capability % 10);
}

int allowed_sms(const Execution& execution) {
  const int sms = properties(execution.device.gpu).sms;
  return std::min(sms, execution.options.max_sms.value_or(sms));
}

}  // namespace tilepipe::gpu
