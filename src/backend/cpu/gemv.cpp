// The GEMV kernel's arithmetic, one token tile after the other.
#include "backend/cpu/backend.hpp"
#include "backend/cpu/rows.hpp"
#include "backend/cpu/widen.hpp"
#include "core/activation.hpp"
#include "core/number_format.hpp"
#include "core/view.hpp"

namespace tilepipe::cpu {

void launch_gemv(const ExpertGemv& request) {
  const DType dtype = request.experts.chain.dtype;
  const int inputs = static_cast<int>(request.input.columns);
  const int outputs = static_cast<int>(request.out.columns);
  Floats weights(outputs, inputs);
  std::vector<float> values(outputs);
  for (const RasterBand& tile : std::span(request.routing.bands, *request.routing.row_tiles)) {
    const Layer layer = request.experts.layer_of(tile.weight, request.layer);
    Floats tokens(tile.rows, inputs);
    for (int token = 0; token < tile.rows; ++token) {
      const int sorted = tile.first_row + token;
      const int row = request.layer == 0 ? request.routing.token_of_row[sorted] : sorted;
      widen(dtype, request.input, {row, 0, 1, inputs}, &tokens(token, 0));
    }
    const auto linear = [&](const ConstMatrix& weight, const auto& scales, const auto& bias) {
      widen_weight(dtype, weight, scales, true, {0, 0, outputs, inputs}, weights.data());
      Floats sums = tokens.lazyProduct(weights.transpose());
      for (int i = 0; bias && i < outputs; ++i)
        sums.col(i).array() += to_float(dtype, *element(as_row(*bias), 0, i));
      return sums;
    };
    Floats up = linear(layer.weight, layer.scales, layer.bias);
    Floats gate = layer.gate ? linear(*layer.gate, layer.gate_scales, layer.gate_bias) : up;
    for (int token = 0; token < tile.rows; ++token) {
      for (int i = 0; i < outputs; ++i) {
        if (layer.gate) ClampSteps{layer.clamp}.apply(gate(token, i), up(token, i));
        values[i] = activate(layer.activation, gate(token, i)) * (layer.gate ? up(token, i) : 1);
      }
      store_token_row(values, dtype, request.out, {}, tile.first_row + token, 0);
    }
  }
}

}  // namespace tilepipe::cpu
