// Turns a request for the decode kernel into the kernel and its parameters.
#pragma once

#include "kernels/decode/parameters.hpp"
#include "plan/decode_planner.hpp"
#include "plan/launch_request.hpp"

namespace tilepipe::gpu {

/// The request's GPU must be current for these two.
const void* load_decode_kernel(const DecodeLaunch& request);
/// Fills in all but the signals, the ticket rules and the deadline.
void describe_operands(const DecodeLaunch& request, kernels::decode::Parameters& parameters);
/// The same for a request with experts.
void describe_operands(const DecodeLaunch& request, kernels::decode::ExpertParameters& parameters);
/// What a request with 4-bit weights needs beside those.
kernels::decode::FourBitOperands describe_four_bits(const DecodeLaunch& request);

Residency query_decode_residency(int ordinal);

}  // namespace tilepipe::gpu
