// Collects a parallel plan's steps, and works out which of them waits for which.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "plan/parallel_plan.hpp"

namespace tilepipe {

/// One matrix, of which several devices each hold a whole copy.
struct Replicas {
  std::vector<std::pair<int, Place>> copies = {};  ///< With the device of each.

  [[nodiscard]] std::optional<Place> place_on(int device) const;
  /// These columns of every copy.
  [[nodiscard]] std::vector<Place> places(Span columns) const;
  [[nodiscard]] std::vector<Delivery> deliveries(Span columns) const;
};

class ParallelBuilder {
 public:
  /// Its steps with products are of that kind.
  ParallelBuilder(ParallelPlan& plan, Step::Kind kind);

  Place scratch(int device, std::int64_t width, bool has_flags);
  /// For a layer's input. One that is read tile by tile must already be in the layer's precision.
  Replicas activations(const std::vector<int>& devices, std::int64_t width, bool has_flags);
  /// Where the device reads x. Ask before its first product, and once.
  Place input(int device);
  /// Adds a step that copies `source` to the device.
  Place fetch(int device, const Place& source);
  Place residual(int device, Span columns);
  /// Where the last layer's results go.
  [[nodiscard]] const Replicas& output() const { return output_; }

  /// Adds a product, and returns its step. A device's fused products share one until end_steps().
  Step& multiply(const Shard& shard, const std::optional<Place>& input,
                 std::vector<Delivery> deliveries, bool finishes = true,
                 std::optional<Span> outputs = std::nullopt);
  void end_steps();
  /// Adds a step that has no products.
  void add(Step step) { plan_.steps.push_back(std::move(step)); }

  void finish();

 private:
  Place buffer(const BufferPlan& buffer);
  /// The caller's tensor as the device reaches it.
  Place callers(BufferPlan::Role role, int device, std::int64_t width);
  [[nodiscard]] bool uses_copy_engines() const;
  void copy(int device, const Place& source, const Place& target);
  void find_dependencies();
  void repeat_for_micro_batches(int working_steps);

  ParallelPlan& plan_;
  Step::Kind kind_;
  Replicas output_;
  std::vector<int> open_steps_;  ///< For each device, or -1.
};

}  // namespace tilepipe
