// A user's kernel on the public signal header. It is only compiled, for every supported target.
#include "tilepipe/device/signal.hpp"

template <tilepipe::Scope kScope>
__global__ void pass_on(tilepipe::Deadline deadline, std::uint32_t* flags) {
  if (tilepipe::await<kScope>(deadline, flags[0]) == tilepipe::WaitResult::kReady) {
    tilepipe::publish<kScope>(flags[1], deadline.epoch);
  }
}

template __global__ void pass_on<tilepipe::Scope::kGpu>(tilepipe::Deadline, std::uint32_t*);
template __global__ void pass_on<tilepipe::Scope::kSystem>(tilepipe::Deadline, std::uint32_t*);
