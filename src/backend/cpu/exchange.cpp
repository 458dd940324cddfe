#include "backend/cpu/exchange.hpp"

#include "backend/cpu/backend.hpp"
#include "core/activation.hpp"
#include "core/number_format.hpp"

namespace tilepipe::cpu {

void enter(const Entry& entry) {
  advance_epoch(entry);
  if (entry.barrier.own == nullptr) return;
  begin_call(entry.barrier, take_stamp(entry.stamp, to_float));
  pass_barrier(entry.barrier);
}

void pass_barrier(const RankBarrier& barrier) {
  if (open_barrier(barrier)) {
    for (int peer = 0; peer < kMaxDevices; ++peer) signal_peer(barrier, peer);
  }
  for (int peer = 0; peer < kMaxDevices; ++peer) await_peer(barrier, peer);
  spread_failure(barrier);
}

void leave(const Exit& exit) {
  pass_barrier(exit.barrier);
  const std::uint32_t code = end_call(exit.barrier, exit.has_voted);
  if (code == 0) return;
  const RankFailure failure = decode_failure(code);
  record_absence(*exit.miss_record, failure.what, failure.rank, failure.culprit);
  copy({{&kNanBits, exit.out.rows, exit.out.columns, 0, 0}, exit.out});
}

void add_up(const Sum& sum) {
  const bool is_abandoned =
      sum.header != nullptr && observe(sum.header->abandoned) == sum.header->epoch;
  // Only the negative zero leaves every addend as it is.
  const float start = is_abandoned ? to_float(sum.dtype, kNanBits) : -0.0F;
  const auto value_at = [&](const void* data, std::int64_t index) {
    return to_float(sum.dtype, static_cast<const std::uint16_t*>(data)[index]);
  };
  for (std::int64_t row = 0; row < sum.targets[0].rows; ++row) {
    for (std::int64_t column = 0; column < sum.targets[0].columns; ++column) {
      float value = start;
      for (int i = 0; i < sum.addend_count; ++i) {
        const ConstMatrix& addend = sum.addends[i];
        const bool takes_part = (mask_of(sum.addend_masks, row) >> i & 1) != 0;
        value += takes_part ? value_at(addend.data, row * addend.row_stride + column) : 0;
      }
      if (sum.bias != nullptr) value += value_at(sum.bias, column);
      const std::uint16_t result = from_float(sum.dtype, activate(sum.activation, value));
      for (int i = 0; i < sum.target_count; ++i) {
        if ((mask_of(sum.target_masks, row) >> i & 1) == 0) continue;
        const Matrix& target = sum.targets[i];
        static_cast<std::uint16_t*>(target.data)[row * target.row_stride + column] = result;
      }
    }
  }
}

}  // namespace tilepipe::cpu
