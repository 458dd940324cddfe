// The device that a block runs on or those that it is spread over, and the flags that name them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "table.hpp"
#include "tilepipe/parallel.hpp"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
class Option;
}  // namespace CLI

namespace tilepipe::cli {

/// Adds --device. `device` stays empty for "auto", and must outlive the parsing.
CLI::Option* add_device_flag(CLI::App& verb, std::optional<Device>& device);
/// What --device stands for. Throws if that is a GPU which cannot be used.
Device resolve_device(std::optional<Device> device);
/// Throws, naming the flag that asked for it, unless the GPU exists and is new enough.
Device require_gpu(std::string_view flag, int ordinal);

/// "cpu" or "cuda:0".
std::string device_name(Device device);

struct DeviceSet {
  enum class Kind : std::uint8_t { kCpu, kGpu, kPartition };

  /// Never empty, and all of one kind.
  std::vector<Processor> members;

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  [[nodiscard]] Kind kind() const;
  /// Whose memory a member uses. A call's tensors lie with member 0.
  [[nodiscard]] Device device(int member = 0) const;
  /// Nothing for a thread.
  [[nodiscard]] std::optional<int> sms(int member = 0) const;
  /// "cuda:1", "cuda:0 partition 1" or "cpu 1".
  [[nodiscard]] std::string name(int member) const;
};

/// "2 partitions of cuda:0 (NVIDIA H100), 64 of its 132 SMs each".
std::string describe(const DeviceSet& devices);
/// What results on such devices do not show. Empty for whole GPUs.
std::string caveat(const DeviceSet& devices);
/// The fields kind, count, sms_per_device and names.
Json to_json(const DeviceSet& devices);

/// Every scheduler but `auto`.
inline constexpr std::array kNamedSchedulers{Scheduler::kSingleTile, Scheduler::kStatic,
                                             Scheduler::kDynamic};
/// Every strategy but `auto` that differs from the others on this many devices, baselines first.
std::vector<Strategy> strategies_for(int devices);

/// All GPUs if there are several and the user has not named `first`, else two partitions of it or
/// two CPU threads.
DeviceSet default_devices(Device first, bool is_named);

/// --devices and --partitions.
class DeviceFlags {
 public:
  /// The verb must have --device, and the object must outlive the parsing. With `lists`,
  /// --partitions takes several counts.
  void add_to(CLI::App& verb, bool lists);

  /// Empty without either flag. Partitions are those of `whole`.
  [[nodiscard]] std::vector<DeviceSet> resolve(Device whole) const;

 private:
  std::vector<std::string> devices_;
  std::vector<int> partitions_;
};

}  // namespace tilepipe::cli
