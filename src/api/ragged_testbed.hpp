// Checked, timed runs of experts and groups, as testbed.hpp has them for chains.
#pragma once

#include <span>
#include <vector>

#include "api/ragged.hpp"
#include "tune/expert_data.hpp"
#include "tune/reference.hpp"
#include "tune/timing.hpp"
#include "tune/trace.hpp"

namespace tilepipe {

struct ProbedRecording {
  Recording recording;
  Buffer buffer;  ///< `count` records for each of its calls.
  std::size_t count = 0;

  /// Those of the last call. It waits for the device.
  [[nodiscard]] std::vector<TaskRecord> records() const;
};

/// It must outlive its recordings.
class RaggedTestbed {
 public:
  RaggedTestbed(const RaggedTestbed&) = delete;
  RaggedTestbed& operator=(const RaggedTestbed&) = delete;
  virtual ~RaggedTestbed() = default;

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] virtual Route route(const Options& options) const = 0;

  Recording record(const Options& options, const std::optional<Plan>& forced = std::nullopt);
  ProbedRecording record_probed(const Options& options);
  /// As Testbed::error_of().
  double error_of(const Recording& recording, double duration_us = 0);

 protected:
  /// A recording makes `calls` calls, and the last one is checked.
  RaggedTestbed(Device device, int calls) : device_(device), timer_(device), calls_(calls) {}

  /// One block of memory holds all outputs.
  void* allocate_outputs(std::size_t bytes);
  void allocate_workspace(std::size_t bytes) { workspace_ = Buffer(device_, bytes); }
  [[nodiscard]] const Buffer& outputs() const { return outputs_; }

 private:
  virtual void call(int index, const Execution& execution, const Overrides& overrides) const = 0;
  [[nodiscard]] virtual std::size_t count_records(const Options& options) const = 0;
  [[nodiscard]] virtual double error() const = 0;

  [[nodiscard]] Execution execution_on(CUstream_st* stream, const Options& options) const;

  Device device_;
  Timer timer_;
  int calls_;
  Buffer outputs_;
  Buffer workspace_;
};

class ExpertTestbed : public RaggedTestbed {
 public:
  /// The options settle whether quantised weights are multiplied as they are.
  explicit ExpertTestbed(ExpertData data, const Options& options = {});

  /// What its calls are planned for.
  [[nodiscard]] const ExpertShape& shape() const { return shape_; }
  [[nodiscard]] const HostRouting& routing() const { return data_.routing; }
  [[nodiscard]] Route route(const Options& options) const override;
  /// Whether each call dequantises the weights first.
  [[nodiscard]] bool dequantizes() const { return dequantizes_; }
  [[nodiscard]] double error_limit() const { return reference_->limit(); }

  /// The last call's result, row-major. It waits for the device.
  [[nodiscard]] std::vector<std::uint16_t> output() const;
  /// `records` are those of a probed recording with these options.
  [[nodiscard]] Trace trace(const Options& options, std::span<const TaskRecord> records) const;

 private:
  void call(int index, const Execution& execution, const Overrides& overrides) const override;
  [[nodiscard]] std::size_t count_records(const Options& options) const override;
  [[nodiscard]] double error() const override { return reference_->error(); }

  ExpertData data_;
  std::vector<Experts> rotations_;  ///< The last one has the routing as it is.
  ExpertShape shape_;
  bool dequantizes_ = false;
  std::optional<SpotCheck> reference_;
};

/// One launch of random GEMMs: up to kMaxGroups, each a layer whose sizes are multiples of 8.
class GroupTestbed : public RaggedTestbed {
 public:
  GroupTestbed(Device device, DType dtype, std::span<const ChainShape> shapes);

  [[nodiscard]] Route route(const Options& options) const override;

 private:
  void call(int index, const Execution& execution, const Overrides& overrides) const override;
  [[nodiscard]] std::size_t count_records(const Options& options) const override;
  [[nodiscard]] double error() const override;

  std::vector<ChainShape> shapes_;
  std::vector<Buffer> buffers_;
  std::vector<Chain> groups_;
  std::vector<SpotCheck> references_;
};

}  // namespace tilepipe
