// One thread block's shared memory, and the context that all of its roles share.
#pragma once

#include <cstdint>

#include "kernels/chain/parameters.hpp"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels {

inline constexpr int kMathWarps = 8;
enum Loader : int { kInputSide, kWeightSide, kLoaders };

inline constexpr int kMailSlots = 4;
inline constexpr int kChunkBuffers = 4;
inline constexpr int kChunkBytes = kWarpgroupRows * kChunkColumns * kElementBytes;

/// With quantised weights the last chunk buffer holds scales instead: a word for each row of the
/// ring, which is as much as any operand needs.
inline constexpr int kRingBytesPerScaleByte = kBlockRowBytes / 4;
static_assert(kRingBytes / kRingBytesPerScaleByte <= kChunkBytes);

/// What is compiled into a kernel.
template <typename ElementType, Precision kPrecisionValue, Form kFormValue>
struct KernelKind {
  using Element = ElementType;
  static constexpr Precision kPrecision = kPrecisionValue;
  static constexpr Form kForm = kFormValue;
  /// Of each thread, in the widest tile.
  static constexpr int kSums = (kPrecision == Precision::kMxfp8 ? kTileRows : kMaxTileWidth) / 2;
};

/// A task as the scheduler posts it to the other roles.
struct Assignment {
  Task task;
  int ticket;  ///< kNoTicket tells them to leave.
  std::uint32_t epoch;
};

struct SharedStorage {
  /// wgmma always reads 64 token rows, so with fewer it reads on into whatever follows them. Rows
  /// are independent, and those are never stored.
  alignas(1024) std::uint8_t ring[kRingBytes];
  alignas(1024) std::uint8_t chunks[kChunkBuffers][kChunkBytes];

  ptx::Barrier slot_filled[kLoaders][kRingSlots];
  ptx::Barrier slot_released[kRingSlots];
  ptx::Barrier chunk_filled[kChunkBuffers];

  ptx::Barrier mail_posted[kMailSlots];
  ptx::Barrier mail_read[kMailSlots];
  ptx::Barrier ticket_wanted;
  ptx::Barrier ticket_received;

  std::uint64_t received_ticket;
  Assignment mail[kMailSlots];

  /// Where in x each row of a gathered tile starts, in units of 16 bytes.
  alignas(16) std::uint32_t row_starts[kTileRows];

  float norm_totals[kMathWarps];

  /// Set once an input has missed its deadline. From then on every tile is stored as NaN.
  std::uint32_t poisoned;
  /// Counters, where a waiter may be more than one phase of a barrier away.
  std::uint32_t chunks_released;
  std::uint32_t leader_products;  ///< Tasks that the first warpgroup has multiplied.

  /// One thread of each math warp sets up a share. Lanes cannot: the instruction is a uniform one,
  /// and looping it over them takes microseconds.
  __device__ __forceinline__ void init_share(int warp, int cluster_size) {
#pragma unroll
    for (int i = 0; i < kRingSlots / kMathWarps; ++i) {
      const int slot = warp + i * kMathWarps;
      slot_filled[kInputSide][slot].init(1);
      slot_filled[kWeightSide][slot].init(1);
      slot_released[slot].init(kMathWarps * cluster_size);
    }
    static_assert(kChunkBuffers == kMailSlots && kMailSlots < kMathWarps);
    if (warp < kMailSlots) {
      chunk_filled[warp].init(kMathWarps / 2);
      mail_posted[warp].init(1);
      mail_read[warp].init(kMathWarps + kLoaders + 1);  // And the store warp.
    } else if (warp == kMailSlots) {
      ticket_wanted.init(kLoaders * cluster_size);
      ticket_received.init(1);
      poisoned = chunks_released = leader_products = 0;
    }
    ptx::publish_barriers();
    ptx::fence_shared_for_tma();
  }
};
static_assert(sizeof(SharedStorage) <= kChainSharedBytes);

struct Block {
  const ChainParameters& parameters;
  SharedStorage& shared;
  int rank;
  int lane;
  /// These three are constants in each kernel, as is which of the pointers are null.
  Form form;
  bool instrumented;
  Precision precision = Precision::k16Bit;
  DType dtype = DType::kBFloat16;  ///< Only with quantised weights.
  const ScaleSource* gate_scales = nullptr;
  const StageScales* scales = nullptr;
  const CUtensorMap* gate_map = nullptr;
  const CUtensorMap* residual_map = nullptr;
  const StageMaps* maps = nullptr;
  const LinkParameters* links = nullptr;
  const ExpertOperands* experts = nullptr;
  const GroupOperands* groups = nullptr;

  template <int kStages>
  __device__ __forceinline__ void attach(const TensorMaps<kStages>& all) {
    gate_map = &all.gate;
    residual_map = &all.residual;
    maps = all.stages;
  }
  __device__ __forceinline__ void attach(const ShortOperands& all) { attach(all.maps); }
  __device__ __forceinline__ void attach(const LongOperands& all) {
    attach(all.maps);
    links = &all.links;
  }
  __device__ __forceinline__ void attach(const ExpertOperands& all) {
    attach(all.maps);
    experts = &all;
  }
  __device__ __forceinline__ void attach(const GroupOperands& all) { groups = &all; }
  template <typename Base, int kStages>
  __device__ __forceinline__ void attach(const WithScales<Base, kStages>& all) {
    attach(static_cast<const Base&>(all));
    dtype = all.dtype;
    gate_scales = &all.gate_scales;
    scales = all.scales;
  }

  [[nodiscard]] __device__ __forceinline__ bool is_quantized() const {
    return precision != Precision::k16Bit;
  }
  [[nodiscard]] __device__ __forceinline__ bool quantizes_output(const Task& work) const {
    return precision == Precision::kFp8 && stage(work).quantizes_output;
  }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t chunk_buffers() const {
    return is_quantized() ? kChunkBuffers - 1 : kChunkBuffers;
  }
  /// The scales of the operand at this offset in the ring.
  [[nodiscard]] __device__ __forceinline__ std::uint8_t* scales_of(std::uint32_t offset) const {
    return shared.chunks[kChunkBuffers - 1] + offset / kRingBytesPerScaleByte;
  }
  /// The same from one address in shared memory to another.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t scales_at(std::uint32_t address) const {
    return ptx::shared_address(scales_of(address - ptx::shared_address(shared.ring)));
  }
  /// Where a K block's weights start.
  [[nodiscard]] __device__ __forceinline__ int weight_offset() const {
    return schedule().token_box_rows * token_row_bytes(precision);
  }

  /// `row_tiles` counts those of all experts.
  [[nodiscard]] __device__ __forceinline__ Task task_of(int ticket, int row_tiles = 0) const {
    if (form == Form::kExperts) return task(schedule(), experts->schedule, row_tiles, ticket, rank);
    if (form == Form::kGroups) return task(schedule(), groups->schedule, ticket, rank);
    return task(schedule(), parameters.norm, ticket, rank);
  }
  [[nodiscard]] __device__ __forceinline__ bool normalizes(const Task& work) const {
    return form == Form::kChain && work.stage == kNormStage;
  }
  /// Such tasks come last, and only the math warps take part.
  [[nodiscard]] __device__ __forceinline__ bool combines(const Task& work) const {
    return form == Form::kExperts && work.stage == schedule().stage_count;
  }
  [[nodiscard]] __device__ __forceinline__ bool is_swapped() const {
    if (is_quantized()) return precision == Precision::kMxfp8;
    return form == Form::kChain && schedule().is_swapped;
  }
  [[nodiscard]] __device__ __forceinline__ bool is_gated(const Task& work) const {
    return form != Form::kGroups && operands(work).gated;
  }
  [[nodiscard]] __device__ __forceinline__ WeightForm weight_form(const Task& work) const {
    if (form != Form::kGroups) return operands(work).weight_form;
    return groups->schedule.problems[work.weight].transposed ? WeightForm::kTransposed
                                                             : WeightForm::kPlain;
  }
  [[nodiscard]] __device__ __forceinline__ const CUtensorMap& weight_map(const Task& work) const {
    return form == Form::kGroups ? groups->maps[work.weight].weight : maps[work.stage].weight;
  }
  [[nodiscard]] __device__ __forceinline__ const CUtensorMap& output_map(const Task& work) const {
    return form == Form::kGroups ? groups->maps[work.weight].output : maps[work.stage].output;
  }

  [[nodiscard]] __device__ __forceinline__ const Schedule& schedule() const {
    return parameters.schedule;
  }
  [[nodiscard]] __device__ __forceinline__ bool is_in_cluster() const {
    return schedule().cluster_size > 1;
  }
  /// The number of this block's cluster.
  [[nodiscard]] __device__ __forceinline__ int worker() const {
    return static_cast<int>(blockIdx.x) >> schedule().cluster_size / 2;
  }
  /// The warpgroups that have a part of the task's tile.
  [[nodiscard]] __device__ __forceinline__ int warpgroups(const Task& work) const {
    if (!work.has_tile) return 0;
    return is_swapped() || work.rows > kWarpgroupRows ? 2 : 1;
  }
  [[nodiscard]] __device__ __forceinline__ const StageSchedule& stage(const Task& work) const {
    return schedule().stages[work.stage];
  }
  [[nodiscard]] __device__ __forceinline__ const StageOperands& operands(const Task& work) const {
    return parameters.stages[work.stage];
  }
  [[nodiscard]] __device__ __forceinline__ bool is_linked() const {
    return links != nullptr && links->header != nullptr;
  }
  /// The matrices whose tiles the task adds to its sums.
  [[nodiscard]] __device__ __forceinline__ int addend_count(const Task& work) const {
    return form == Form::kChain && work.is_finisher && work.stage + 1 == schedule().stage_count
               ? parameters.addend_count
               : 0;
  }

  [[nodiscard]] __device__ __forceinline__ int first_token(const Task& work) const {
    return form == Form::kChain ? work.row_tile * schedule().tile_tokens : work.first_row;
  }
  [[nodiscard]] __device__ __forceinline__ int first_column(const Task& work) const {
    return work.column_tile * stage(work).tile_columns.value;
  }
  /// One warpgroup's chunk of the task's output, or of an addend.
  [[nodiscard]] __device__ __forceinline__ ptx::Box chunk_box(const CUtensorMap& map,
                                                              const Task& work, int warpgroup,
                                                              int chunk) const {
    const Chunks& chunks = operands(work).chunks;
    const int along = chunk * chunks.step;
    const int across = warpgroup * chunks.warpgroup_step;
    return {&map, first_column(work) + (is_swapped() ? across : along),
            first_token(work) + (is_swapped() ? along : across)};
  }

  /// Where the tracer wants the ticket's times, or null.
  [[nodiscard]] __device__ __forceinline__ TaskRecord* record(int ticket) const {
    TaskRecord* records = instrumented ? parameters.probe.records : nullptr;
    return records == nullptr ? nullptr : records + ticket * schedule().cluster_size + rank;
  }
  __device__ __forceinline__ void mark(int ticket, std::uint64_t TaskRecord::*time) const {
    if (TaskRecord* target = record(ticket)) target->*time = now_ns();
  }
};

/// A role's view of the scheduler's posts. Each role sees every assignment, in order.
class Mailbox {
 public:
  __device__ __forceinline__ explicit Mailbox(const Block& block)
      : shared_(block.shared), form_(block.form) {}

  /// For a role that one thread plays.
  __device__ __forceinline__ Assignment take() {
    Assignment assignment = peek();
    settle(assignment.task);
    shared_.mail_read[count_++ % kMailSlots].arrive();
    return assignment;
  }

  __device__ __forceinline__ Assignment take_as_warp(int lane) {
    Assignment assignment = peek();
    Task& work = assignment.task;
    for (int* field :
         {&assignment.ticket, &work.stage, &work.row_tile, &work.column_tile, &work.split,
          &work.k_begin, &work.k_end, &work.rows, &work.weight_partner, &work.token_partner}) {
      *field = ptx::uniform(*field);
    }
    work.needs_weights = ptx::uniform(work.needs_weights);
    work.has_tile = ptx::uniform(work.has_tile);
    work.is_finisher = ptx::uniform(work.is_finisher);
    if (form_ != Form::kChain) {
      work.weight = ptx::uniform(work.weight);
      work.first_row = ptx::uniform(work.first_row);
    }
    settle(work);
    shared_.mail_read[count_++ % kMailSlots].arrive_as_warp(lane);
    return assignment;
  }

 private:
  /// Tells the compiler what the form rules out.
  __device__ __forceinline__ void settle(Task& work) const {
    if (form_ == Form::kChain) return;
    work.split = work.k_begin = 0;
    work.is_finisher = true;
    if (form_ == Form::kGroups) work.stage = 0;
  }

  __device__ __forceinline__ Assignment peek() {
    shared_.mail_posted[count_ % kMailSlots].wait(count_ / kMailSlots);
    return shared_.mail[count_ % kMailSlots];
  }

  SharedStorage& shared_;
  Form form_;
  std::uint32_t count_ = 0;
};

}  // namespace tilepipe::kernels
