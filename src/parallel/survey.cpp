#include "parallel/survey.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "backend/backend.hpp"
#include "backend/cuda/graph_timer.hpp"
#include "backend/gpus.hpp"
#include "core/refuse.hpp"
#include "program/chain_parts.hpp"

namespace tilepipe {
namespace {

std::string name_of(const Processor& processor) {
  if (const auto* part = std::get_if<Partition>(&processor)) {
    return fmt::format("partition {} of GPU {} ({} SMs)", part->index(), part->gpu(), part->sms());
  }
  const Device device = memory_of(processor);
  return device.is_cpu() ? "the CPU" : fmt::format("GPU {}", device.gpu);
}

bool go_together(const Processor& a, const Processor& b) {
  if (a.index() != b.index()) return false;
  if (const auto* part = std::get_if<Partition>(&a)) {
    const auto& other = std::get<Partition>(b);
    return part->gpu() == other.gpu() && part->sms() == other.sms() &&
           part->index() != other.index();
  }
  const Device first = memory_of(a);
  const Device second = memory_of(b);
  return first.is_cpu() ? second.is_cpu() : !second.is_cpu() && first != second;
}

void validate_devices(std::string_view operation, const ParallelSetup& setup) {
  if (setup.group && !setup.devices.empty()) {
    refuse(operation, "got both devices and a group, but takes one of them");
  }
  const std::vector<Processor> devices = own_devices(setup);
  if (devices.empty() || devices.size() > kMaxDevices) {
    refuse(operation, "got {} devices, but takes 1 to {}, or a group", devices.size(), kMaxDevices);
  }
  for (std::size_t i = 0; i < devices.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      if (go_together(devices[j], devices[i])) continue;
      refuse(operation,
             "devices {} and {} are {} and {}, but all must be CPU threads, different GPUs, or "
             "different partitions from one split of a GPU",
             j, i, name_of(devices[j]), name_of(devices[i]));
    }
  }
  for (const Processor& each : devices)
    require_usable(operation, memory_of(each), setup.options.kernel);
  const auto count = setup.group ? setup.group->size : std::ssize(devices);
  if (setup.strategy == Strategy::kHybrid && count % 2 != 0) {
    refuse(operation, "strategy is 'hybrid', which needs an even number of devices, but got {}",
           count);
  }
}

/// Where a rank's device is.
struct Whereabouts {
  std::array<char, 512> host = {};
  gpu::Uuid uuid = {};
  int compute_capability = 0;
};

/// NCCL_HOSTID counts as it does for NCCL, so that one machine can stand in for several.
std::array<char, 512> host_identity() {
  std::array<char, 256> host_name{};
  gethostname(host_name.data(), host_name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  const char* given = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  std::array<char, 512> identity{};
  fmt::format_to_n(identity.data(), identity.size(), "{} {} {}", boot, host_name.data(),
                   given == nullptr ? "" : given);
  return identity;
}

Whereabouts whereabouts_of(Device device) {
  Whereabouts found{.host = host_identity()};
  if (device.is_cpu()) return found;
  found.uuid = gpu::uuid_of(device.gpu);
  found.compute_capability = gpu::properties(device.gpu).compute_capability;
  return found;
}

std::array<gpu::Reach, kMaxDevices> reach_from(Device device, std::span<const Whereabouts> all) {
  std::array<gpu::Reach, kMaxDevices> reach{};
  reach.fill(gpu::Reach::kFull);
  for (std::size_t i = 0; i < all.size() && !device.is_cpu(); ++i) {
    const std::optional<int> ordinal = gpu::find_by_uuid(all[i].uuid);
    reach[i] = ordinal ? gpu::reach_of(device.gpu, *ordinal)
                       : gpu::reach_by_uuid(gpu::uuid_of(device.gpu), all[i].uuid);
  }
  return reach;
}

}  // namespace

std::vector<Processor> own_devices(const ParallelSetup& setup) {
  return setup.group ? std::vector<Processor>{setup.group->device} : setup.devices;
}

Options options_on(const Processor& processor, Options options, int devices) {
  if (const auto* part = std::get_if<Partition>(&processor)) {
    options.max_sms = std::min(part->sms(), options.max_sms.value_or(part->sms()));
  } else if (memory_of(processor).is_cpu() && !options.max_sms) {
    options.max_sms = std::max(1, static_cast<int>(std::thread::hardware_concurrency()) / devices);
  }
  return options;
}

void validate(const Chain& chain, const ParallelSetup& setup) {
  const std::string_view operation = chain.operation;
  validate(operation, setup.options);
  if (setup.options.batch_invariant)
    refuse(operation, "batch_invariant is set, but a strategy's sums depend on the token count");
  if (setup.strategy > Strategy::kHybrid) {
    refuse(operation, "strategy {} is not a known value", static_cast<int>(setup.strategy));
  }
  if (setup.max_tokens < 1 || setup.max_tokens > kMaxExtent) {
    refuse(operation, "max_tokens is {}, but must be from 1 to {}", setup.max_tokens, kMaxExtent);
  }
  for (const Layer& layer : chain.layers()) {
    if (layer.weight.rows > 0 && layer.weight.columns > 0) continue;
    refuse(operation, "a weight is [{}, {}], but no size may be zero", layer.weight.rows,
           layer.weight.columns);
  }
  if (setup.group) validate(operation, {.timeout_s = setup.group->timeout_s});
  validate_devices(operation, setup);
  if (setup.weights_device.is_cpu()) return;
  gpu::properties(setup.weights_device.gpu);
  if (gpu::is_capturing(setup.weights_device.gpu, setup.stream)) {
    refuse(operation, "the stream is being captured, but a block must be built before that");
  }
}

std::string describe(const Chain& chain, const ParallelSetup& setup) {
  const Layer& first = chain.layers().front();
  std::string text = fmt::format("{} {}", name(chain.dtype), first.inputs());
  for (const Layer& layer : chain.layers()) text += fmt::format(" -> {}", layer.weight.rows);
  if (first.scales && is_one_part(chain, /*takes_quantized=*/true))
    text += fmt::format(", {} weights", traits(first.main_loop()).label);
  const Options& options = setup.options;
  text += fmt::format(
      ", {}{}, strategy '{}', max_tokens {}, kernel '{}', scheduler '{}', max_sms {}, timeout_s "
      "{}, on_timeout '{}'",
      first.gate ? "gated " : "", name(first.activation), name(setup.strategy), setup.max_tokens,
      name(options.kernel), name(options.scheduler),
      options.max_sms ? std::to_string(*options.max_sms) : "unset",
      options.timeout_s ? fmt::to_string(*options.timeout_s) : "unset", name(options.on_timeout));
  if (setup.group) {
    return text + fmt::format(", {} ranks on {}", setup.group->size,
                              setup.group->device.is_cpu() ? "the CPU" : "GPUs");
  }
  for (const Processor& each : setup.devices) text += ", " + name_of(each);
  return text;
}

DeviceFacts survey(const ParallelSetup& setup, const BuildOverrides& overrides, Ranks& ranks) {
  std::vector<Whereabouts> all;
  DeviceFacts facts{.is_group = setup.group.has_value()};
  if (setup.group) {
    all = ranks.gather(whereabouts_of(setup.group->device));
    std::ranges::copy(ranks.gather(reach_from(setup.group->device, all)), facts.reach.begin());
  } else {
    for (const Processor& each : setup.devices) all.push_back(whereabouts_of(memory_of(each)));
    for (std::size_t i = 0; i < all.size(); ++i) {
      facts.reach[i] = reach_from(memory_of(setup.devices[i]), all);
    }
  }

  facts.count = static_cast<int>(all.size());
  bool shares_a_device = facts.count == 1;
  for (int i = 0; i < facts.count; ++i) {
    facts.compute_capability[i] = all[i].compute_capability;
    facts.is_one_host &= all[i].host == all[0].host;
    for (int j = 0; j < i; ++j) {
      shares_a_device |= all[i].host == all[j].host && all[i].uuid == all[j].uuid;
    }
  }
  facts.shares_memory = !setup.group && shares_a_device && !overrides.separate_memories;
  if (!setup.group) return facts;
  if (all[0].compute_capability == 0) {
    facts.fallback_failure = "NCCL does not run on the CPU";
  } else if (shares_a_device && !overrides.needs_nccl) {
    facts.fallback_failure = "NCCL needs a GPU for each rank";
  }
  return facts;
}

}  // namespace tilepipe
