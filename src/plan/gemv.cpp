#include "plan/gemv.hpp"

#include <algorithm>

#include "core/view.hpp"

namespace tilepipe {
namespace {

// The limits were measured on an H100, with the experts of six models.

/// Smaller experts leave nothing to gain but launches.
constexpr std::int64_t kFewestWeights = 1 << 20;
constexpr int kMostTiles = 65535;
constexpr int kWarpsPerSm = 16;

/// The other kernels read FP8 as fast, once their fixed costs no longer count.
bool gains_on_fp8(const ExpertShape& shape) {
  constexpr double kShortCallBytes = 200e6;
  constexpr std::int64_t kNarrow = 256;
  const auto [first, second] = std::pair(shape.chain.layers()[0], shape.chain.layers()[1]);
  const auto bytes = static_cast<double>(first.weight_bytes() + second.weight_bytes());
  return shape.expected_experts() * bytes <= kShortCallBytes ||
         (second.inputs <= kNarrow && shape.slots() <= std::int64_t{4} * shape.experts);
}

bool can_read(const Experts& experts, int index) {
  const Layer& layer = experts.chain.layers()[index];
  const auto is_readable = [&](const ConstMatrix& weight, std::int64_t stride) {
    return has_aligned_rows(weight, 1) && is_aligned_stack(experts.count, stride, 1) &&
           weight.columns % 16 == 0 && weight.rows % kGemvLaneRows == 0 && !is_empty(weight);
  };
  // Hidden values in FP16 would lose the range that FP8's scales give them.
  const bool is_fp8 = layer.main_loop() == MainLoop::kFp8 &&
                      layer.scales->scales.format == Fp8Format::kE4M3 &&
                      experts.chain.dtype == DType::kBFloat16;
  if (!is_fp8 &&
      (layer.main_loop() != MainLoop::k4Bit || bytes_per_scale(layer.scales->scales) > 2))
    return false;
  const auto arrays = memory_of_scales(layer.weight, *layer.scales);
  const auto is_near = [](const ConstMatrix& extent) { return extent.columns < 1 << 29; };
  return is_readable(layer.weight, experts.strides[index].weight) &&
         (!layer.gate || is_readable(*layer.gate, experts.strides[index].gate)) &&
         std::ranges::all_of(arrays, is_near);
}

}  // namespace

std::int64_t most_gemv_tokens(const ExpertShape& shape) {
  return std::min(kGemvTokens * shape.experts, kMostTiles) / std::max(shape.top_k, 1);
}

bool suits_gemv(const Experts& experts, const ExpertShape& shape) {
  const ChainShape& chain = shape.chain;
  std::int64_t weights = 0;
  for (const LayerShape& layer : chain.layers()) weights += layer.weight_rows() * layer.inputs;
  // Too few warps would each walk a long way, where the decode kernel shares K among clusters.
  const bool is_deep = chain.tokens <= 2 && chain.layers()[0].inputs >= 4096;
  return weights >= kFewestWeights && chain.tokens <= most_gemv_tokens(shape) && !is_deep &&
         can_read(experts, 0) && can_read(experts, 1) &&
         (chain.has(MainLoop::k4Bit) || gains_on_fp8(shape));
}

ExpertSchedule gemv_schedule(const ExpertShape& shape, const Routing& routing) {
  ExpertSchedule schedule{};
  schedule.routing = routing;
  schedule.tokens = static_cast<int>(shape.chain.tokens);
  schedule.top_k = shape.top_k;
  schedule.experts = shape.experts;
  schedule.tile_rows = schedule.band_rows = kGemvTokens;
  return schedule;
}

int most_gemv_tiles(const ExpertShape& shape) {
  const std::int64_t used = std::min<std::int64_t>(shape.experts, shape.slots());
  return static_cast<int>(used + (shape.slots() - used) / kGemvTokens);
}

int gemv_splits(const ExpertShape& shape, int layer, int sms) {
  const LayerShape& sizes = shape.chain.layers()[layer];
  const std::int64_t row_bytes = traits(sizes.main_loop).weight_bytes(sizes.inputs);
  if (row_bytes < 256) return 1;
  // Two warps read 256 bytes of a row together. Four are for long rows, or to fill the GPU.
  const double warps = kGemvWarps * shape.expected_experts() *
                       static_cast<double>(ceil_div(sizes.weight_rows(), kGemvWarpRows));
  return sizes.inputs >= 2560 || (row_bytes > 256 && warps <= kWarpsPerSm * sms) ? kGemvWarps : 2;
}

}  // namespace tilepipe
