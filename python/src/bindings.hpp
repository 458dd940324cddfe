// The parts of the extension module, one to a file.
#pragma once

#include "torch.hpp"

namespace tilepipe::python {

/// Lets None through, so that the extension can name the argument that is wrong.
inline auto any(const char* name) {
  return nanobind::arg(name).none();
}

void bind_operations(nanobind::module_& module);
void bind_formats(nanobind::module_& module);
void bind_gradient(nanobind::module_& module);
void bind_quantize(nanobind::module_& module);
void bind_testing(nanobind::module_& module);
void bind_parallel(nanobind::module_& module);
void bind_peers(nanobind::module_& module);

}  // namespace tilepipe::python
