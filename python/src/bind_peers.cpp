// What layer and ParallelMoe need to run through the peers' memory.

#include <nlohmann/json.hpp>

#include "bindings.hpp"
#include "block.hpp"
#include "call.hpp"
#include "parallel/spread_experts.hpp"
#include "parallel/summed_layer.hpp"
#include "plan/plan_json.hpp"

namespace tilepipe::python {
namespace {

template <typename Kind>
const Kind& work_of(const Call& call) {
  return std::get<std::reference_wrapper<const Kind>>(call.work());
}

std::size_t bytes_for(std::string_view operation, int ranks) {
  return operation == "layer" ? summed_layer_bytes(ranks) : kExpertRowBytes;
}

nb::object run_layer(const PeerGroup& group, Call& call, std::uint32_t number) {
  return call.run_by([&](const WorkspaceSource& allocate) {
    run_summed_layer(group, work_of<LayerCall>(call), call.execution(), number, allocate);
  });
}

nb::object run_experts(const PeerGroup& group, Call& call, std::uint32_t number, nb::handle owners,
                       const std::vector<std::int64_t>& tokens_by_rank) {
  const ConstVector table = Tensor({"ParallelMoe", "owners", owners}, Tensor::AnyDType{}).vector();
  return call.run_by([&](const WorkspaceSource& allocate) {
    run_spread_experts(group, work_of<Experts>(call), call.execution(), table, tokens_by_rank,
                       number, allocate);
  });
}

/// The first call's result is the sum.
nb::object run_shares(const ExpertDevices& devices, const std::vector<Call*>& calls) {
  std::vector<Experts> shares;
  for (const Call* call : calls) shares.push_back(work_of<Experts>(*call));
  Call& first = *calls.front();
  return first.run_by(
      [&](const WorkspaceSource& allocate) { devices.run(shares, first.execution(), allocate); });
}

}  // namespace

void bind_peers(nb::module_& module) {
  module.attr("max_devices") = kMaxDevices;
  nb::class_<PeerGroup>(module, "PeerGroup")
      .def_static(
          "connect",
          [](std::string_view operation, const Group& group) {
            return PeerGroup::connect(operation, group, bytes_for(operation, group.size));
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def_static("within_process",
                  [](std::string_view operation, int gpu, int size) {
                    return PeerGroup::within_process({gpu}, size, bytes_for(operation, size));
                  })
      .def("run_layer", run_layer)
      .def("run_experts", run_experts)
      .def("take_miss", [](const PeerGroup& group) { return take_miss(group.miss_scope()); });
  module.def("summed_layer_plan", [](const Call& call, int ranks) {
    const auto plan = summed_layer_plan(work_of<LayerCall>(call), call.execution(), ranks);
    return plan ? std::optional(nlohmann::json(*plan).dump()) : std::nullopt;
  });
  module.def("fits_expert_rows", [](const Call& call, std::int64_t tokens) {
    return fits_expert_rows(work_of<Experts>(call), tokens);
  });
  nb::class_<ExpertDevices>(module, "ExpertDevices")
      .def_static("make",
                  [](nb::handle devices) {
                    return std::make_shared<ExpertDevices>(
                        read_devices({"ParallelMoe", "devices", devices}));
                  })
      .def("run", run_shares);
}

}  // namespace tilepipe::python
