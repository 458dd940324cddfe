#include "device_set.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "backend/backend.hpp"
#include "backend/gpus.hpp"
#include "flag_checks.hpp"
#include "plan/links.hpp"
#include "tilepipe/tilepipe.hpp"

namespace tilepipe::cli {
namespace {

/// The GPU need not exist.
Device parse_device(std::string_view text) {
  if (text == "cpu") return Device::cpu();
  if (text == "cuda") return Device::cuda();
  constexpr std::string_view kPrefix = "cuda:";
  const std::string_view digits = text.substr(text.starts_with(kPrefix) ? kPrefix.size() : 0);
  int ordinal = -1;
  std::from_chars(digits.data(), digits.data() + digits.size(), ordinal);
  if (ordinal < 0 || digits != std::to_string(ordinal)) {
    throw InvalidArgument(fmt::format("'{}' must be cpu, cuda, cuda:N or N", text));
  }
  return Device::cuda(ordinal);
}

DeviceSet parse_members(const std::vector<std::string>& names) {
  const std::string flag = fmt::format("--devices {}", fmt::join(names, ","));
  std::vector<Device> members(names.size());
  std::ranges::transform(names, members.begin(), parse_device);
  if (members.size() < 2 || members.size() > kMaxDevices) {
    throw InvalidArgument(fmt::format("{} must name 2 to {} devices", flag, kMaxDevices));
  }
  for (const Device member : members) {
    if (member.is_cpu() != members.front().is_cpu()) {
      throw InvalidArgument(flag + " must name only GPUs or only cpu");
    }
    if (!member.is_cpu() && std::ranges::count(members, member) > 1) {
      throw InvalidArgument(flag + " names a GPU twice; to split one, use --partitions");
    }
  }
  for (const Device member : members) {
    if (!member.is_cpu()) require_gpu(flag, member.gpu);
  }
  return {{members.begin(), members.end()}};
}

DeviceSet split_gpu(Device whole, int count) {
  const std::vector<Partition> parts = partitions(count, whole.gpu);
  return {{parts.begin(), parts.end()}};
}

std::string_view kind_name(DeviceSet::Kind kind) {
  if (kind == DeviceSet::Kind::kCpu) return "cpu";
  return kind == DeviceSet::Kind::kGpu ? "gpu" : "partition";
}

}  // namespace

CLI::Option* add_device_flag(CLI::App& verb, std::optional<Device>& device) {
  const auto parse = [](std::string_view text) {
    return text == "auto" ? std::nullopt : std::optional(parse_device(text));
  };
  return add_named_option(verb, "--device", device, parse, "auto, cpu, cuda, cuda:N or N")
      ->default_str("auto");
}

Device resolve_device(std::optional<Device> device) {
  if (!device) return default_device();
  return device->is_cpu() ? *device : require_gpu("--device " + device_name(*device), device->gpu);
}

Device require_gpu(std::string_view flag, int ordinal) {
  if (gpu::count() == 0) {
    throw DeviceError(fmt::format("{}: there is no GPU: {}", flag, gpu::why_unavailable()));
  }
  if (const auto reason = why_too_old(gpu::properties(ordinal))) {
    throw DeviceError(fmt::format("{}: {}", flag, *reason));
  }
  return Device::cuda(ordinal);
}

std::string device_name(Device device) {
  return device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.gpu);
}

DeviceSet::Kind DeviceSet::kind() const {
  if (std::holds_alternative<Partition>(members.front())) return Kind::kPartition;
  return device().is_cpu() ? Kind::kCpu : Kind::kGpu;
}

Device DeviceSet::device(int member) const {
  const auto* part = std::get_if<Partition>(&members[member]);
  return part != nullptr ? Device::cuda(part->gpu()) : std::get<Device>(members[member]);
}

std::optional<int> DeviceSet::sms(int member) const {
  if (kind() == Kind::kCpu) return std::nullopt;
  const auto* part = std::get_if<Partition>(&members[member]);
  return part != nullptr ? part->sms() : gpu::properties(device(member).gpu).sms;
}

std::string DeviceSet::name(int member) const {
  const std::string whole = device_name(device(member));
  if (kind() == Kind::kGpu) return whole;
  return fmt::format("{} {}{}", whole, kind() == Kind::kPartition ? "partition " : "", member);
}

std::string describe(const DeviceSet& devices) {
  if (devices.kind() == DeviceSet::Kind::kCpu)
    return devices.size() == 1 ? "the CPU" : fmt::format("{} CPU threads", devices.size());
  if (devices.kind() == DeviceSet::Kind::kPartition) {
    const gpu::Properties& card = gpu::properties(devices.device().gpu);
    return fmt::format("{} partitions of {} ({}), {} of its {} SMs each", devices.size(),
                       device_name(devices.device()), card.name, *devices.sms(), card.sms);
  }
  std::vector<std::string> cards;
  for (int member = 0; member < devices.size(); ++member) {
    cards.push_back(fmt::format("{} ({})", devices.name(member),
                                gpu::properties(devices.device(member).gpu).name));
  }
  if (cards.size() == 1) return cards.front();
  return fmt::format("{} GPUs: {}", devices.size(), fmt::join(cards, ", "));
}

std::string caveat(const DeviceSet& devices) {
  if (devices.kind() == DeviceSet::Kind::kGpu) return {};
  if (devices.kind() == DeviceSet::Kind::kCpu) {
    return "This is the CPU back end, which is built for correctness. It says nothing of a GPU.";
  }
  return "Partitions have no NVLink between them: they share one GPU's memory, L2 and power limit.";
}

Json to_json(const DeviceSet& devices) {
  Json json = {{"kind", kind_name(devices.kind())},
               {"count", devices.size()},
               {"sms_per_device", or_null(devices.sms())}};
  for (int member = 0; member < devices.size(); ++member) {
    json["names"].push_back(devices.name(member));
  }
  return json;
}

std::vector<Strategy> strategies_for(int devices) {
  std::vector strategies{Strategy::kMicroBatch, Strategy::kTensor, Strategy::kPipeline,
                         Strategy::kTensorPipelined};
  if (devices >= 4 && devices % 2 == 0) strategies.push_back(Strategy::kHybrid);
  return strategies;
}

DeviceSet default_devices(Device first, bool is_named) {
  if (first.is_cpu()) return {{Device::cpu(), Device::cpu()}};
  if (is_named || gpu::count() == 1) return split_gpu(first, 2);
  DeviceSet devices;
  for (int ordinal = 0; ordinal < std::min(gpu::count(), kMaxDevices); ++ordinal) {
    devices.members.emplace_back(Device::cuda(ordinal));
  }
  return devices;
}

void DeviceFlags::add_to(CLI::App& verb, bool lists) {
  CLI::Option* devices = verb.add_option("--devices", devices_,
                                         "Spread the block over GPUs (0,1) or threads (cpu,cpu)")
                             ->check(parsed_by(parse_device))
                             ->delimiter(',');
  takes_list(
      verb.add_option("--partitions", partitions_, "Spread it over this many parts of one GPU"),
      lists)
      ->check(integer_from(2, kMaxDevices))
      ->excludes(devices);
  devices->excludes("--device");
}

std::vector<DeviceSet> DeviceFlags::resolve(Device whole) const {
  if (!devices_.empty()) return {parse_members(devices_)};
  std::vector<DeviceSet> sets;
  for (const int count : partitions_) {
    if (whole.is_cpu()) {
      require_gpu("--partitions", 0);
      throw InvalidArgument("--partitions splits a GPU, but --device is cpu");
    }
    sets.push_back(split_gpu(whole, count));
  }
  return sets;
}

}  // namespace tilepipe::cli
