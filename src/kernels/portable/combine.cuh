// The experts' last stage: each token's weighted sum over its results, in the order of its choices.
#pragma once

#include "kernels/portable/block.cuh"

namespace tilepipe::kernels::portable {

/// One warp's item.
class Combiner {
 public:
  __device__ __forceinline__ Combiner(const Block& block, int number)
      : block_(block),
        experts_(block.parameters.experts),
        lane_(ptx::thread_number() % 32),
        item_(combine_item(block.schedule(), experts_.schedule, experts_.outputs, number)),
        places_(experts_.schedule.routing.places + item_.token * experts_.schedule.top_k) {}

  __device__ __forceinline__ void run() const {
    const float start = await_results() ? 0.0F : __int_as_float(0x7FFFFFFF);
#pragma unroll 1
    for (int done = 0; done < item_.columns; done += kCombineColumnStep) {
      const bool has_piece = done + lane_ * kPieceValues < item_.columns;
      const int column = item_.first_column + (has_piece ? done + lane_ * kPieceValues : 0);
      float sums[kPieceValues] = {start, start, start, start, start, start, start, start};
#pragma unroll 1
      for (int choice = 0; choice < experts_.schedule.top_k; choice += kChoices)
        add_choices(sums, choice, column);
      std::uint16_t* target = experts_.out.data + item_.token * experts_.out.stride + column;
      if (has_piece) __stcg(reinterpret_cast<uint4*>(target), block_.narrow(sums));
    }
  }

 private:
  /// Their loads are on their way together.
  static constexpr int kChoices = 8;

  /// False if a tile missed its deadline.
  [[nodiscard]] __device__ __forceinline__ bool await_results() const {
    if (block_.parameters.probe.skip_waits) return true;
    const int tiles = item_.column_tiles.end - item_.column_tiles.begin;
    WaitResult result = WaitResult::kReady;
#pragma unroll 1
    for (int i = lane_; i < experts_.schedule.top_k * tiles && result == WaitResult::kReady;
         i += 32) {
      Task awaiting = block_.shared.task;
      awaiting.row_tile = places_[i / tiles].row_tile;
      if (awaiting.row_tile < 0) continue;
      const int flag =
          combined_flags(block_.schedule(), item_, awaiting.row_tile).begin + i % tiles;
      result = await(block_.deadline(), block_.parameters.signals.flags[flag]);
      if (result == WaitResult::kTimedOut) block_.report(awaiting, flag);
    }
    __syncwarp();  // Passes each lane's acquire on to the others.
    return __all_sync(~0U, result == WaitResult::kReady);
  }

  /// A lane looks up one choice for the whole warp.
  __device__ __forceinline__ void add_choices(float (&sums)[kPieceValues], int first_choice,
                                              int column) const {
    const int choice = first_choice + lane_ % kChoices;
    int own_row = -1;
    float own_weight = 0;
    if (choice < experts_.schedule.top_k) {
      own_row = places_[choice].row;
      own_weight = experts_.choices.weight(item_.token, choice, [&](std::uint16_t bits) {
        return widen(block_.parameters.dtype, bits);
      });
    }
    if (own_row < 0) own_weight = 0;
    uint4 pieces[kChoices] = {};
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      const int row = __shfl_sync(~0U, own_row, i);
      const std::uint16_t* source = experts_.results.data + row * experts_.results.stride + column;
      if (row >= 0) pieces[i] = __ldcg(reinterpret_cast<const uint4*>(source));
    }
#pragma unroll
    for (int i = 0; i < kChoices; ++i)
      block_.add_scaled(sums, pieces[i], __shfl_sync(~0U, own_weight, i));
  }

  const Block& block_;
  const ExpertParameters& experts_;
  int lane_;
  CombineItem item_;
  const SlotPlace* places_;
};

}  // namespace tilepipe::kernels::portable
