// The validated forms of moe and grouped_gemm.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "core/passes.hpp"
#include "core/quantized_weight.hpp"
#include "core/shape.hpp"
#include "tilepipe/device/host_device.hpp"
#include "tilepipe/experts.hpp"

namespace tilepipe {

inline constexpr int kMaxExperts = 2048;
/// In x with its padding. The gather counts pieces of 16 bytes in 32 bits.
inline constexpr std::int64_t kMaxGatheredElements = (std::int64_t{1} << 35) - 8;
inline bool can_gather(std::int64_t tokens, std::int64_t columns) {
  return tokens * round_up(columns, 64) <= kMaxGatheredElements;
}
/// Sorted rows and their padding are numbered in 32 bits.
inline constexpr std::int64_t kMaxSlots = std::int64_t{1} << 30;

/// Which experts each token takes, and with what weights. A slot is one of a token's choices.
struct Choices {
  ConstMatrix ids = {};
  ConstMatrix weights = {};
  IdType id_type = IdType::kInt32;
  bool has_fp32_weights = false;
  bool has_map = false;
  ConstVector map = {};

  /// The slot's expert, or -1 if it is skipped.
  [[nodiscard]] TILEPIPE_HOST_DEVICE int expert(int token, int choice, int experts) const {
    const std::int64_t at = token * ids.row_stride + choice * ids.column_stride;
    std::int64_t id = id_type == IdType::kInt64 ? static_cast<const std::int64_t*>(ids.data)[at]
                                                : static_cast<const std::int32_t*>(ids.data)[at];
    if (has_map) {
      id = id >= 0 && id < map.size ? static_cast<const std::int32_t*>(map.data)[id * map.stride]
                                    : -1;
    }
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }

  /// `widen` converts from the call's number format.
  template <typename Widen>
  [[nodiscard]] TILEPIPE_HOST_DEVICE float weight(int token, int choice, Widen widen) const {
    const std::int64_t at = token * weights.row_stride + choice * weights.column_stride;
    return has_fp32_weights ? static_cast<const float*>(weights.data)[at]
                            : widen(static_cast<const std::uint16_t*>(weights.data)[at]);
  }
};

/// The elements from one expert's operands to the next one's.
struct ExpertStrides {
  std::int64_t weight = 0;
  std::int64_t gate = 0;
  std::int64_t bias = 0;  ///< Of the gate's bias too.
};

struct Experts {
  Chain chain;  ///< With the two layers of expert 0.
  int count = 0;
  std::array<ExpertStrides, 2> strides = {};
  Choices choices = {};
  bool weights_on_input = false;
  /// With data, x is E4M3. It has a column for each kTokenScaleValues, perhaps by a stride of zero.
  ConstMatrix x_scales = {};

  [[nodiscard]] bool has_fp8_x() const { return x_scales.data != nullptr; }
  [[nodiscard]] int top_k() const { return static_cast<int>(choices.ids.columns); }
  [[nodiscard]] Layer layer_of(int expert, int layer) const;
};

/// out = x, times its scales if it is E4M3, times each token's first weight if there are `ones`.
/// Those then get a 1 for each token. `out` has aligned rows.
struct ScaledRows {
  DType dtype;
  ConstMatrix x;
  ConstMatrix scales;  ///< As Experts::x_scales.
  Choices choices;
  Matrix out;
  float* ones;

  /// What a value is multiplied by. `widen` converts from `dtype`.
  template <typename Widen>
  [[nodiscard]] TILEPIPE_HOST_DEVICE float factor(int token, std::int64_t column,
                                                  Widen widen) const {
    const float weight = ones != nullptr ? choices.weight(token, 0, widen) : 1;
    if (scales.data == nullptr) return weight;
    return weight * static_cast<const float*>(
                        scales.data)[token * scales.row_stride +
                                     column / kTokenScaleValues * scales.column_stride];
  }
};

/// All that planning needs to know of them.
struct ExpertShape {
  ChainShape chain;
  int experts = 0;
  int top_k = 0;

  /// The routing is not known on the host, so this takes every token to draw its experts evenly.
  [[nodiscard]] double expected_experts() const;
  [[nodiscard]] std::int64_t slots() const { return chain.tokens * top_k; }
  friend bool operator==(const ExpertShape&, const ExpertShape&) = default;
};

/// These two validate the arguments, and throw InvalidArgument. Each group is a chain of one layer.
Experts make_experts(const MoeArguments& arguments);
std::vector<Chain> make_groups(const GroupedGemmArguments& arguments);

class Validator;
/// The same for all but `x`, the ids and the experts' weights in the sum, which are left empty.
Experts make_unrouted_experts(const Validator& check, const MoeArguments& arguments,
                              std::int64_t inputs);
void require_one_choice(std::string_view operation, const Experts& experts, std::int64_t top_k);
/// Calls `visit(name, view)` for a view of the memory of each operand but a 16-bit x and out.
void for_each_extent(const Experts& experts,
                     const std::function<void(std::string_view, const ConstMatrix&)>& visit);

void validate_workspace(const Experts& experts, const Workspace& workspace, std::size_t needed);

ExpertShape shape_of(const Experts& experts);

/// Experts as the decode kernel sees them: one block that is as wide as all the chosen ones.
ChainShape decode_shape_of(const ExpertShape& shape);

}  // namespace tilepipe
