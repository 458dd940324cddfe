// The arguments of a Python call, by the names that its function's signature gives them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/refuse.hpp"
#include "tilepipe/types.hpp"
#include "torch.hpp"

namespace tilepipe::python {

/// It owns nothing. Its readers throw TypeError or ValueError, with the argument's name.
struct Argument {
  std::string_view operation;
  std::string_view name;
  nb::handle object;
  int index = -1;  ///< Of an item in a list.

  [[nodiscard]] bool is_given() const { return !object.is_none(); }
  [[nodiscard]] bool is_instance(nb::handle type) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
  }
  /// Another object under this name, such as a copy or a part of it.
  [[nodiscard]] Argument with(nb::handle other) const { return {operation, name, other, index}; }
  /// "up" or "weights[2]".
  [[nodiscard]] std::string label() const;

  [[nodiscard]] bool flag() const;
  [[nodiscard]] float number() const;
  [[nodiscard]] int count() const;
  [[nodiscard]] Activation activation() const;
  /// These two are for what the package has checked.
  [[nodiscard]] std::vector<Argument> items() const;
  template <typename Value>
  [[nodiscard]] Value as() const {
    return nb::cast<Value>(object);
  }

  /// The messages start with "tilepipe.<operation>: <label> ".
  [[noreturn]] void refuse_type(std::string_view problem) const;
  [[noreturn]] void refuse_value(std::string_view problem) const;
  [[noreturn]] void refuse_class(std::string_view expected) const;
};

/// The package makes one for each way to call an operation, so that a call passes only a tuple.
struct Signature {
  Signature(std::string label, std::vector<std::string> all);

  /// The size of `names` if there is none such.
  [[nodiscard]] std::size_t place_of(std::string_view name) const;

  std::string operation;
  std::vector<std::string> names;
  /// Where a search by name starts.
  std::array<std::uint8_t, 256> first_places{};
};

struct Arguments {
  const Signature& signature;
  const nb::tuple& values;

  Argument operator[](std::string_view name) const;
  [[nodiscard]] bool has(std::string_view name) const;
};

/// For the library's parsers, whose errors name no operation.
auto on_behalf_of(std::string_view operation, const auto& parse) {
  try {
    return parse();
  } catch (const InvalidArgument& error) {
    refuse(operation, "{}", error.what());
  }
}

}  // namespace tilepipe::python
