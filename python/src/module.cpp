// The extension module. The package's Python files give it its public face.
#include "bindings.hpp"
#include "tilepipe/errors.hpp"
#include "torch.hpp"

namespace {

// nanobind itself turns InvalidArgument into ValueError, and DeviceError into RuntimeError.
void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const tilepipe::TimeoutError& error) {
    PyErr_SetString(PyExc_TimeoutError, error.what());
  } catch (const tilepipe::OutOfMemoryError& error) {
    PyErr_SetString(tilepipe::python::torch().out_of_memory_error.ptr(), error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  // Options objects in other modules' globals often outlive this one at exit.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(translate_error);
  tilepipe::python::torch();
  module.attr("version") = TILEPIPE_VERSION;
  tilepipe::python::bind_operations(module);
  tilepipe::python::bind_formats(module);
  tilepipe::python::bind_gradient(module);
  tilepipe::python::bind_quantize(module);
  tilepipe::python::bind_parallel(module);
  tilepipe::python::bind_peers(module);
  nanobind::module_ testing = module.def_submodule("testing");
  tilepipe::python::bind_testing(testing);
}
