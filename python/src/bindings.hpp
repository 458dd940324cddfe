// The parts of the extension module, one to a file.
#pragma once

#include <nanobind/nanobind.h>

namespace tilepipe::python {

void bind_operations(nanobind::module_& module);
void bind_tune(nanobind::module_& module);
void bind_testing(nanobind::module_& module);

}  // namespace tilepipe::python
