// The tables of weight formats and activations, so that the package need not repeat them.

#include "bindings.hpp"
#include "core/activation.hpp"
#include "core/formats.hpp"
#include "weight.hpp"

namespace tilepipe::python {

void bind_formats(nb::module_& module) {
  const auto side = [](std::int64_t size) { return size == kWhole ? nb::none() : nb::cast(size); };
  const nb::dict recipes;
  for (const Recipe recipe : kRecipes) {
    const FormatTraits format = traits(recipe);
    const nb::dict row;
    row["bits"] = format.bits;
    row["block"] = nb::make_tuple(side(format.block_rows), side(format.block_columns));
    row["scale_dtype"] = scale_dtype_of(recipe);
    row["quantizes_activations"] = traits(format.main_loop).quantizes_activations();
    row["has_transpose"] = format.has_transpose();
    row["has_zero_points"] = format.has_zero_points;
    row["has_global_scale"] = format.has_global_scale;
    recipes[format.name] = row;
  }
  module.attr("recipes") = recipes;

  nb::list activations;
  for (const std::string_view name : kNamesOf<Activation>) activations.append(name);
  module.attr("activations") = nb::tuple(activations);
}

}  // namespace tilepipe::python
