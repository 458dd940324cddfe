// The plain FP32 computation that results are checked against.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/experts.hpp"
#include "core/layer.hpp"

namespace tilepipe {

/// The chain's result, row-major, with no rounding but that of an FP8 layer's input to E4M3. Its
/// views must lie on the host; `chain.out` is not touched.
std::vector<float> reference(const Chain& chain);

/// A host matrix as row-major FP32.
std::vector<float> to_floats(DType dtype, const ConstMatrix& matrix);

/// The rows of a matrix on any device that SpotCheck would read, as row-major FP32.
std::vector<float> spot_values(Device device, DType dtype, const ConstMatrix& matrix);

/// The norm of the difference over that of `expected`. It is NaN if either holds one, so that
/// `error < limit` fails.
double relative_error(std::span<const float> result, std::span<const float> expected);

/// The relative error under which a result is right: 8e-3 for most two-layer blocks, or 2e-2 with
/// FP8 activations between the layers.
double error_limit(const ChainShape& shape);

/// Checks a result of any size, on any device, in milliseconds: the reference covers up to 128
/// rows spread over the tokens, the first and the last among them.
class SpotCheck {
 public:
  /// Computes the reference at once, so `chain.out` may be one of the inputs.
  SpotCheck(Device device, const Chain& chain);
  /// `output` is 0 for the new residual, and then counts through `next_out`.
  SpotCheck(Device device, const LayerCall& call, std::size_t output);
  /// `on_host` is a copy of the experts' choices.
  SpotCheck(Device device, const Experts& experts, const Choices& on_host);

  /// Waits for the device, and gives the relative error of what `chain.out` holds then. Where the
  /// route `may_round` activations to FP8, the nearer of the references with and without counts.
  [[nodiscard]] double error(bool may_round = true) const;
  /// error_limit(), or more where these very activations lie close to a tie between FP8 numbers.
  [[nodiscard]] double limit(bool may_round = true) const;

 private:
  [[nodiscard]] bool has_variants() const;
  [[nodiscard]] std::span<const float> expected(int variant) const;

  Device device_;
  DType dtype_;
  ConstMatrix out_;
  ChainShape shape_;
  std::vector<std::int64_t> rows_;
  std::vector<float> expected_;
};

}  // namespace tilepipe
