// What the cost model knows of a GPU. The shipped descriptions lie in machines/.
#pragma once

#include <string>
#include <string_view>

#include "core/shape.hpp"

namespace tilepipe {

struct Machine {
  std::string name;
  int sms = 0;
  double dram_gb_per_s = 0;
  /// The best short burst of a 16-bit GEMM, which sets the floor.
  double peak_tflops = 0;
};

/// Parses a machine file. Throws InvalidArgument, which names a wrong or missing field.
Machine parse_machine(std::string_view json_text);

/// The shipped description that is closest to a GPU of this name, with its real SM count.
Machine machine_for(std::string_view gpu_name, int sms);

/// The larger of the time to move the fewest bytes and the time to do the arithmetic.
double floor_us(const Machine& machine, const ChainShape& shape);

}  // namespace tilepipe
