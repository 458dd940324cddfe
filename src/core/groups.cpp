#include "core/experts.hpp"
#include "core/validator.hpp"

namespace tilepipe {

std::vector<Chain> make_groups(const GroupedGemmArguments& arguments) {
  constexpr std::string_view kOperation = "grouped_gemm";
  const auto& [dtype, inputs, weights, outs, scales] = arguments;
  if (weights.size() != inputs.size() || outs.size() != inputs.size()) {
    refuse(kOperation, "got {} inputs, {} weights and {} outputs, but takes as many of each",
           inputs.size(), weights.size(), outs.size());
  }
  std::vector<Chain> groups;
  groups.reserve(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::string group = fmt::format("{}: in group {}", kOperation, i);
    const Validator check(group, dtype, Activation::kIdentity, outs[i]);
    check.input("the input", inputs[i], /*may_be_out=*/true);
    const Layer layer{.weight = weights[i], .scales = scales_at(kOperation, scales, weights, i)};
    check.weight("the weight", weights[i], layer.scales, "the input", inputs[i].columns);
    check.result(inputs[i].rows, weights[i].rows);
    groups.push_back({kOperation, dtype, inputs[i], {layer}, 1, std::nullopt, outs[i]});
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    for (std::size_t other = 0; other < inputs.size(); ++other) {
      const auto overlaps = [&](const ConstMatrix& view) { return may_overlap(outs[i], view); };
      const auto weight = memory_of(weights[other], groups[other].layers()[0].scales);
      if (other != i && (overlaps(inputs[other]) || std::ranges::any_of(weight, overlaps) ||
                         (other < i && overlaps(outs[other])))) {
        refuse(kOperation,
               "the output of group {} (at {}) overlaps an operand of group {}, but must be apart",
               i, outs[i].data, other);
      }
    }
  }
  return groups;
}

}  // namespace tilepipe
