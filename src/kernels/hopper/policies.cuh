// What the roles ask of a kernel's parts. An operation, a weight format and a reduction never name
// one another. A policy derives from its defaults, and hides those that do not suit it.
#pragma once

#include <concepts>

#include "kernels/common/element.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace tilepipe::kernels::hopper {

struct WeightSource {
  const CUtensorMap* map;
  const CUtensorMap* gate_map;
  WeightLayout layout;
};

/// Boxes should end where the tensor does: TMA takes longer to make up a row past its end than to
/// load a real one. The slot's other rows keep whatever they held, and are never stored.
struct TokenSource {
  const CUtensorMap* map;
  int box_rows;
  int rows;  ///< Of all boxes of a K block.
};

/// Which tasks there are, where their tokens and weights lie, and where their results go. It refers
/// to the kernel's `Operands`. A role that calls a method which is not const has its own copy.
template <typename T>
concept Operation = std::constructible_from<T, const typename T::Operands&> &&
    requires(const T operation, const Tile& tile, int number, std::uint32_t source) {
  { T::kKind } -> std::convertible_to<OperationKind>;
  { T::kStages } -> std::convertible_to<int>;
  { operation.task(tile.block, number) } -> std::same_as<Task>;
  { operation.guess_first_task(tile.block) } -> std::same_as<Task>;
  { operation.weight_source(tile) } -> std::same_as<WeightSource>;
  { operation.token_source(tile) } -> std::same_as<TokenSource>;
  { operation.template gatherer<kInputSide>(tile, nullptr) } -> SideLoads;
  operation.prefetch_output_maps(tile);
  operation.store_chunk(tile, number, number, source);
};

struct OperationDefaults {
  /// Token tiles are not all alike (ragged_schedule.hpp). Such tasks have no reductions.
  static constexpr bool kIsRagged = false;
  static constexpr bool kGathers = false;
  /// Without layers there is one stage, with no bias, gate or activation.
  static constexpr bool kHasLayers = true;
  static constexpr bool kClamps = false;  ///< Its epilogue obeys a GateClamp.
  /// The count of tickets is known only once earlier kernels have ended; see count_tickets().
  static constexpr bool kCountsOnDevice = false;
  static constexpr Scope kScope = Scope::kGpu;  ///< Of the flags that it awaits.
  static constexpr int kHelperRegisters = 40;
  /// Of the first task's weights. It keeps DRAM busy for about 2 us.
  static constexpr int kPrefetchKib = 48;
  /// The next ticket is asked for this many slots before a task's end, to hide the draw.
  static constexpr int kSlotsAhead = 2;

  TILEPIPE_DEVICE void prefetch_load_maps(const Block&) const {}
  TILEPIPE_DEVICE ptx::Box weight_box(const Tile&, const CUtensorMap* map, int inner,
                                      int outer) const {
    return {map, inner, outer};
  }
  TILEPIPE_DEVICE bool gathers(const Task&) const { return false; }
  template <Loader kSide>
  TILEPIPE_DEVICE NoLoads gatherer(const Tile&, const TokenScales*) const {
    return {};
  }

  /// Runs in the input loader before its first task. False if the call has been given up.
  TILEPIPE_DEVICE bool join_peers() { return true; }
  TILEPIPE_DEVICE bool has_peers() const { return false; }
  TILEPIPE_DEVICE std::uint32_t peer_epoch() const { return 0; }
  /// The flags by which a peer publishes the tile's input, or null for those of this launch.
  TILEPIPE_DEVICE std::uint32_t* peer_flags(const Tile&) const { return nullptr; }
  TILEPIPE_DEVICE FlagRange flags_under(const Tile& tile, int k_begin, int k_end) const {
    return input_flags(tile.block.schedule(), tile.work, k_begin, k_end);
  }
  TILEPIPE_DEVICE int blocks_before(const Tile& tile, int flag) const {
    return blocks_before_flag(tile.block.schedule(), tile.work, flag);
  }
  TILEPIPE_DEVICE Deadline deadline(const Block& block, std::uint32_t epoch) const {
    return block.parameters.deadline(epoch);
  }
  TILEPIPE_DEVICE void report_peer(const Tile&, std::uint32_t* /*flags*/, int /*flag*/) const {}

  /// The math warps run stages of other kinds before and after all GEMMs, when no accumulators are
  /// live. This returns the first assignment that it leaves.
  template <KernelConfig>
  TILEPIPE_DEVICE Assignment run_first_stages(const Block&, TaskQueue& queue, auto /*element*/,
                                              int /*warp*/) const {
    return queue.take_as_warp();
  }
  /// True if it has taken `next` and all after it.
  TILEPIPE_DEVICE bool run_last_stages(const Block&, TaskQueue&, const Assignment& /*next*/,
                                       auto /*element*/, int /*warp*/) const {
    return false;
  }
  /// Calls `store(scales, first_column)` for each reader of a quantised column.
  TILEPIPE_DEVICE void for_each_reader(const Tile&, int /*column*/, const TokenScales& own,
                                       auto store) const {
    store(own, 0);
  }
  /// Before a tile's first store, until it has once returned true.
  TILEPIPE_DEVICE bool await_turn(const Tile&) const { return true; }
  /// `flag` is the tile's in this launch, or -1.
  TILEPIPE_DEVICE void publish_tile(const Tile& tile, int flag, std::uint32_t epoch) const {
    if (flag < 0) return;
    ptx::wait_until_stores_are_done();
    ptx::fence_global_for_tma();
    publish(tile.block.parameters.signals.flags[flag], epoch);
  }
};

/// One main loop: the loads beside its operands, the loop itself, and its share of the epilogue.
/// multiply() adds the product to the accumulators, and releases its slots.
template <typename T>
concept WeightFormat = requires(const T format, const WarpTile& tile, const Product& product,
                                RingReader& ring, ptx::Accumulators& acc) {
  T(typename T::template Operands<1>{});
  { T::serves(DType{}) } -> std::same_as<bool>;
  { format.element().unpack(0U) } -> std::same_as<float2>;
  { format.weight_scale_loads(tile) } -> SideLoads;
  format.template multiply<KernelConfig{}>(tile, product, ring, acc);
};

template <MainLoop kMainLoop>
struct FormatDefaults {
  static constexpr MainLoop kLoop = kMainLoop;
  static constexpr int kAccumulators = traits(kLoop).max_tile_width / 2;  ///< Of each thread.
  /// For each thread of the first warpgroup, without probes and with them.
  static constexpr int kHelperRegisters = 40;
  static constexpr int kInstrumentedHelperRegisters = 40;
  static constexpr bool kStaggers = true;  ///< It obeys StagePlan::stagger_slots.
  /// The loop obeys Product::keep, so the accumulators need not start as zeros.
  static constexpr bool kOverwrites = false;
  /// Each activation has its own copy of the stores, and a chunk leaves as soon as it is activated.
  static constexpr bool kFusesEpilogue = false;
  /// The loop leaves room to set up the epilogue before it, which hides the loads of the bias.
  static constexpr bool kHasSpareRegisters = true;
  static constexpr bool kWarmsUp = false;  ///< See warm_up_task().
  static constexpr int kPartialFlip = 0;   ///< See SplitK.

  /// The weight loader calls these two for each task.
  TILEPIPE_DEVICE void prefetch_scales(const Tile&) const {}
  TILEPIPE_DEVICE NoLoads weight_scale_loads(const Tile&) const { return {}; }
  /// These two are for activations that are quantised.
  TILEPIPE_DEVICE const TokenScales* token_scales(int /*stage*/) const { return nullptr; }
  TILEPIPE_DEVICE NoLoads token_scale_loads(const Tile&) const { return {}; }
  /// Scales that apply to the finished accumulators, ahead of the bias.
  TILEPIPE_DEVICE bool has_output_scales(const WarpTile&) const { return false; }
  TILEPIPE_DEVICE void prefetch_output_scales(const WarpTile&) const {}
  TILEPIPE_DEVICE void apply_output_scales(const WarpTile&, ptx::Accumulators&) const {}
};

/// Something added to a tile's product. It follows the K blocks through the ring, so the input
/// loader, the weight loader and the math warps must all agree on its slots.
template <typename T>
concept Reduction = requires(const Tile& tile) {
  { T::slots(tile) } -> std::same_as<int>;
  { T::slot_bytes(tile) } -> std::same_as<int>;
};

}  // namespace tilepipe::kernels::hopper
