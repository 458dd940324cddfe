// The arithmetic of one task on the CPU.
#pragma once

#include <vector>

#include "plan/launch_request.hpp"

namespace tilepipe::cpu {

/// One worker's FP32 accumulators for its current task: the gate's columns, if any, then the
/// others.
class Tile {
 public:
  explicit Tile(const LaunchRequest& request);

  void begin(const Task& work);
  /// Adds the product over K blocks [k_begin, k_end).
  void multiply(int k_begin, int k_end);
  void add_partial(int split);
  /// Its addends are then left unread.
  void fill_with_nan();
  void store_partial() const;
  /// Applies bias, addends, activation and gate, and writes the output.
  void store_output() const;

  /// The most K blocks that one multiply() takes.
  static constexpr int kSliceBlocks = 4;

 private:
  [[nodiscard]] int layer_index() const { return request_.schedule.first_layer + work_.stage; }
  void find_operands();
  [[nodiscard]] int token_of(int in_row) const;
  /// Leaves FP32 rows of that many of K in `inputs_` and `weights_`. Scales are applied only
  /// if the main loop widens its weights.
  void widen_operands(int first, int depth);
  /// The FP32 scale of the weights behind one of a row's accumulators, at `k`.
  [[nodiscard]] float weight_scale(int in_width, int k) const;
  [[nodiscard]] bool has_row_scales(int in_width) const;
  void add_scaled_block(int k_block);
  [[nodiscard]] float scaled_accumulator(std::int64_t in_row, int in_width) const;
  [[nodiscard]] float* partial(int split) const;
  [[nodiscard]] float output_at(std::int64_t in_row, int in_column) const;

  const LaunchRequest& request_;
  Task work_ = {};
  Layer layer_ = {};
  MainLoopTraits loop_ = {};
  ConstMatrix input_ = {};
  Matrix output_ = {};
  const int* token_of_row_ = nullptr;  ///< Null unless the input's rows are gathered.
  int first_row_ = 0;
  int first_column_ = 0;
  int columns_ = 0;
  int width_ = 0;
  int addend_count_ = 0;
  std::vector<float> accumulators_;
  std::vector<float> inputs_;
  std::vector<float> weights_;
  std::vector<float> block_product_;
};

}  // namespace tilepipe::cpu
