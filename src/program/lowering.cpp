#include "program/lowering.hpp"

#include <algorithm>

namespace tilepipe {

Lowering::Lowering(std::string_view operation, Program& program, const Execution& execution,
                   const Overrides& overrides, int queue)
    : operation_(operation),
      program_(program),
      execution_(execution),
      backend_(backend_of(execution)),
      overrides_(overrides),
      queue_(queue),
      arena_(execution.workspace.data) {
  validate(operation, execution.options);
  require_usable(operation, execution.device, execution.options.kernel);
  if (overrides.workers && *overrides.workers < 1) {
    refuse(operation, "workers is {}, but must be at least 1", *overrides.workers);
  }
}

void Lowering::add(Action action) {
  program_.push_back({std::move(action), execution_.device, execution_.options, queue_});
}

std::size_t Lowering::workspace_bytes() const {
  return std::max(peak_bytes_, arena_.bytes_needed());
}

void Lowering::add_launch(std::unique_ptr<LaunchRequest> request, int stages) {
  apply_overrides(*request, request->ticket_count(), request->schedule.cluster_size, stages);
  add(KernelLaunch{&backend_, std::move(request)});
}

void Lowering::apply_overrides(Launch& launch, int tickets, int cluster_size, int stages) {
  launch.probe = overrides_.probe;
  launch.workers = overrides_.workers;
  launch.epoch = std::exchange(overrides_.epoch, std::nullopt);
  if (auto& probe = overrides_.probe) probe = probe->after(tickets, cluster_size, stages);
}

std::optional<Tuned> Lowering::winner_for(DType dtype, const ExpertShape& shape,
                                          bool would_decode) const {
  const Options& options = execution_.options;
  if (execution_.device.is_cpu() || overrides_.plan || options.batch_invariant) return std::nullopt;
  const gpu::Properties& card = gpu::properties(execution_.device.gpu);
  // A winner was measured pipelined and on the whole GPU.
  if (!options.pipelined || gpu::allowed_sms(execution_) != card.sms) return std::nullopt;
  return find_tuned(card, dtype, shape, would_decode ? Kernel::kDecode : backend_.kernel);
}

void Lowering::note_route(Route route) {
  if (!route_) route_ = route;
  route_->dequantizes = dequantizes_;
}

void Lowering::rewind(const Arena& mark) {
  peak_bytes_ = workspace_bytes();
  arena_ = mark;
}

}  // namespace tilepipe
