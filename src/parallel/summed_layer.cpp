#include "parallel/summed_layer.hpp"

#include "program/prepared_call.hpp"

namespace tilepipe {

std::size_t summed_layer_bytes(int ranks) {
  return lone_inbox_words(ranks) * sizeof(std::uint64_t);
}

std::optional<Plan> summed_layer_plan(const LayerCall& call, const Execution& execution,
                                      int ranks) {
  const Route route = route_of(call, execution);
  // Without the decode kernel, the route is that of the layer's first part.
  const bool fits = execution.options.pipelined && route.plan && route.plan->is_decode &&
                    route.shape.chain == planned_shape(call) && ranks <= kMaxDevices &&
                    summed_words(call.x.rows, call.out.columns) <= most_summed_words(ranks);
  return fits ? route.plan : std::nullopt;
}

void run_summed_layer(const PeerGroup& group, LayerCall call, Execution execution,
                      std::uint32_t number, const WorkspaceSource& allocate) {
  const RankBarrier ranks = group.barrier(execution.options);
  PeerSums peers{.header = &ranks.own->header,
                 .device = group.rank(),
                 .devices = group.size(),
                 .sender_words = most_summed_words(group.size()),
                 .timeout_ns = ranks.timeout_ns,
                 .ranks = ranks,
                 .call_number = number};
  for (int rank = 0; rank < group.size(); ++rank)
    peers.inboxes[rank] = static_cast<std::uint64_t*>(group.memory_of(rank));
  call.peers = &peers;
  // A wait for a tile spans the sums before it, and those must be the first to give up.
  execution.options.timeout_s =
      kLaunchTimeoutS + 2 * kMaxPeerSums * static_cast<double>(ranks.timeout_ns) / 1e9;

  PreparedCall prepared(call, execution);
  const Workspace workspace = allocate(prepared.workspace_bytes());
  group.take_turn(execution.stream,
                  [&] { prepared.run(workspace, execution.stream, group.miss_scope()); });
}

}  // namespace tilepipe
