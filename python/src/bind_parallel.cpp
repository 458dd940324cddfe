// Partitions, groups and parallel blocks.
#include <fmt/format.h>

#include <cstring>

#include "bindings.hpp"
#include "block.hpp"

namespace tilepipe::python {
namespace {

/// It only borrows `all_gather`, so the library may copy and destroy it without the GIL.
void make_group(Group* group, int rank, int size, int gpu, nb::handle all_gather,
                double timeout_s) {
  const auto gather = [all_gather](std::span<const std::byte> mine, std::span<std::byte> all) {
    const nb::gil_scoped_acquire acquired;
    const auto result = nb::cast<nb::bytes>(all_gather(nb::bytes(mine.data(), mine.size())));
    if (result.size() != all.size()) {
      refuse("group", "all_gather gave {} bytes, but must give {}", result.size(), all.size());
    }
    std::memcpy(all.data(), result.data(), all.size());
  };
  new (group) Group{rank, size, Device{gpu}, gather, timeout_s};
}

std::vector<std::tuple<std::int64_t, std::string_view, int>> choices_of(const Block& block) {
  std::vector<std::tuple<std::int64_t, std::string_view, int>> choices;
  for (const StrategyChoice& choice : block.native.choices()) {
    choices.emplace_back(choice.most_tokens, name(choice.strategy), choice.micro_batches);
  }
  return choices;
}

void bind_devices(nb::module_& module) {
  nb::class_<Partition>(module, "Partition", "Some of one GPU's SMs. See `partitions`.")
      .def_prop_ro("gpu", &Partition::gpu, "The GPU's ordinal.")
      .def_prop_ro("index", &Partition::index, "Its place among the partitions made with it.")
      .def_prop_ro("sms", &Partition::sms, "How many SMs it has.")
      .def("__repr__", [](const Partition& partition) {
        return fmt::format("Partition(gpu={}, index={}, sms={})", partition.gpu(),
                           partition.index(), partition.sms());
      });
  module.def("partitions", partitions, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Group>(module, "Group").def("__init__", make_group, nb::keep_alive<1, 5>());
}

}  // namespace

void bind_parallel(nb::module_& module) {
  bind_devices(module);

  nb::class_<BlockCall>(module, "BlockCall")
      .def(nb::init<const Block&, nb::handle, nb::handle, nb::handle>(), nb::arg("block"), any("x"),
           any("residual"), any("out"))
      .def_prop_ro("differentiable", &BlockCall::differentiable)
      .def("run", [](BlockCall& call) { return call.run(); });
  module.def("build_block", [](const Signature& signature, const nb::tuple& values) {
    return build_block({signature, values});
  });
  nb::class_<Block>(module, "Block")
      .def_prop_ro("gpu", [](const Block& block) { return block.native.device().gpu; })
      .def_prop_ro("choices", choices_of)
      .def_prop_ro("fallback_reason",
                   [](const Block& block) { return block.native.fallback_reason(); })
      .def_prop_ro("weight_bytes", [](const Block& block) { return block.native.weight_bytes(); })
      .def("note_refusal", [](const Block& block) { note_refusal(block.native); });
}

}  // namespace tilepipe::python
