// Everything that tilepipe throws. It never exits or traps the process.
#pragma once

#include <stdexcept>

namespace tilepipe {

/// A call was refused before any launch. The text names the operation, the values and the rule.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A tile missed its deadline. The output that depended on it holds NaN.
class TimeoutError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// CUDA or cuBLASLt failed or is missing.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tilepipe
