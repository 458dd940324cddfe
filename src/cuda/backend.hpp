// The GPU back end as the dispatcher sees it. It exists only in builds with CUDA.
#pragma once

#include <optional>
#include <string>

#include "core/staging.hpp"
#include "plan/launch_request.hpp"
#include "plan/missed_deadline.hpp"

namespace tilepipe::gpu {

/// These queue work on the stream. The tensors' GPU must be current.
void copy(const Copy& copy, CUstream_st* stream);
void normalize(DType dtype, const RowNorm& norm, CUstream_st* stream);
void route(const Choices& choices, const ExpertSchedule& schedule, int ordinal,
           CUstream_st* stream);
/// Of the Hopper kernel, and of the portable one, which takes no links and no quantised weights.
void launch(const LaunchRequest& request);
void launch_portable(const LaunchRequest& request);

/// Where this GPU's kernels report a missed deadline. The GPU must be current.
MissedDeadline* deadline_record(int ordinal);

/// Waits for every GPU that has run a launch, then describes a missed deadline, once.
std::optional<std::string> take_missed_deadline();

}  // namespace tilepipe::gpu
