// The experts' last stage: each token's weighted sum over its results, in the order of its choices.
#pragma once

#include "kernels/common/element.cuh"
#include "kernels/common/parameters.hpp"

namespace tilepipe::kernels {

/// One warp's item.
template <typename Element>
class Combiner {
 public:
  /// The warps take the task's items in turn, so `warp` must be under its `rows`.
  TILEPIPE_DEVICE Combiner(const LaunchParameters& launch, const ExpertParameters& experts,
                           Element element, const Task& work, int warp, int lane)
      : launch_(launch),
        experts_(experts),
        element_(element),
        work_(work),
        lane_(lane),
        item_(combine_item(launch.schedule, experts_.schedule,
                           static_cast<int>(experts_.out.columns), work.first_row + warp)),
        places_(experts_.schedule.routing.places + item_.token * experts_.schedule.top_k) {}

  TILEPIPE_DEVICE void run(std::uint32_t epoch, bool skips_waits) const {
    const float start = skips_waits || await_results(epoch) ? 0.0F : poison();
#pragma unroll 1
    for (int done = 0; done < item_.columns; done += kPieces * kCombineColumnStep) {
      const int column = done + lane_ * kPieceValues;
      Accumulators acc;
#pragma unroll
      for (int i = 0; i < kPieces * kPieceValues; ++i)
        acc[i / kPieceValues][i % kPieceValues] = start;
#pragma unroll 1
      for (int choice = 0; choice < experts_.schedule.top_k; choice += kChoices)
        add_choices(acc, choice, column);
      store(acc, column);
    }
  }

 private:
  /// A lane has kChoices * kPieces loads of 16 bytes in flight, which the warps need to fill DRAM.
  static constexpr int kChoices = 8;
  static constexpr int kPieces = 2;
  using Accumulators = float[kPieces][kPieceValues];

  /// False if a tile missed its deadline.
  TILEPIPE_DEVICE bool await_results(std::uint32_t epoch) const {
    const int tiles = item_.column_tiles.end - item_.column_tiles.begin;
    WaitResult result = WaitResult::kReady;
#pragma unroll 1
    for (int i = lane_; i < experts_.schedule.top_k * tiles && result == WaitResult::kReady;
         i += 32) {
      Task awaiting = work_;
      awaiting.row_tile = places_[i / tiles].row_tile;
      if (awaiting.row_tile < 0) continue;
      const int flag = combined_flags(launch_.schedule, item_, awaiting.row_tile).begin + i % tiles;
      result = await(launch_.deadline(epoch), launch_.signals.flags[flag]);
      if (result == WaitResult::kTimedOut) launch_.report(awaiting, flag, epoch);
    }
    __syncwarp();  // Passes each lane's acquire on to the others.
    return __all_sync(~0U, result == WaitResult::kReady);
  }

  TILEPIPE_DEVICE bool has_piece(int column, int piece) const {
    return column + piece * kCombineColumnStep < item_.columns;
  }

  TILEPIPE_DEVICE void add_choices(Accumulators& acc, int first_choice, int column) const {
    // All of each kind of load come before any use, so that they overlap.
    int rows[kChoices];
    float weights[kChoices];
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      const int choice = smaller(first_choice + i, experts_.schedule.top_k - 1);
      rows[i] = places_[choice].row;
      weights[i] = experts_.choices.weight(
          item_.token, choice, [&](std::uint16_t bits) { return element_.widen(bits); });
    }
    const auto* first =
        static_cast<const std::uint16_t*>(experts_.results.data) + item_.first_column + column;
    uint4 pieces[kChoices][kPieces];
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      const bool counts = rows[i] >= 0 && first_choice + i < experts_.schedule.top_k;
      if (!counts) weights[i] = 0;
      const std::uint16_t* source = first + rows[i] * experts_.results.row_stride;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        pieces[i][piece] = ptx::load_or_zero(source + piece * kCombineColumnStep,
                                             counts && has_piece(column, piece));
      }
    }
#pragma unroll
    for (int i = 0; i < kChoices * kPieces; ++i)
      add_piece(element_, acc[i % kPieces], pieces[i / kPieces][i % kPieces], weights[i / kPieces]);
  }

  TILEPIPE_DEVICE void store(const Accumulators& acc, int column) const {
    std::uint16_t* target = static_cast<std::uint16_t*>(experts_.out.data) +
                            item_.token * experts_.out.row_stride + item_.first_column + column;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (!has_piece(column, piece)) break;
      __stcg(reinterpret_cast<uint4*>(target + piece * kCombineColumnStep),
             pack_piece(element_, acc[piece]));
    }
  }

  const LaunchParameters& launch_;
  const ExpertParameters& experts_;
  Element element_;
  const Task& work_;
  int lane_;
  CombineItem item_;
  const SlotPlace* places_;
};

}  // namespace tilepipe::kernels
