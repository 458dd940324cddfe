// Adds up a tile over devices (plan/peer_sums.hpp). It replaces the cluster's partials in shared
// memory with that sum, so the epilogue is the same with it and without.
#pragma once

#include "kernels/decode/block.cuh"

namespace tilepipe::kernels::decode {

/// For the epilogue warps. A thread has one column, of every few pairs of tokens.
template <typename Block>
class TileSum {
 public:
  TILEPIPE_DEVICE TileSum(const Block& block, const Task& work, int thread)
      : block_(block),
        work_(work),
        stage_(block.schedule().stages[work.stage]),
        peers_(block.parameters.peers),
        number_(block.parameters.stages[work.stage].peer_sum),
        shift_(stage_.tile_columns > 64   ? 7
               : stage_.tile_columns > 32 ? 6
                                          : 5),
        first_pair_(thread >> shift_),
        in_tile_(thread & ((1 << shift_) - 1)),
        column_(work.column_tile * stage_.tile_columns + in_tile_) {}

  /// `await_partials()` is called last thing before they are needed.
  TILEPIPE_DEVICE void send(auto await_partials) const {
    const PeerSum sum(peers_, number_);
    const ConstVector& biases = peers_.biases[number_];
    const auto* values = static_cast<const std::uint16_t*>(biases.data);
    const std::uint16_t bits =
        values != nullptr && has_column() ? __ldcg(values + column_ * biases.stride) : 0;
    const float bias = sum.is_lost() ? poison() : FixedElement<Block::kDType>::widen(bits);
    const int panels = stage_.panels == Panels::kHalves ? 2 : 1;
    await_partials();
#pragma unroll 1
    for (PeerSum::Column own = own_column(); own.pairs > 0; own.drop(1)) {
      auto* partials = reinterpret_cast<std::uint8_t*>(own.words);
      PeerSum::Pair total{bias, bias};
#pragma unroll 1
      for (int sender = 0; sender < block_.schedule().cluster_size; ++sender) {
#pragma unroll
        for (int panel = 0; panel < 2; ++panel) {
          if (panel == panels) break;
          auto& part = *reinterpret_cast<float2*>(partials + sender * block_.sender_bytes() +
                                                  panel * kPairBytes / 2);
          total = {total.first + part.x, total.second + part.y};
          part = {};
        }
      }
      *own.words = sum.send(own.place, total);
    }
    __syncwarp();
  }

  TILEPIPE_DEVICE void receive() const {
    if (peers_.inboxes[peers_.device] != nullptr) {
      PeerSum(peers_, number_).receive(own_column(), [&](std::uint32_t epoch) {
        record_link_miss(*block_.parameters.missed_deadline, peers_.device, work_,
                         column_ / kLinkColumns, epoch, 0);
      });
    }
    __syncwarp();
    ptx::sync_warps<kEpilogueWarps>();
  }

 private:
  TILEPIPE_DEVICE bool has_column() const {
    return in_tile_ < stage_.tile_columns && column_ < stage_.outputs;
  }

  /// In the first sender's partials, as send_partials() lays them out.
  TILEPIPE_DEVICE PeerSum::Column own_column() const {
    const DecodeSchedule& schedule = block_.schedule();
    const int panel = in_tile_ < stage_.panel_rows ? 0 : 1;
    const int row = in_tile_ - panel * stage_.panel_rows;
    const int offset = panel * kPairBytes / 2 +
                       (row / 16 * 8 + (row % 8 ^ row / 16)) * sizeof(float4) +
                       row / 8 % 2 * sizeof(float2);
    const int step = kEpilogueThreads >> shift_;
    const int first = (first_pair_ << schedule.cluster_shift) + block_.rank;
    const int stride = step << schedule.cluster_shift;
    const int pairs = has_column() ? (schedule.tokens + 1) / 2 : 0;
    return {reinterpret_cast<std::uint64_t*>(block_.shared.partials + first_pair_ * kPairBytes +
                                             offset),
            step * kPairBytes / static_cast<int>(sizeof(std::uint64_t)),
            first * stage_.outputs + column_, stride * stage_.outputs,
            (pairs - first + stride - 1) >> (__ffs(stride) - 1)};
  }

  const Block& block_;
  const Task& work_;
  const DecodeStageSchedule& stage_;
  const PeerSums& peers_;
  int number_;
  int shift_;
  int first_pair_;
  int in_tile_;
  int column_;
};

}  // namespace tilepipe::kernels::decode
