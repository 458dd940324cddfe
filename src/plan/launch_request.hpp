#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/router.hpp"
#include "plan/bound_chain.hpp"
#include "plan/decode_experts.hpp"
#include "plan/missed_deadline.hpp"
#include "plan/norm_schedule.hpp"
#include "plan/peer_sums.hpp"
#include "plan/probe.hpp"
#include "plan/ragged_schedule.hpp"

namespace tilepipe {

struct ExpertLaunch {
  Experts operands;
  ExpertSchedule schedule;
};

struct GroupLaunch {
  std::vector<Chain> chains;
  GroupSchedule schedule;
};

/// What every launch of a kernel that draws tickets has.
struct Launch {
  Execution execution = {};
  std::optional<Probe> probe = std::nullopt;
  std::optional<int> workers = std::nullopt;  ///< Thread blocks or threads to start.
  /// Pretends that the previous launch had this epoch.
  std::optional<std::uint32_t> epoch = std::nullopt;
  MissedDeadline* miss_record = nullptr;
  bool is_captured = false;
};

/// What the stages of a decode launch need beside their own operands, if any is for experts.
struct DecodeExperts {
  Experts operands;
  ExpertChoice choice = {};
  Logits shared_gate = {};
};

/// One launch of the decode kernel, or the same on the CPU.
struct DecodeLaunch : Launch {
  std::string_view operation;
  DType dtype = DType::kBFloat16;
  std::vector<DecodeStage> stages = {};
  DecodeSchedule schedule = {};
  std::unique_ptr<DecodeExperts> experts = nullptr;
  std::unique_ptr<PeerSums> peers = nullptr;

  [[nodiscard]] int ticket_count() const { return schedule.ticket_count; }
  [[nodiscard]] int flag_count() const { return schedule.flag_count; }
  [[nodiscard]] bool has_four_bits() const {
    return std::ranges::any_of(stages, [](const DecodeStage& stage) {
      return stage.layer.main_loop() == MainLoop::k4Bit;
    });
  }
};

/// One launch of consecutive layers, as the other back ends receive it.
struct LaunchRequest : Launch {
  BoundChain bound;
  Schedule schedule;
  /// With experts, `bound` has the first one's layers and the sorted rows as their outputs.
  std::unique_ptr<ExpertLaunch> experts = nullptr;
  std::unique_ptr<GroupLaunch> groups = nullptr;
  NormSchedule norm = {};

  [[nodiscard]] int ticket_count() const { return norm.ticket_count + schedule.ticket_count; }
  [[nodiscard]] int flag_count() const { return schedule.flag_count + norm.task_count; }

  [[nodiscard]] bool ends_chain() const {
    return schedule.first_layer + schedule.stage_count == bound.chain.layer_count;
  }
};

}  // namespace tilepipe
