// Both take validated arguments, and run on the calling thread.
#pragma once

#include "tilepipe/quantize.hpp"

namespace tilepipe::cpu {

void quantize(const QuantizeArguments& arguments);
void dequantize(const DequantizeArguments& arguments);

}  // namespace tilepipe::cpu
