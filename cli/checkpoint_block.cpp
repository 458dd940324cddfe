#include "checkpoint_block.hpp"

#include <optional>
#include <utility>

#include "tune/expert_data.hpp"

namespace tilepipe::cli {
namespace {

template <typename Value>
void* move_values(Device device, std::vector<Value>& values, std::vector<Buffer>& buffers) {
  return buffers.emplace_back(uploaded(device, std::exchange(values, {}))).data();
}

}  // namespace

DeviceWeight move_to(Device device, checkpoint::HostWeight& weight, std::vector<Buffer>& buffers) {
  if (!weight.kind) return {weight.view_at(move_values(device, weight.values, buffers)), {}};
  return {weight.view_at(move_values(device, weight.bytes, buffers)),
          weight.scales_at(move_values(device, weight.scales, buffers))};
}

CheckpointBlock::CheckpointBlock(Device device, checkpoint::BlockWeights weights,
                                 checkpoint::Array input)
    : shape_(std::move(input.shape)), out_(device, input.values.size() * kElementBytes) {
  const auto weight = [&](checkpoint::Projection& projection, std::optional<ConstScales>& scales) {
    const DeviceWeight moved = move_to(device, projection.weight, operands_);
    const ConstMatrix matrix{moved.view.data, moved.view.rows, moved.view.columns};
    scales = moved.scales;
    return projection.transposed ? matrix.transposed() : matrix;
  };
  const auto bias = [&](checkpoint::Projection& projection) -> std::optional<ConstVector> {
    if (projection.bias.values.empty()) return std::nullopt;
    return ConstVector{move_values(device, projection.bias.values, operands_),
                       projection.bias.columns};
  };
  const checkpoint::BlockShape& block = weights.shape;
  const std::int64_t tokens = std::ssize(input.values) / block.hidden;
  MlpArguments arguments{.dtype = weights.formats.dtype,
                         .x = {move_values(device, input.values, operands_), tokens, block.hidden},
                         .activation = block.activation,
                         .up_bias = bias(weights.up),
                         .gate_bias = bias(weights.gate),
                         .down_bias = bias(weights.down),
                         .out = {out_.data(), tokens, block.hidden}};
  arguments.up = weight(weights.up, arguments.up_scales);
  arguments.down = weight(weights.down, arguments.down_scales);
  if (block.gated) arguments.gate = weight(weights.gate, arguments.gate_scales);
  chain_ = make_chain(arguments);
  if (tokens > 0) out_.fill(0xFF);  // NaN, so that a row which is skipped cannot pass the check.
}

checkpoint::Array CheckpointBlock::output() const {
  checkpoint::Array array{chain_.dtype, shape_,
                          std::vector<std::uint16_t>(out_.bytes() / kElementBytes)};
  if (!array.values.empty()) out_.download(array.values.data(), out_.bytes());
  return array;
}

}  // namespace tilepipe::cli
