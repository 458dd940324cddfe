#include "api/plan_cache.hpp"

#include <mutex>
#include <unordered_map>

#include "plan/planner.hpp"
#include "plan/portable_planner.hpp"

namespace tilepipe {
namespace {

struct Entry {
  std::string gpu_name;
  int sms;
  bool pipelined;
  Kernel kernel;
  Plan plan;
};

// Some tens of megabytes. A server that sees more shapes than this plans them again.
constexpr std::size_t kMostEntries = 1 << 16;

}  // namespace

Plan cached_plan(ChainShape shape, std::string_view gpu_name, int sms, bool pipelined,
                 Kernel kernel) {
  // The planner rounds up too, and takes about a millisecond.
  shape.tokens = round_up(shape.tokens, kTokenWidthStep);
  static std::mutex mutex;
  static std::unordered_multimap<ChainShape, Entry, ChainShapeHash> entries;
  {
    const std::scoped_lock lock(mutex);
    for (auto [each, end] = entries.equal_range(shape); each != end; ++each) {
      const Entry& entry = each->second;
      if (entry.gpu_name == gpu_name && entry.sms == sms && entry.pipelined == pipelined &&
          entry.kernel == kernel) {
        return entry.plan;
      }
    }
  }
  const Plan plan = kernel == Kernel::kPortable
                        ? choose_portable_plan(shape, sms)
                        : choose_plan(shape, machine_for(gpu_name, sms), pipelined);
  const std::scoped_lock lock(mutex);
  if (entries.size() >= kMostEntries) entries.clear();
  entries.emplace(shape, Entry{std::string(gpu_name), sms, pipelined, kernel, plan});
  return plan;
}

}  // namespace tilepipe
