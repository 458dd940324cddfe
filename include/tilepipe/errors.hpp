// Everything that tilepipe throws.
#pragma once

#include <stdexcept>

namespace tilepipe {

/// A call was refused before any launch. The text names the operation, the values and the rule.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A wait missed its deadline, or ranks disagreed about a call. That call's output is not valid.
class TimeoutError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// CUDA or cuBLASLt failed or is missing.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A GPU has too little free memory.
class OutOfMemoryError : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

}  // namespace tilepipe
