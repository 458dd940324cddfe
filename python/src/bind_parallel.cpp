// Partitions, groups and parallel blocks.
#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bindings.hpp"
#include "block.hpp"
#include "core/refuse.hpp"

namespace tilepipe::python {
namespace {

/// It only borrows `all_gather`, so the library may copy and destroy it without the GIL.
void make_group(Group* group, int rank, int size, int gpu, nb::handle all_gather) {
  const auto gather = [all_gather](std::span<const std::byte> mine, std::span<std::byte> all) {
    const nb::gil_scoped_acquire acquired;
    const auto result = nb::cast<nb::bytes>(all_gather(nb::bytes(mine.data(), mine.size())));
    if (result.size() != all.size()) {
      refuse("group", "all_gather gave {} bytes, but must give {}", result.size(), all.size());
    }
    std::memcpy(all.data(), result.data(), all.size());
  };
  new (group) Group{.rank = rank, .size = size, .device = Device{gpu}, .all_gather = gather};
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

  // The group and the block to share with must outlive it.
  nb::class_<Setup>(module, "Setup")
      .def(nb::init<decltype(Setup::devices), std::optional<Group>, std::string, std::int64_t,
                    Options, const Block*, std::optional<BuildOverrides>,
                    std::optional<std::string>>(),
           nb::arg("devices"), any("group"), nb::arg("strategy"), nb::arg("max_tokens"),
           nb::arg("options"), any("share_with"), any("overrides"), any("dtype"),
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 7>());
  module.def(
      "build_mlp",
      [](const Setup& setup, nb::handle up, nb::handle down, nb::handle activation, nb::handle gate,
         nb::handle up_bias, nb::handle gate_bias, nb::handle down_bias) {
        return build_mlp(setup, {up, down, activation, gate, up_bias, gate_bias, down_bias});
      },
      nb::arg("setup"), any("up"), any("down"), any("activation"), any("gate"), any("up_bias"),
      any("gate_bias"), any("down_bias"));
  module.def("build_chain", build_chain, nb::arg("setup"), any("weights"), any("activation"));

  nb::class_<BlockCall, Operands>(module, "BlockCall").def("run", [](BlockCall& call) {
    return call.run();
  });
  nb::class_<Block>(module, "Block")
      .def_prop_ro("gpu", [](const Block& block) { return block.native.device().gpu; })
      .def_prop_ro("choices", choices_of)
      .def_prop_ro("fallback_reason",
                   [](const Block& block) { return block.native.fallback_reason(); })
      .def_prop_ro("weight_bytes", [](const Block& block) { return block.native.weight_bytes(); })
      .def(
          "lower",
          [](const Block& block, nb::handle x, nb::handle residual, nb::handle out) {
            return BlockCall(block, x, residual, out);
          },
          any("x"), any("residual"), any("out"));
}

}  // namespace tilepipe::python
