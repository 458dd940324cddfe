#include "checkpoint_block.hpp"

#include <optional>
#include <utility>

namespace tilepipe::cli {

CheckpointBlock::CheckpointBlock(Device device, checkpoint::BlockWeights weights,
                                 checkpoint::Array input)
    : device_(device),
      shape_(std::move(input.shape)),
      out_(device, input.values.size() * kElementBytes) {
  const auto weight = [&](checkpoint::Projection& projection, std::int64_t outputs,
                          std::int64_t inputs) {
    const void* data = upload(std::move(projection.weight));
    return weights.transposed ? ConstMatrix{data, inputs, outputs}.transposed()
                              : ConstMatrix{data, outputs, inputs};
  };
  const auto bias = [&](checkpoint::Projection& projection) -> std::optional<ConstVector> {
    const std::int64_t size = std::ssize(projection.bias);
    if (size == 0) return std::nullopt;
    return ConstVector{upload(std::move(projection.bias)), size};
  };
  const checkpoint::BlockShape& block = weights.shape;
  const std::int64_t tokens = std::ssize(input.values) / block.hidden;
  MlpArguments arguments{.dtype = weights.dtype,
                         .x = {upload(std::move(input.values)), tokens, block.hidden},
                         .up = weight(weights.up, block.intermediate, block.hidden),
                         .down = weight(weights.down, block.hidden, block.intermediate),
                         .activation = block.activation,
                         .up_bias = bias(weights.up),
                         .gate_bias = bias(weights.gate),
                         .down_bias = bias(weights.down),
                         .out = {out_.data(), tokens, block.hidden}};
  if (block.gated) arguments.gate = weight(weights.gate, block.intermediate, block.hidden);
  chain_ = make_chain(arguments);
  if (tokens > 0) out_.fill(0xFF);  // NaN, so that a row which is skipped cannot pass the check.
}

checkpoint::Array CheckpointBlock::output() const {
  checkpoint::Array array{chain_.dtype, shape_,
                          std::vector<std::uint16_t>(out_.bytes() / kElementBytes)};
  if (!array.values.empty()) out_.download(array.values.data(), out_.bytes());
  return array;
}

const void* CheckpointBlock::upload(std::vector<std::uint16_t> values) {
  Buffer& buffer = operands_.emplace_back(device_, values.size() * kElementBytes);
  if (!values.empty()) buffer.upload(values.data(), buffer.bytes());
  values = std::vector<std::uint16_t>();  // A parameter lives to the end of the caller's statement.
  return buffer.data();
}

}  // namespace tilepipe::cli
