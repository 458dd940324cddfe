#include "backend/backend.hpp"
#include "backend/cuda/backend.hpp"
#include "backend/cuda/peers.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/small_launch.hpp"
#include "kernels/copy.hpp"
#include "kernels/exchange.hpp"
#include "kernels/pointwise.hpp"
#include "kernels/quantize.hpp"
#include "kernels/route.hpp"
#include "kernels/router.hpp"

namespace tilepipe::gpu {

void run(const Action& action, const Execution& execution) {
  cudaStream_t stream = execution.stream;
  const auto convert = [&](const auto& arguments) {
    const RelaxedCapture relaxed;  // The first launch loads the kernel.
    require(kernels::launch_conversion(arguments, stream), "converting weights");
  };
  const auto route = [&](const auto& step) {
    const RelaxedCapture relaxed;
    require(kernels::launch_router_step(step, small_launch(execution)), "routing tokens");
  };
  std::visit(
      Overloaded{
          [](std::monostate) {},
          [](const KernelLaunch& each) { each.backend->launch(*each.request); },
          [](const DecodeKernelLaunch& each) { launch_decode(*each.request); },
          [&](const LibraryChain& each) {
            const Workspace workspace{each.workspace, cublaslt_workspace_size(*each.chain)};
            run_cublaslt(*each.chain, {execution.device, stream, workspace, execution.options},
                         each.choice);
          },
          [&](const Copy& each) {
            require(kernels::launch_copy(each, stream), "copying an operand");
          },
          [&](const RowPass& each) {
            require(kernels::launch_norm(each.dtype, each.operands, small_launch(execution)),
                    "launching the norm");
          },
          [&](const StreamPass& each) {
            require(kernels::launch_add_norm(each.dtype, each.operands, small_launch(execution)),
                    "launching the norm");
          },
          [&](const GatePass& each) {
            require(kernels::launch_pointwise(each.dtype, each.activation, each.operands,
                                              small_launch(execution)),
                    "launching the activation");
          },
          [&](const ScaledRows& each) {
            require(kernels::launch_scaling(each, small_launch(execution)), "scaling x");
          },
          [&](const LogitProduct& each) { route(each); },
          [&](const ExpertChoice& each) { route(each); },
          [&](const GatedSum& each) { route(each); },
          [&](const GemvLaunch& each) { launch_gemv(*each.request, execution); },
          [&](const WeightedSum& each) { route(each); },
          [&](const ExpertSort& each) {
            require(kernels::launch_route(each.choices, each.schedule, small_launch(execution)),
                    "sorting tokens by expert");
          },
          [&](const QuantizeArguments& each) { convert(each); },
          [&](const DequantizeArguments& each) { convert(each); },
          [&](const ActivationGradient& each) {
            const RelaxedCapture relaxed;
            require(kernels::launch_activation_gradient(each, small_launch(execution)),
                    "differentiating the activation");
          },
          [&](const Entry& each) {
            require(kernels::launch_entry(each, stream), "starting a parallel call");
          },
          [&](const RankBarrier& each) {
            require(kernels::launch_barrier(each, stream), "ordering the ranks");
          },
          [&](const SumAfterBarrier& each) {
            require(kernels::launch_sum(each.sum, each.barrier, allowed_sms(execution), stream),
                    "launching a sum");
          },
          [&](const SharedChoices& each) {
            require(kernels::launch_sharing(each, stream), "sending the routing");
          },
          [&](const Exit& each) {
            require(kernels::launch_exit(each, stream), "ending a parallel call");
          },
          [&](const DriverCopy& each) { copy_by_driver(each.copy, stream); },
          [&](const AllReduce& each) { all_reduce(*each.nccl, each.values, stream); },
          [&](const Fill& each) {
            require(kernels::launch_fill_words(each.words.data(), each.words.size(), each.value,
                                               stream),
                    "filling memory");
          },
          [&](const Sleep& each) {
            require(kernels::launch_sleep(each.duration_ns, stream), "slowing a device");
          },
      },
      action);
}

}  // namespace tilepipe::gpu
