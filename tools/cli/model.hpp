// What --model and --precision name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/block_shape.hpp"
#include "measure/random_block.hpp"
#include "table.hpp"

namespace tilepipe::cli {

struct WeightFormat {
  /// Of the weights unless they are quantised, and of every other tensor.
  DType dtype = DType::kBFloat16;
  std::optional<Quantization> quantization = std::nullopt;
};

/// "bf16", "fp16", a recipe such as "fp8_block", or one with E5M2 such as "fp8_block:e5m2".
std::string precision_name(const WeightFormat& format);
/// The inverse, which also takes ":e4m3". A recipe gets BF16. Throws InvalidArgument.
WeightFormat parse_precision(std::string_view text);

struct Model {
  std::string name;  ///< The preset, the folder or id as given, or "<hidden>x<intermediate>".
  checkpoint::BlockShape block;
  std::optional<std::filesystem::path> folder = std::nullopt;
  /// Of its random weights. A checkpoint's own may differ.
  WeightFormat weights = {};
  /// With these, the problem is the whole of layer() around the block.
  std::optional<SpanWidths> span = std::nullopt;

  [[nodiscard]] bool has_experts() const { return block.experts > 0; }
  /// The block's two layers are repeated into a chain of `layers`. All but the last are activated.
  [[nodiscard]] BlockSpec spec(std::int64_t tokens, int layers = 2) const;
};

/// Ignores case.
std::optional<Model> find_preset(std::string_view name);
std::string preset_names();
/// A checkpoint folder, a preset, or a Hub id in the local cache. Throws if it is none.
Model find_model(const std::string& name);

/// Throws InvalidArgument, saying that `what` takes only dense blocks, if the model has experts.
void require_dense(const Model& model, std::string_view what);

/// "768 -> 3072 -> 768, gelu_tanh, bias", or "4 layers of 8192 -> 8192, identity".
std::string describe(const checkpoint::BlockShape& block, int layers = 2);
/// The same, with the widths of its span.
std::string describe(const Model& model, int layers = 2);
/// "gpt2 at 16 tokens", or "gpt2 in mxfp8 at 16 tokens".
std::string describe_cell(const Model& model, std::int64_t tokens);

/// The fields model, hidden, intermediate, activation, gated, bias, precision and tokens; experts,
/// top_k, attended and projected, if any; and then `more`.
Json cell_json(const Model& model, std::int64_t tokens, const Json& more);
/// The columns that name a cell_json(), and then `more`.
std::vector<Column> cell_columns(const std::vector<Column>& more);

}  // namespace tilepipe::cli
