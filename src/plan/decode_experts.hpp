// Experts in the decode kernel. They run as one wide block, made of those that some token chose:
// each of them multiplies all tokens, and a token's hidden values are multiplied by its weight for
// that expert, or are zero. So nothing is sorted or gathered, and the second GEMM adds up the
// experts by itself.
//
// Tickets and flags are laid out for the most experts that the tokens could choose. A block takes
// the same steps of an expert whichever others there are, so no token's choice changes another's
// bits.
#pragma once

#include "core/experts.hpp"
#include "plan/decode_schedule.hpp"

namespace tilepipe {

inline constexpr int kMaxDecodeExperts = 512;

/// The experts that some token chose, in rising order. An expert's place here is its slot.
struct alignas(8) ActiveExperts {
  int count = 0;
  std::int16_t ids[kMaxDecodeExperts];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
};

inline ActiveExperts find_active(const Choices& choices, int experts) {
  std::array<bool, kMaxDecodeExperts + 1> is_chosen{};
  for (int token = 0; token < choices.ids.rows; ++token) {
    for (int choice = 0; choice < choices.ids.columns; ++choice)
      is_chosen[choices.expert(token, choice, experts) + 1] = true;
  }
  ActiveExperts active{};
  for (int id = 0; id < experts; ++id) {
    if (is_chosen[id + 1]) active.ids[active.count++] = static_cast<std::int16_t>(id);
  }
  return active;
}

inline bool fits_decode(const ExpertShape& shape) {
  return fits_decode(shape.chain) && shape.experts > 0 && shape.experts <= kMaxDecodeExperts &&
         shape.top_k > 0 && shape.top_k <= kMaxDecodeExperts &&
         shape.experts * shape.chain.layers()[0].outputs <= kMaxDecodeOutputs;
}

inline int most_active_experts(const ExpertShape& shape) {
  return static_cast<int>(smaller(shape.slots(), shape.experts));
}

/// task() where `experts` are active. A tile of one expert has that one's slot as `weight`, and
/// `column_tile` counts within it. One of an empty slot has no `has_tile`, and is only skipped.
TILEPIPE_HOST_DEVICE Task task(const DecodeSchedule& schedule, int experts, int ticket, int rank) {
  Task work = task(schedule, ticket, rank);
  const DecodeStageSchedule& stage = schedule.stages[work.stage];
  if (stage.stacking == Stacking::kOutputs) {
    work.weight = work.column_tile / stage.per_expert;
    work.column_tile -= work.weight * stage.per_expert.value;
    work.has_tile = work.weight < experts;
  } else if (stage.stacking == Stacking::kInputs) {
    work.k_end = experts * stage.per_expert.value;
  }
  return work;
}

/// Where a step starts: at a column of the weight of the expert in that slot, if any.
struct StepPlace {
  int column;
  int slot;
  int input_slot;  ///< The same in the input, where all experts but the last GEMM's share one.
};

template <bool kHasExperts = true>
TILEPIPE_HOST_DEVICE StepPlace step_place(const DecodeSchedule& schedule, const Task& work,
                                          int index) {
  const DecodeStageSchedule& stage = schedule.stages[work.stage];
  if (!kHasExperts || stage.stacking != Stacking::kInputs)
    return {step_start(schedule, work, index), work.weight, 0};
  const int slot = index / stage.per_expert;
  return {step_start(schedule, work, index - slot * stage.per_expert.value), slot, slot};
}

/// How many columns of its source, as columns_before() counts them, a step needs.
template <bool kHasExperts = true>
TILEPIPE_HOST_DEVICE int step_end(const DecodeSchedule& schedule, const Task& work, int index) {
  const DecodeStageSchedule& stage = schedule.stages[work.stage];
  const StepPlace place = step_place<kHasExperts>(schedule, work, index);
  const int end = place.column + stage.step_columns();
  if (!kHasExperts || stage.stacking != Stacking::kInputs || stage.source < 0) return end;
  const DecodeStageSchedule& source = schedule.stages[stage.source];
  const int columns = source.per_expert.value * source.tile_columns;
  return place.slot * columns + smaller(end, columns);
}

/// The flags that a stage, or none for -1, publishes. A task stores nothing before it has seen all
/// of its sources'. Each of their tasks did the same, so its residual is there too, and no earlier
/// stage still reads its output.
template <bool kHasExperts = true>
TILEPIPE_HOST_DEVICE FlagRange flags_of(const DecodeSchedule& schedule, int experts, int number) {
  if (number < 0) return {0, 0};
  const DecodeStageSchedule& stage = schedule.stages[number];
  const int tiles = kHasExperts && stage.stacking == Stacking::kOutputs
                        ? experts * stage.per_expert.value
                        : stage.tiles;
  return {stage.first_flag, stage.first_flag + tiles * stage.flags_per_tile.value};
}

}  // namespace tilepipe
