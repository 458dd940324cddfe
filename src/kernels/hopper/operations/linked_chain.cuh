// A chain of any length, whose gate may have a clamp and whose stages may exchange tiles with other
// devices (plan/links.hpp).
#pragma once

#include "kernels/hopper/operations/chain.cuh"

namespace tilepipe::kernels::hopper {

class LinkedChainOperation : public ChainOperation {
 public:
  using Operands = LinkedOperands;
  static constexpr OperationKind kKind = OperationKind::kLinkedChain;
  static constexpr int kStages = kMaxLayers;
  static constexpr Scope kScope = Scope::kSystem;
  static constexpr bool kClamps = true;

  TILEPIPE_DEVICE explicit LinkedChainOperation(const Operands& operands)
      : ChainOperation(operands.maps), links_(operands.links) {}

  TILEPIPE_DEVICE bool join_peers() {
    if (!has_peers()) return true;
    // Earlier launches wrote both. If this one gives up meanwhile, its waits see that.
    epoch_ = ptx::uniform(__ldcg(&links_.header->epoch));
    return ptx::uniform(__ldcg(&links_.header->abandoned)) != epoch_;
  }
  TILEPIPE_DEVICE bool has_peers() const { return links_.header != nullptr; }
  TILEPIPE_DEVICE std::uint32_t peer_epoch() const { return epoch_; }
  TILEPIPE_DEVICE std::uint32_t* peer_flags(const Tile& tile) const {
    return stage(tile).has_inlet ? stage(tile).input_flags.row(tile.work.row_tile) : nullptr;
  }
  TILEPIPE_DEVICE FlagRange flags_under(const Tile& tile, int k_begin, int k_end) const {
    if (follows_row_pass(tile) || !stage(tile).has_inlet)
      return ChainOperation::flags_under(tile, k_begin, k_end);
    if (peer_flags(tile) == nullptr || tile.work.rows == 0) return {0, 0};
    const int step = flags_per_block(tile);
    return {k_begin * step, smaller(k_end * step, stage(tile).input_flag_count)};
  }
  TILEPIPE_DEVICE int blocks_before(const Tile& tile, int flag) const {
    return stage(tile).has_inlet ? flag / flags_per_block(tile)
                                 : ChainOperation::blocks_before(tile, flag);
  }
  /// All launches of a parallel call give up together.
  TILEPIPE_DEVICE Deadline deadline(const Block& block, std::uint32_t epoch) const {
    if (!has_peers()) return ChainOperation::deadline(block, epoch);
    return {block.parameters.timeout_ns, &links_.header->abandoned, epoch_};
  }
  TILEPIPE_DEVICE void report_peer(const Tile& tile, std::uint32_t* flags, int flag) const {
    record_link_miss(*tile.block.parameters.missed_deadline, links_.device, tile.work, flag, epoch_,
                     observe<kScope>(flags[flag]));
  }

  TILEPIPE_DEVICE const CUtensorMap& await_addend(const Tile& tile, int addend, auto await) const {
    const LinkFlags& peer = links_.addend_flags[addend];
    if (has_peers() && tile.work.has_tile && peer.first != nullptr) {
      FlagRange flags = link_blocks(tile.block.schedule(), tile.work);
      await(flags, flags.end, peer.row(tile.work.row_tile));
    }
    return has_peers() ? links_.addend_maps[addend]
                       : ChainOperation::await_addend(tile, addend, await);
  }

  TILEPIPE_DEVICE void for_each_reader(const Tile& tile, int column, const TokenScales& own,
                                       auto store) const {
    for_each_outlet(tile, [&](const LinkedOutlet& outlet, int) {
      const int first = outlet.first_block * kLinkColumns;
      if (column >= first && column < first + outlet.block_count * kLinkColumns)
        store(outlet.scales, first);
    });
    if (!has_outlets(tile)) store(own, 0);
  }

  TILEPIPE_DEVICE void prefetch_output_maps(const Tile& tile) const {
    if (!has_outlets(tile)) ChainOperation::prefetch_output_maps(tile);
  }
  TILEPIPE_DEVICE bool await_turn(const Tile& tile) const {
    if (stage(tile).turn_ns == 0) return false;
    const auto start_ns = static_cast<std::uint32_t>(now_ns());
    while (static_cast<std::uint32_t>(now_ns()) - start_ns < blockIdx.x * stage(tile).turn_ns)
      __nanosleep(100);
    return true;
  }
  /// Starts one store to each of the stage's outlets that takes the chunk.
  TILEPIPE_DEVICE void store_chunk(const Tile& tile, int warpgroup, int chunk,
                                   std::uint32_t source) const {
    if (!has_outlets(tile)) return ChainOperation::store_chunk(tile, warpgroup, chunk, source);
    for_each_outlet(tile, [&](const LinkedOutlet& outlet, int index) {
      ptx::Box box = tile.chunk_box(links_.outlet_maps[index], warpgroup, chunk);
      box.inner -= outlet.first_block * kLinkColumns;
      if (box.inner >= 0 && box.inner < outlet.block_count * kLinkColumns)
        ptx::store_box(box, source);
    });
  }

  /// One system fence serves all of the tile's flags: it costs microseconds over a link.
  TILEPIPE_DEVICE void publish_tile(const Tile& tile, int own_flag, std::uint32_t own_epoch) const {
    if (!tile.work.is_finisher || !has_outlets(tile))
      return ChainOperation::publish_tile(tile, own_flag, own_epoch);
    if (!stage(tile).has_outlet_flags) return;
    const std::uint32_t epoch = __ldcg(&links_.header->epoch);
    if (tile.block.omission() != Omission::kWaitAndFences) {
      ptx::wait_until_stores_are_done();
      ptx::fence_global_for_tma();
    }
    if (tile.block.omission() == Omission::kNothing) fence_before_marks<kScope>();
    for_each_outlet(tile, [&](const LinkedOutlet& outlet, int) {
      const FlagRange blocks =
          outlet_blocks(tile.block.schedule(), tile.work, outlet.first_block, outlet.block_count);
      if (outlet.flags.first == nullptr) return;
#pragma unroll 1
      for (int flag = blocks.begin; flag < blocks.end; ++flag)
        mark<kScope>(outlet.flags.row(tile.work.row_tile)[flag], epoch);
    });
  }

 private:
  static TILEPIPE_DEVICE int flags_per_block(const Tile& tile) {
    return tile.block.config.block_k / kLinkColumns;
  }
  TILEPIPE_DEVICE const LinkedStage& stage(const Tile& tile) const {
    return links_.stages[tile.work.stage];
  }
  TILEPIPE_DEVICE bool has_outlets(const Tile& tile) const {
    return stage(tile).first_outlet < stage(tile).end_outlet;
  }
  TILEPIPE_DEVICE void for_each_outlet(const Tile& tile, auto visit) const {
#pragma unroll 1
    for (int index = stage(tile).first_outlet; index < stage(tile).end_outlet; ++index)
      visit(links_.outlets[index], index);
  }

  const LinkParameters& links_;
  std::uint32_t epoch_ = 0;
};
static_assert(Operation<LinkedChainOperation>);

}  // namespace tilepipe::kernels::hopper
