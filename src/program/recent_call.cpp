#include "program/recent_call.hpp"

#include <bit>

namespace tilepipe {

struct RecentCall::Lowered {
  Lowered(const Chain& given, const Execution& execution, std::uint64_t tuning)
      : chain(given),
        device(execution.device),
        options(execution.options),
        tuning_revision(tuning),
        call(chain, execution) {}

  Chain chain;
  Device device;
  Options options;
  std::uint64_t tuning_revision;
  PreparedCall call;
};

std::unique_ptr<RecentCall::Lowered>& RecentCall::place_of(const Chain& chain) {
  constexpr int kPlaceBits = 8;
  thread_local std::vector<std::unique_ptr<Lowered>> places(1 << kPlaceBits);
  const auto address = [](const void* data) { return std::bit_cast<std::uint64_t>(data); };
  const std::uint64_t mixed = address(chain.layers().front().weight.data) +
                              3 * address(chain.x.data) + 5 * address(chain.out.data);
  return places[mixed * 0x9E3779B97F4A7C15 >> (64 - kPlaceBits)];
}

RecentCall::RecentCall(const Chain& chain, const Execution& execution)
    : place_(place_of(chain)), lowered_(std::move(place_)) {
  const std::uint64_t revision = execution.device.is_cpu() ? 0 : process_cache().revision();
  if (!lowered_ || lowered_->chain != chain || lowered_->device != execution.device ||
      lowered_->options != execution.options || lowered_->tuning_revision != revision) {
    lowered_ = std::make_unique<Lowered>(chain, execution, revision);
  }
}

RecentCall::~RecentCall() {
  place_ = std::move(lowered_);
}

PreparedCall& RecentCall::prepared() const {
  return lowered_->call;
}

}  // namespace tilepipe
