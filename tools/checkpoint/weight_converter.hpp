// Brings a checkpoint's weights into the precision that the reader asked for.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/host_weight.hpp"

namespace tilepipe::checkpoint {

/// By default every weight stays as it is stored.
struct ReadRequest {
  /// Of all that is not quantised. Without it, FP16 if every tensor is, and otherwise BF16.
  std::optional<DType> dtype = std::nullopt;
  /// For the weights that are not quantised. Those that are must be of this kind already.
  std::optional<Quantization> quantization = std::nullopt;
  bool dequantizes = false;
};

/// What came of a request.
struct ReadFormats {
  DType dtype = DType::kBFloat16;
  /// Each kind among the weights that will be multiplied, once. Nothing stands for `dtype`.
  std::vector<std::optional<Quantization>> kinds = {};
  /// Each kind of weight that was multiplied out, such as "fp8_block e4m3".
  std::set<std::string> dequantized = {};
};

/// Each value times its scale, rounded to `dtype`. A 16-bit weight stays as it is.
void dequantize(HostWeight& weight, DType dtype);

/// Its methods throw FileError rather than quantise a weight for a second time.
class WeightConverter {
 public:
  WeightConverter(std::filesystem::path folder, const ReadRequest& request, DType dtype);

  /// Quantises or dequantises the weight, if the request says so.
  void convert(HostWeight& weight);
  /// For a weight whose scales do not fit the place where it must go.
  void fall_back(HostWeight& weight);
  /// Counts the weight among those that will be multiplied.
  void keep(const HostWeight& weight);

  [[nodiscard]] const ReadFormats& formats() const { return formats_; }

 private:
  std::filesystem::path folder_;
  ReadRequest request_;
  ReadFormats formats_;
};

}  // namespace tilepipe::checkpoint
