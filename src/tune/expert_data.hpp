// The operands of a moe call that a tool owns: random ones, or a checkpoint's.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/experts.hpp"
#include "core/quantization.hpp"
#include "cuda/memory.hpp"

namespace tilepipe {

/// Each token's experts and their weights, row-major on the host. Every id is in range.
struct HostRouting {
  std::int64_t tokens = 0;
  int top_k = 0;
  std::vector<std::int32_t> ids = {};
  std::vector<float> weights = {};

  [[nodiscard]] Choices choices() const {
    return {{ids.data(), tokens, top_k}, {weights.data(), tokens, top_k}, IdType::kInt32, true};
  }
};

/// Tokens draw distinct experts, and the n-th most popular one is 1/n as likely as the first.
HostRouting skewed_routing(const ExpertShape& shape);

struct ExpertData {
  Device device;
  /// All but the routing and out.
  MoeArguments arguments = {};
  std::vector<Buffer> buffers = {};
  HostRouting routing = {};
  /// Timed calls take turns with this many renumberings of the experts, which keeps the weights of
  /// the popular ones out of L2.
  int rotations = 1;
};

/// Experts without their data.
struct ExpertSpec {
  DType dtype = DType::kBFloat16;
  ExpertShape shape = {};
  bool biased = false;
  /// Of both weights. Set it with quantized(), which gives the shape its precision.
  std::optional<Quantization> quantization = std::nullopt;
};

ExpertSpec quantized(ExpertSpec spec, const std::optional<Quantization>& kind);

/// Scaled and padded as a RandomBlock is, with a skewed routing.
ExpertData random_experts(Device device, const ExpertSpec& spec);

template <typename Value>
Buffer uploaded(Device device, const std::vector<Value>& values) {
  Buffer buffer(device, values.size() * sizeof(Value));
  if (!values.empty()) buffer.upload(values.data(), buffer.bytes());
  return buffer;
}

}  // namespace tilepipe
