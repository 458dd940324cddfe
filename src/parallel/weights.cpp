#include "parallel/weights.hpp"

#include <algorithm>
#include <functional>

#include "backend/cuda/streams.hpp"
#include "core/arena.hpp"
#include "core/scales.hpp"
#include "core/view.hpp"
#include "parallel/mesh.hpp"
#include "parallel/window.hpp"
#include "program/chain_parts.hpp"
#include "program/staging.hpp"
#include "runtime/executor.hpp"

namespace tilepipe {
namespace {

/// Lays out one allocation, and says what to copy into it from where.
using Packing = std::function<std::vector<Copy>(Arena& arena)>;

/// Strided views are read where they lie, so only dense memory crosses between devices.
Buffer pack(const Packing& packing, Device source, Device target) {
  Arena sizer;
  packing(sizer);
  Buffer packed(source, sizer.bytes_needed());
  packed.fill(0);
  Arena arena(packed.data());
  for (const Copy& copy : packing(arena)) execute("parallel block", copy, {source});
  if (!source.is_cpu()) gpu::synchronize(source.gpu, nullptr);
  if (source == target) return packed;
  // Through the host, since the link between two GPUs may be untested, or have failed its test.
  Buffer on_host = packed;
  if (!source.is_cpu()) {
    on_host = Buffer(Device::cpu(), packed.bytes());
    packed.download(on_host.data(), packed.bytes());
  }
  if (target.is_cpu()) return on_host;
  Buffer moved(target, packed.bytes());
  moved.upload(on_host.data(), packed.bytes());
  return moved;
}

/// Places a shard in an arena, and collects the copies that fill it.
class ShardLayout {
 public:
  ShardLayout(const Shard& shard, const Layer& whole, Arena& arena)
      : shard_(shard),
        arena_(arena),
        rows_(shard.outputs.size()),
        weight_bytes_(storage_bytes(whole.scales)) {
    // With the gate right before the other half, cuBLASLt multiplies both at once.
    const Matrix both =
        arena.take_matrix(whole.gate ? 2 * rows_ : rows_, shard.inputs.size(), weight_bytes_);
    layer.weight = gather_weight(whole.weight, both, both.rows - rows_);
    if (whole.gate) layer.gate = gather_weight(*whole.gate, both, 0);
    if (whole.scales) layer.scales = gather_scales(whole.weight, *whole.scales);
    if (whole.gate && whole.gate_scales)
      layer.gate_scales = gather_scales(*whole.gate, *whole.gate_scales);
    if (whole.bias) layer.bias = gather_bias(*whole.bias);
    if (whole.gate_bias) layer.gate_bias = gather_bias(*whole.gate_bias);
  }

  Layer layer;
  std::vector<Copy> copies;

 private:
  /// The blocks of 2^shift that a span touches.
  static Span blocks_of(Span span, int shift) {
    return {span.begin >> shift, ((span.end - 1) >> shift) + 1};
  }

  /// A row of either matrix stands for 2^row_shift rows of the weight.
  void gather(const ConstMatrix& source, Span columns, const Matrix& target, std::int64_t bytes,
              int row_shift = 0) {
    add_copy(window_of(source, blocks_of(shard_.outputs, row_shift), columns, bytes),
             window_of(target, blocks_of({0, rows_}, row_shift), {0, columns.size()}, bytes),
             bytes);
  }

  void add_copy(const ConstMatrix& source, const Matrix& target, std::int64_t bytes) {
    if (bytes <= kElementBytes) return copies.push_back({source, target, bytes});
    // A float travels as its two halves.
    const auto half_of = [](auto view, std::int64_t half) {
      using View = decltype(view);
      const View first = window_of(View{view.data, 1, 2}, {0, 1}, {half, half + 1}, kElementBytes);
      return View{first.data, view.rows, view.columns, 2 * view.row_stride, 2 * view.column_stride};
    };
    for (const int half : {0, 1}) copies.push_back({half_of(source, half), half_of(target, half)});
  }

  ConstMatrix gather_weight(const ConstMatrix& weight, const Matrix& both, std::int64_t first_row) {
    const Matrix target =
        window_of(both, {first_row, first_row + rows_}, {0, both.columns}, weight_bytes_);
    gather(weight, shard_.inputs, target, weight_bytes_);
    return target;
  }

  WeightScales gather_scales(const ConstMatrix& weight, const WeightScales& whole) {
    const Recipe recipe = whole.scales.recipe;
    const auto [row_shift, column_shift] = fp8::shifts_of(recipe);
    const auto [rows, columns] = scale_grid(recipe, rows_, shard_.inputs.size());
    const Matrix target{arena_.take(rows * columns * bytes_per_scale(recipe)), rows, columns};
    gather(scale_view(weight, whole), blocks_of(shard_.inputs, column_shift), target,
           bytes_per_scale(recipe), row_shift);
    return {{recipe, whole.scales.format, target.data, target.row_stride, 1, 0}};
  }

  ConstVector gather_bias(const ConstVector& bias) {
    void* data = arena_.take_matrix(1, rows_).data;
    gather(as_row(bias).transposed(), {0, 1}, {data, rows_, 1}, kElementBytes);
    return {data, rows_};
  }

  const Shard& shard_;
  Arena& arena_;
  std::int64_t rows_;
  std::int64_t weight_bytes_;
};

}  // namespace

std::size_t fingerprint(const Chain& chain, Device source) {
  const Packing packing = [&](Arena& arena) {
    std::vector<Copy> copies;
    const auto sample = [&](const ConstMatrix& view, std::int64_t bytes) {
      constexpr std::int64_t kMostRows = 256;
      const std::int64_t step = ceil_div(view.rows, kMostRows);
      const ConstMatrix rows{view.data, ceil_div(view.rows, step), view.columns,
                             view.row_stride * step, view.column_stride};
      copies.push_back({rows, arena.take_matrix(rows.rows, rows.columns, bytes), bytes});
    };
    for (const Layer& layer : chain.layers()) {
      sample(layer.weight, layer.scales ? 1 : kElementBytes);
      if (layer.gate) sample(*layer.gate, layer.gate_scales ? 1 : kElementBytes);
      for (const auto& bias : {layer.bias, layer.gate_bias}) {
        if (bias) sample(as_row(*bias), kElementBytes);
      }
    }
    return copies;
  };
  const Buffer samples = pack(packing, source, Device::cpu());
  return std::hash<std::string_view>()({static_cast<const char*>(samples.data()), samples.bytes()});
}

UniformChain::UniformChain(const Chain& chain, Device source, bool takes_quantized)
    : chain_(chain) {
  if (is_one_part(chain, takes_quantized && !chain.has(MainLoop::k4Bit))) return;
  Expansions expansions;
  const auto lay_out = [&](Arena arena) {
    chain_ = chain;
    expansions.clear();
    for (Layer& layer : chain_.layers()) expand(layer, chain.dtype, arena, expansions);
    return arena.bytes_needed();
  };
  memory_ = Buffer(source, lay_out(Arena()));
  lay_out(Arena(memory_.data()));
  for (const DequantizeArguments& each : expansions) dequantize(each, {source});
  if (!source.is_cpu()) gpu::synchronize(source.gpu, nullptr);
}

void ShardStore::add(const Mesh& mesh, const ParallelPlan& plan, const Chain& chain,
                     Device source) {
  for (const Shard& shard : plan.shards) {
    const MeshDevice& member = mesh.devices[shard.device];
    if (!member.processor || std::ranges::count(shards_, shard, &Stored::shard) > 0) continue;
    const Layer& whole = chain.layers()[shard.layer];
    const Packing packing = [&](Arena& arena) { return ShardLayout(shard, whole, arena).copies; };
    const Buffer memory = pack(packing, source, member.device);
    Arena arena(memory.data());
    shards_.push_back({shard, memory, ShardLayout(shard, whole, arena).layer});
  }

  for (const int device : mesh.local_devices()) {
    for (int layer = 0; layer < chain.layer_count; ++layer) {
      const std::optional<ConstVector>& bias = chain.layers()[layer].bias;
      if (!bias || bias_of(device, layer) != nullptr) continue;
      const Packing packing = [&](Arena& arena) {
        return std::vector<Copy>{{as_row(*bias), arena.take_matrix(1, bias->size)}};
      };
      biases_[device][layer] = pack(packing, source, mesh.devices[device].device);
    }
  }
}

void ShardStore::keep_only_used(const Mesh& mesh) {
  std::erase_if(shards_, [&](const Stored& stored) {
    return std::ranges::none_of(mesh.plans, [&](const ParallelPlan& plan) {
      return std::ranges::count(plan.shards, stored.shard) > 0;
    });
  });
}

Layer ShardStore::layer_of(const Shard& shard, Span outputs) const {
  Layer layer = std::ranges::find(shards_, shard, &Stored::shard)->layer;
  const Span rows{outputs.begin - shard.outputs.begin, outputs.end - shard.outputs.begin};
  layer.weight =
      window_of(layer.weight, rows, {0, layer.weight.columns}, storage_bytes(layer.scales));
  if (layer.bias)
    layer.bias = {moved_by(layer.bias->data, rows.begin * kElementBytes), rows.size()};
  if (layer.scales) {
    ConstScales& scales = layer.scales->scales;
    scales.data = moved_by(scales.data, fp8::scale_offset(scales, {0, rows.begin, 0}) *
                                            bytes_per_scale(scales.recipe));
  }
  return layer;
}

const void* ShardStore::bias_of(int device, int layer) const {
  return biases_[device][layer].data();
}

std::size_t ShardStore::bytes_on(int device) const {
  std::size_t bytes = 0;
  for (const Stored& stored : shards_) {
    if (stored.shard.device == device) bytes += stored.memory.bytes();
  }
  for (const Buffer& bias : biases_[device]) bytes += bias.bytes();
  return bytes;
}

}  // namespace tilepipe
