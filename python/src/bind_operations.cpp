// Options, the calls of the operations, tuning and check.

#include "bindings.hpp"
#include "call.hpp"
#include "tilepipe/tune.hpp"

namespace tilepipe::python {
namespace {

/// The package has checked the fields' types.
Options make_options(const nb::kwargs& fields) {
  const auto text = [&](const char* name) { return nb::cast<std::string_view>(fields[name]); };
  const Options options = on_behalf_of("Options", [&] {
    return Options{.scheduler = parse_scheduler(text("scheduler")),
                   .kernel = parse_kernel(text("kernel")),
                   .pipelined = nb::cast<bool>(fields["pipelined"]),
                   .max_sms = nb::cast<std::optional<int>>(fields["max_sms"]),
                   .timeout_s = nb::cast<std::optional<double>>(fields["timeout_s"]),
                   .on_timeout = parse_on_timeout(text("on_timeout")),
                   .batch_invariant = nb::cast<bool>(fields["batch_invariant"])};
  });
  validate("Options", options);
  return options;
}

/// Returns the result, or the Call if that needs a gradient. A plain call so crosses over once.
nb::object run_or_lower(const Signature& signature, nb::tuple values, const Options& options) {
  auto call = std::make_unique<Call>(signature, std::move(values), options);
  return call->needs_gradient() ? nb::cast(call.release(), nb::rv_policy::take_ownership)
                                : call->run();
}

nb::dict tune_call(const Call& call, double budget_s) {
  const auto search = [&](const auto& arguments) {
    const nb::gil_scoped_release released;
    return tune(arguments, call.execution(), budget_s);
  };
  const TuneReport report = std::visit(search, call.tunable().value());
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

void bind_operations(nb::module_& module) {
  [[maybe_unused]] const nb::class_<Options> options_type(module, "Options");
  module.def("make_options", make_options);
  module.attr("max_layers") = kMaxLayers;
  nb::class_<Signature>(module, "Signature").def(nb::init<std::string, std::vector<std::string>>());
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Signature&, nb::tuple, const Options&>())
      .def("differentiable", &Call::differentiable)
      .def("workspace_size",
           [](const Call& call) { return workspace_size(call.work(), call.execution()); })
      .def("run", [](Call& call) { return call.run(); });
  module.def("run_or_lower", run_or_lower);
  module.attr("default_tune_budget_s") = kDefaultTuneBudgetS;
  module.def("tune", tune_call);
  module.def("check", check, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace tilepipe::python
