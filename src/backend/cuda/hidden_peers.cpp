// Asks NVML, the driver's management library, about GPUs that CUDA does not list.
#include <dlfcn.h>
#include <fmt/format.h>

#include "backend/cuda/peers.hpp"

namespace tilepipe::gpu {
namespace {

/// As in nvml.h. Zero stands for success in a result, and for support in a status.
enum Capability : int { kRead = 0, kWrite = 1, kAtomics = 3 };
using Handle = void*;

std::string text_of(const Uuid& uuid) {
  std::string text = "GPU";
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    const bool starts_group = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<unsigned char>(uuid[i]));
  }
  return text;
}

}  // namespace

Reach reach_by_uuid(const Uuid& from, const Uuid& to) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
  const auto succeeds = []<typename... Arguments>(const char* name, Arguments... arguments) {
    void* function = library == nullptr ? nullptr : dlsym(library, name);
    return function != nullptr &&
           reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  };
  static const bool has_started = succeeds("nvmlInit_v2");
  Handle first = nullptr;
  Handle second = nullptr;
  const auto has = [&](Capability capability) {
    int status = -1;
    return succeeds("nvmlDeviceGetP2PStatus", first, second, capability, &status) && status == 0;
  };
  if (!has_started || !succeeds("nvmlDeviceGetHandleByUUID", text_of(from).c_str(), &first) ||
      !succeeds("nvmlDeviceGetHandleByUUID", text_of(to).c_str(), &second)) {
    return Reach::kNone;
  }
  if (first == second) return Reach::kFull;
  if (!has(kRead) || !has(kWrite)) return Reach::kNone;
  return has(kAtomics) ? Reach::kFull : Reach::kNoAtomics;
}

}  // namespace tilepipe::gpu
