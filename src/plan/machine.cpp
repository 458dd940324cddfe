#include "plan/machine.hpp"

#include <algorithm>

namespace tilepipe {

Machine machine_for(std::string_view gpu_name, int sms) {
  return {std::string(gpu_name), sms, 3170, 800};
}

double floor_us(const Machine& machine, const ChainShape& shape) {
  return std::max(fewest_bytes(shape) / (machine.dram_gb_per_s * 1e3),
                  flops(shape) / (machine.peak_tflops * 1e6));
}

}  // namespace tilepipe
