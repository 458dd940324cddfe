// Checks a schedule task by task against the shape that it should compute. find_flaw() says whether
// a plan is allowed; this says whether task() and the flag functions then do the right thing.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/schedule.hpp"

namespace tilepipe {

/// Every rank's task of every ticket, in that order.
std::vector<Task> list_tasks(const Schedule& schedule);

/// The first of these rules that the tasks break, or nothing:
/// - every K block of every output element is multiplied once;
/// - every flag has one publisher, and every piece's sums have their own place;
/// - a task waits for exactly what it reads, and only for lower tickets;
/// - the blocks of a cluster agree on their K range and on what they share.
std::optional<std::string> check_tasks(const ChainShape& shape, const Schedule& schedule,
                                       std::span<const Task> tasks);

/// Checks the plan as one launch and as a launch for each layer. It visits every task.
std::optional<std::string> check_plan(const Plan& plan, const ChainShape& shape);

}  // namespace tilepipe
