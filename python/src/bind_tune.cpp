// Tuning.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "expert_calls.hpp"
#include "tilepipe/tune.hpp"

namespace tilepipe::python {
namespace {

TuneReport tune_call(const Call& call, double budget_s) {
  const nb::gil_scoped_release released;
  return std::visit([&](const auto& each) { return tune(each, call.execution(), budget_s); },
                    call.arguments());
}

TuneReport tune_call(const MoeCall& call, double budget_s) {
  const nb::gil_scoped_release released;
  return tune(call.arguments(), call.execution(), budget_s);
}

nb::dict fields_of(const TuneReport& report) {
  nb::dict fields;
  fields["backend"] = report.backend;
  fields["choice"] = report.choice;
  fields["tuned_us"] = report.tuned_us;
  fields["untuned_us"] = report.untuned_us;
  fields["hopper_us"] = report.hopper_us;
  fields["portable_us"] = report.portable_us;
  fields["cublaslt_us"] = report.cublaslt_us;
  fields["candidates"] = report.candidates;
  fields["rejected"] = report.rejected;
  fields["elapsed_s"] = report.elapsed_s;
  fields["cache_file"] = report.cache_file;
  fields["cache_error"] = report.cache_error;
  return fields;
}

}  // namespace

void bind_tune(nb::module_& module) {
  module.attr("default_tune_budget_s") = kDefaultTuneBudgetS;
  module.def("tune", [](const Call& call, double budget_s) {
    return fields_of(tune_call(call, budget_s));
  });
  module.def("tune", [](const MoeCall& call, double budget_s) {
    return fields_of(tune_call(call, budget_s));
  });
}

}  // namespace tilepipe::python
