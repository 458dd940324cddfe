// The experts' last stage: each token's weighted sum over its results, in the order of its choices.
#pragma once

#include "kernels/chain/block.cuh"
#include "kernels/element.cuh"

namespace tilepipe::kernels {

/// One warp's item.
template <typename Element>
class Combiner {
 public:
  __device__ __forceinline__ Combiner(const Block& block, const Assignment& next, int number)
      : block_(block),
        element_(block.dtype),
        experts_(*block.experts),
        next_(next),
        item_(combine_item(block.schedule(), experts_.schedule,
                           static_cast<int>(experts_.out.columns), number)),
        places_(experts_.schedule.routing.places + item_.token * experts_.schedule.top_k) {}

  __device__ __forceinline__ void run() const {
    const float start = await_results() ? 0.0F : __int_as_float(0x7FFFFFFF);
#pragma unroll 1
    for (int done = 0; done < item_.columns; done += kPieces * kCombineColumnStep) {
      const int column = done + block_.lane * kPieceColumns;
      Sums sums;
#pragma unroll
      for (int i = 0; i < kPieces * kPieceColumns; ++i)
        sums[i / kPieceColumns][i % kPieceColumns] = start;
#pragma unroll 1
      for (int choice = 0; choice < experts_.schedule.top_k; choice += kChoices)
        add_choices(sums, choice, column);
      store(sums, column);
    }
  }

 private:
  /// A lane has kChoices * kPieces loads of 16 bytes in flight, which the warps need to fill DRAM.
  static constexpr int kChoices = 8;
  static constexpr int kPieces = 2;
  static constexpr int kPieceColumns = 16 / kElementBytes;
  using Sums = float[kPieces][kPieceColumns];

  /// False if a tile missed its deadline.
  [[nodiscard]] __device__ __forceinline__ bool await_results() const {
    const ChainParameters& parameters = block_.parameters;
    if (block_.instrumented && parameters.probe.skip_waits) return true;
    const Deadline deadline{parameters.timeout_ns, &parameters.signals.header->abandoned,
                            next_.epoch};
    const int tiles = item_.column_tiles.end - item_.column_tiles.begin;
    WaitResult result = WaitResult::kReady;
#pragma unroll 1
    for (int i = block_.lane; i < experts_.schedule.top_k * tiles && result == WaitResult::kReady;
         i += 32) {
      Task awaiting = next_.task;
      awaiting.row_tile = places_[i / tiles].row_tile;
      if (awaiting.row_tile < 0) continue;
      const int flag =
          combined_flags(block_.schedule(), item_, awaiting.row_tile).begin + i % tiles;
      result = await(deadline, parameters.signals.flags[flag]);
      if (result == WaitResult::kTimedOut) {
        record_miss(*parameters.missed_deadline, block_.schedule(), awaiting, flag, next_.epoch,
                    observe(parameters.signals.flags[flag]));
      }
    }
    __syncwarp();  // Passes each lane's acquire on to the others.
    return __all_sync(~0U, result == WaitResult::kReady);
  }

  [[nodiscard]] __device__ __forceinline__ bool has_piece(int column, int piece) const {
    return column + piece * kCombineColumnStep < item_.columns;
  }

  __device__ __forceinline__ void add_choices(Sums& sums, int first_choice, int column) const {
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
    for (int i = 0; i < kChoices * kPieces; ++i) {
      const uint4& piece = pieces[i / kPieces][i % kPieces];
      const std::uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 values = element_.unpack(pairs[pair]);
        sums[i % kPieces][2 * pair] += weights[i / kPieces] * values.x;
        sums[i % kPieces][2 * pair + 1] += weights[i / kPieces] * values.y;
      }
    }
  }

  __device__ __forceinline__ void store(const Sums& sums, int column) const {
    std::uint16_t* target = static_cast<std::uint16_t*>(experts_.out.data) +
                            item_.token * experts_.out.row_stride + item_.first_column + column;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const float* values = sums[piece];
      if (!has_piece(column, piece)) break;
      __stcg(reinterpret_cast<uint4*>(target + piece * kCombineColumnStep),
             {element_.pack(values[0], values[1]), element_.pack(values[2], values[3]),
              element_.pack(values[4], values[5]), element_.pack(values[6], values[7])});
    }
  }

  const Block& block_;
  Element element_;
  const ExpertOperands& experts_;
  const Assignment& next_;
  CombineItem item_;
  const SlotPlace* places_;
};

/// No GEMM task follows `next`, so the registers of the sums are free for loads.
template <typename Element>
__device__ __forceinline__ void combine_to_the_end(const Block& block, Mailbox& mailbox,
                                                   Assignment next, int warp) {
  static_assert(kCombineItems == kMathWarps);
  for (; next.ticket != kNoTicket; next = mailbox.take_as_warp(block.lane)) {
    const bool leads = warp == 0 && block.lane == 0;
    if (leads) block.shared.ticket_wanted.arrive_in(0);
    if (leads && next.task.has_tile) block.mark(next.ticket, &TaskRecord::taken_ns);
    __syncwarp();
    if (warp < next.task.rows) Combiner<Element>(block, next, next.task.first_row + warp).run();
    if (leads && next.task.has_tile) {
      block.mark(next.ticket, &TaskRecord::stored_ns);
      block.mark(next.ticket, &TaskRecord::published_ns);
    }
    __syncwarp();
  }
}

}  // namespace tilepipe::kernels
