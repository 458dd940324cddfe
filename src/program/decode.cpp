// Lowers the calls that the decode kernel takes.
#include "program/decode_stages.hpp"
#include "program/lowering.hpp"

namespace tilepipe {
namespace {

std::unique_ptr<PeerSums> with_parts(PeerSums peers, const DecodeLaunch& launch) {
  for (int index = 0; index < launch.schedule.stage_count; ++index) {
    if (launch.stages[index].peer_sum >= 0)
      peers.tile_parts += launch.schedule.stages[index].tiles * launch.schedule.owners;
  }
  return std::make_unique<PeerSums>(peers);
}

}  // namespace

std::optional<Plan> Lowering::decode_plan_for(DType dtype, const DecodeCandidate& call) {
  const auto noted = [&](const Plan& plan, bool is_tuned) {
    note_route({.backend = execution_.device.is_cpu() ? backend_.name : name(Kernel::kDecode),
                .plan = plan,
                .tuned = is_tuned,
                .shape = call.tuned_as.value_or(ExpertShape{call.shape})});
    return plan;
  };
  if (overrides_.plan) {
    if (!overrides_.plan->is_decode) return std::nullopt;
    if (!backend_.has_decode_kernel) refuse(operation_, "the decode kernel needs sm_90");
    return noted(plan_for(call.shape), /*is_tuned=*/false);
  }
  if (!call.wanted) return std::nullopt;
  if (const auto winner =
          call.tuned_as ? winner_for(dtype, *call.tuned_as, /*would_decode=*/true) : std::nullopt) {
    const Plan* tuned = std::get_if<Plan>(&*winner);
    if (tuned != nullptr && tuned->is_decode) return noted(*tuned, /*is_tuned=*/true);
    if (call.may_leave && execution_.options.kernel == Kernel::kAuto && takes(*winner))
      return std::nullopt;
  }
  const auto [time_us, plan] =
      choose_decode_plan(call.shape, plan_target(execution_).machine, decode_residency(execution_));
  if (call.may_leave && leaves_for_cublaslt(dtype, call.shape, time_us)) return std::nullopt;
  return noted(plan, /*is_tuned=*/false);
}

void Lowering::add_summed(const Chain& chain, const PeerSums& peers) {
  const Plan plan = decode_plan_for(chain.dtype, {decode_shape_of(chain), true, {}}).value();
  add_decode(chain.dtype, plan, decode_stages(chain, plan, arena_, &peers));
}

void Lowering::add_decode(DType dtype, const Plan& plan, const DecodeStages& staged) {
  route_->dequantizes = dequantizes_ |= !staged.expansions.empty();
  add_each(staged.expansions);
  add_each(staged.before);
  const int count = static_cast<int>(staged.stages.size());
  const int most = execution_.options.pipelined ? kMaxDecodeStages : 1;
  const int experts = staged.experts ? most_active_experts(shape_of(staged.experts->operands)) : 0;
  for (int first = 0; first < count; first += most) {
    const int each = std::min(most, count - first);
    const auto stages = std::span(staged.stages).subspan(first, each);
    auto request =
        std::make_unique<DecodeLaunch>(DecodeLaunch{{},
                                                    operation_,
                                                    dtype,
                                                    {stages.begin(), stages.end()},
                                                    make_schedule(stages, first, plan, experts)});
    if (staged.experts) request->experts = std::make_unique<DecodeExperts>(*staged.experts);
    if (staged.peers) request->peers = with_parts(*staged.peers, *request);
    apply_overrides(*request, request->ticket_count(), plan.cluster_size, each);
    add(DecodeKernelLaunch{std::move(request)});
  }
  add_each(staged.after);
}

}  // namespace tilepipe
