#include "runtime/executor.hpp"

#include "backend/backend.hpp"
#include "backend/cuda/streams.hpp"

namespace tilepipe {

void execute(Program& program, const Execution& execution, const MissScope& scope, Queues* queues) {
  const bool is_captured = !execution.device.is_cpu() && gpu::is_in_capture(execution.stream);
  // Ahead of any launch, since making the first record may wait for the GPU.
  MissedDeadline* const record = miss_record(execution, scope, is_captured);
  const auto run = [&](int index, CUstream_st* stream) {
    ProgramStep& step = program[index];
    const Execution where{step.device, stream, {}, step.options};
    const auto bind = [&](Launch& launch) {
      launch.execution = where;
      launch.miss_record = record;
      launch.is_captured = is_captured;
    };
    if (auto* launch = std::get_if<KernelLaunch>(&step.action)) {
      bind(*launch->request);
    } else if (auto* decode = std::get_if<DecodeKernelLaunch>(&step.action)) {
      bind(*decode->request);
    } else if (auto* exit = std::get_if<Exit>(&step.action)) {
      exit->miss_record = record;
    }
    run_action(step.action, where);
  };

  const int count = static_cast<int>(program.size());
  for (int first = 0; first < count;) {
    if (program[first].queue == kCallersQueue) {
      run(first++, execution.stream);
      continue;
    }
    int end = first;
    while (end < count && program[end].queue != kCallersQueue) ++end;
    queues->fork_and_join(program, first, end, execution.stream, run);
    first = end;
  }
}

void execute(std::string_view operation, const Action& action, const Execution& execution) {
  require_usable(operation, execution.device);
  const gpu::CurrentDevice current(execution.device.gpu);
  run_action(action, execution);
}

}  // namespace tilepipe
