// The router's steps on the host.
#pragma once

#include "core/router.hpp"

namespace tilepipe::cpu {

float sigmoid(float logit);

void multiply(const LogitProduct& product);
/// With `is_poisoned` the weights are NaN.
void choose_experts(const ExpertChoice& choice, int token, bool is_poisoned);
void add_gated(const GatedSum& sum);

}  // namespace tilepipe::cpu
