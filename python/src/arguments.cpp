#include "arguments.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace tilepipe::python {
namespace {

std::uint8_t digest(std::string_view name) {
  return static_cast<std::uint8_t>(name.front() + 7 * name.back() + 31 * name.size());
}

}  // namespace

std::string Argument::label() const {
  return index < 0 ? std::string(name) : fmt::format("{}[{}]", name, index);
}

bool Argument::flag() const {
  if (!PyBool_Check(object.ptr())) refuse_class("a bool");
  return object.ptr() == Py_True;
}

float Argument::number() const {
  // A tensor would convert too, by waiting for its device.
  double value = 0;
  if (PyBool_Check(object.ptr()) || is_instance(torch().tensor_type) ||
      !nb::try_cast(object, value)) {
    refuse_class("a number");
  }
  return static_cast<float>(value);
}

int Argument::count() const {
  int value = 0;
  if (PyBool_Check(object.ptr()) || is_instance(torch().tensor_type) ||
      !nb::try_cast(object, value))
    refuse_class("an int of 32 bits");
  return value;
}

Activation Argument::activation() const {
  std::string_view text;
  if (!nb::try_cast(object, text)) refuse_class("a str");
  return on_behalf_of(operation, [&] { return parse_activation(text); });
}

std::vector<Argument> Argument::items() const {
  std::vector<Argument> all;
  for (const nb::handle item : as<nb::list>()) {
    all.push_back({operation, name, item, static_cast<int>(all.size())});
  }
  return all;
}

void Argument::refuse_type(std::string_view problem) const {
  throw nb::type_error(fmt::format("tilepipe.{}: {} {}", operation, label(), problem).c_str());
}

void Argument::refuse_value(std::string_view problem) const {
  refuse(operation, "{} {}", label(), problem);
}

void Argument::refuse_class(std::string_view expected) const {
  refuse_type(fmt::format("is of type {}, but must be {}", text_of(object.type().attr("__name__")),
                          expected));
}

Signature::Signature(std::string label, std::vector<std::string> all)
    : operation(std::move(label)), names(std::move(all)) {
  for (std::size_t place = names.size(); place-- > 0;)
    first_places[digest(names[place])] = static_cast<std::uint8_t>(place);
}

std::size_t Signature::place_of(std::string_view name) const {
  return std::find(names.begin() + first_places[digest(name)], names.end(), name) - names.begin();
}

bool Arguments::has(std::string_view name) const {
  return signature.place_of(name) < signature.names.size();
}

Argument Arguments::operator[](std::string_view name) const {
  // Past the end, Python raises IndexError.
  const auto place = static_cast<Py_ssize_t>(signature.place_of(name));
  PyObject* value = PyTuple_GetItem(values.ptr(), place);
  if (value == nullptr) throw nb::python_error();
  return {signature.operation, signature.names[place], value};
}

}  // namespace tilepipe::python
