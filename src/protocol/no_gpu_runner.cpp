// Stands in for gpu_runner.cpp in a build without the toolkit.
#include "backend/gpus.hpp"
#include "protocol/runner.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::protocol {

std::unique_ptr<Runner> make_gpu_runner(const BuiltPipeline& /*pipeline*/) {
  throw DeviceError("tilepipe: " + gpu::why_unavailable());
}

}  // namespace tilepipe::protocol
