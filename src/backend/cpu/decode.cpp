// The decode kernel's schedule on threads.
#include <algorithm>
#include <bit>
#include <chrono>
#include <limits>
#include <thread>
#include <utility>

#include "backend/cpu/backend.hpp"
#include "backend/cpu/router.hpp"
#include "backend/cpu/rows.hpp"
#include "backend/cpu/widen.hpp"
#include "backend/cpu/workers.hpp"
#include "core/activation.hpp"
#include "core/number_format.hpp"
#include "core/view.hpp"
#include "plan/adaptive_tickets.hpp"

namespace tilepipe::cpu {
namespace {

/// The arithmetic of one tile. Its accumulators have the gate's columns, if any, then the others.
class DecodeTile {
 public:
  DecodeTile(const DecodeLaunch& request, const ActiveExperts& active, const Task& work)
      : dtype_(request.dtype),
        experts_(request.experts.get()),
        active_(active),
        slot_(work.weight),
        stage_(request.stages[work.stage]),
        tiling_(request.schedule.stages[work.stage]),
        tile_(work.column_tile),
        first_column_(tile_ * tiling_.tile_columns),
        columns_(std::min(tiling_.tile_columns, tiling_.outputs - first_column_)),
        up_start_(stage_.layer.gate ? columns_ : 0),
        accumulators_(Floats::Zero(work.rows, up_start_ + columns_)) {}

  void multiply_step(const StepPlace& place) {
    const int first = place.column;
    const int depth = std::min(tiling_.step_columns(), tiling_.inputs - first);
    if (depth <= 0) return;
    const Layer layer = layer_in(place.slot);
    const ConstMatrix input = moved_to(place.input_slot, stage_.stream.input);
    inputs_.resize(accumulators_.rows(), depth);
    weights_.resize(accumulators_.cols(), depth);
    widen(dtype_, input, {0, first, static_cast<int>(inputs_.rows()), depth}, inputs_.data());
    const Window window{first_column_, first, columns_, depth};
    if (layer.gate)
      widen_weight(dtype_, *layer.gate, layer.gate_scales, true, window, weights_.data());
    widen_weight(dtype_, layer.weight, layer.scales, true, window, &weights_(up_start_, 0));
    // Eigen's blocked product adds in an order that depends on the tile's shape. This one does not.
    const Floats product = inputs_.lazyProduct(weights_.transpose());
    for (int token = 0; token < product.rows(); ++token) {
      if (stage_.stacking != Stacking::kInputs || has_chosen(token, place.slot))
        accumulators_.row(token) += product.row(token);
    }
  }

  /// Replaces the product with its sum over the devices.
  void add_up(const PeerSums& peers, bool is_poisoned, const MissReport& report) {
    const PeerSum sum(peers, stage_.peer_sum);
    is_poisoned |= sum.is_lost();
    const Eigen::Index last = accumulators_.rows() - 1;
    const auto for_each_pair = [&](const auto& visit) {
      for (int token = 0; token <= last; token += 2) {
        for (int i = 0; i < columns_; ++i) {
          visit(token / 2 * tiling_.outputs + first_column_ + i, i, accumulators_(token, i),
                accumulators_(std::min<Eigen::Index>(token + 1, last), i));
        }
      }
    };
    std::vector<std::uint64_t> words;
    for_each_pair([&](int place, int i, float first, float second) {
      const float bias = is_poisoned ? NAN : value_at(as_row(peers.biases[stage_.peer_sum]), 0, i);
      words.push_back(sum.send(place, {first + bias, second + bias}));
    });
    if (peers.inboxes[peers.device] == nullptr) return;
    const int pairs = static_cast<int>(last / 2 + 1);
    for (int i = 0; i < columns_; ++i) {
      sum.receive({&words[i], columns_, first_column_ + i, tiling_.outputs, pairs},
                  [&](std::uint32_t epoch) { report((first_column_ + i) / kLinkColumns, epoch); });
    }
    auto word = words.begin();
    for_each_pair([&](int /*place*/, int /*i*/, float& first, float& second) {
      const auto total = std::bit_cast<PeerSum::Pair>(*word++);
      second = total.second;
      first = total.first;
    });
  }

  void store(int token, bool is_poisoned) const {
    const AddNorm& stream = stage_.stream;
    std::vector<float> values(columns_, std::numeric_limits<float>::quiet_NaN());
    if (!is_poisoned) {
      const Layer layer = layer_in(slot_);
      const float factor = inverse_rms(token);
      const float share = share_of(token);
      for (int i = 0; i < columns_; ++i) {
        values[i] = (share == 0 ? 0 : share * output_at(layer, token, i, factor)) +
                    value_at(stream.residual, token, i);
      }
    }
    if (stage_.gives_logits) {
      std::ranges::copy(values, static_cast<float*>(stream.out.data) +
                                    token * stream.out.row_stride / 2 + first_column_);
      return;
    }
    store_token_row(values, dtype_, moved_to(slot_, stream.out), {}, token, first_column_);
    if (stage_.own_norm.squares == nullptr) return;
    float squares = 0;
    for (int i = 0; i < columns_; ++i) {
      squares += values[i] * values[i];
      values[i] *= value_at(as_row(stream.norm.weight), 0, i) + stream.norm.offset;
    }
    store_token_row(values, dtype_, stream.normed, {}, token, first_column_);
    squares_of(stage_.own_norm, token, tile_) = squares;
  }

 private:
  /// The hidden values of each slot follow those of the one before.
  template <typename View>
  static View moved_to(int slot, View view) {
    using Element =
        std::conditional_t<std::is_same_v<View, Matrix>, std::uint16_t, const std::uint16_t>;
    view.data = static_cast<Element*>(view.data) + slot * view.rows * view.row_stride;
    return view;
  }

  [[nodiscard]] Layer layer_in(int slot) const {
    if (stage_.stacking == Stacking::kNone || active_.count == 0) return stage_.layer;
    return experts_->operands.layer_of(active_.ids[slot], stage_.stacking == Stacking::kInputs);
  }

  [[nodiscard]] bool has_chosen(int token, int slot) const {
    const Experts& experts = experts_->operands;
    for (int choice = 0; choice < experts.top_k(); ++choice) {
      if (experts.choices.expert(token, choice, experts.count) == active_.ids[slot]) return true;
    }
    return false;
  }

  [[nodiscard]] float share_of(int token) const {
    if (stage_.has_shared_gate)
      return sigmoid(experts_->shared_gate.data[token * experts_->shared_gate.stride]);
    if (stage_.stacking != Stacking::kOutputs) return 1;
    const Experts& experts = experts_->operands;
    const auto widen = [&](std::uint16_t bits) { return to_float(dtype_, bits); };
    float share = 0;
    for (int choice = 0; choice < experts.top_k(); ++choice) {
      if (experts.choices.expert(token, choice, experts.count) == active_.ids[slot_])
        share += experts.choices.weight(token, choice, widen);
    }
    return share;
  }

  static float& squares_of(const DeferredNorm& norm, int token, int tile) {
    return norm.squares[(token / 2 * norm.tiles + tile) * 2 + token % 2];
  }

  [[nodiscard]] float inverse_rms(int token) const {
    const DeferredNorm& norm = stage_.input_norm;
    if (norm.squares == nullptr) return 1;
    float total = 0;
    for (int tile = 0; tile < norm.tiles; ++tile) total += squares_of(norm, token, tile);
    return 1 / std::sqrt(total / static_cast<float>(tiling_.inputs) + norm.eps);
  }

  /// Zero for a view with no data.
  [[nodiscard]] float value_at(const ConstMatrix& view, int row, int in_tile) const {
    return view.data == nullptr ? 0
                                : to_float(dtype_, *element(view, row, first_column_ + in_tile));
  }

  [[nodiscard]] float output_at(const Layer& layer, int token, int i, float factor) const {
    const auto linear = [&](int start, const std::optional<ConstVector>& bias) {
      return accumulators_(token, start + i) * factor +
             value_at(as_row(bias.value_or(ConstVector{})), 0, i);
    };
    float up = linear(up_start_, layer.bias);
    if (!layer.gate) return activate(layer.activation, up);
    float gate = linear(0, layer.gate_bias);
    ClampSteps{layer.clamp}.apply(gate, up);
    return activate(layer.activation, gate) * up;
  }

  DType dtype_;
  const DecodeExperts* experts_;
  const ActiveExperts& active_;
  int slot_;
  const DecodeStage& stage_;
  const DecodeStageSchedule& tiling_;
  int tile_;
  int first_column_;
  int columns_;
  int up_start_;
  Floats accumulators_;
  Floats inputs_;
  Floats weights_;
};

/// Plays one cluster: its blocks multiply in turn, and then store in turn.
class DecodeWorker {
 public:
  DecodeWorker(const DecodeLaunch& request, const SignalSlot& slot, int thread)
      : request_(request),
        schedule_(request.schedule),
        slot_(slot),
        probe_(request.probe.value_or(Probe{})),
        thread_(thread) {}

  void run(AdaptiveTickets tickets) {
    const std::uint64_t start_ns = now_ns();
    for (int ticket = tickets.next(); ticket != kNoTicket; ticket = tickets.next()) {
      epoch_ = tickets.epoch();
      record_ = {};
      record_.worker = thread_;
      record_.worker_start_ns = start_ns;
      record_.drawn_ns = record_.taken_ns = now_ns();
      run_ticket(ticket);
      record_.stored_ns = record_.published_ns = now_ns();
      if (probe_.records == nullptr) continue;
      std::fill_n(probe_.records + std::ptrdiff_t{ticket} * schedule_.cluster_size,
                  schedule_.cluster_size, record_);
    }
  }

 private:
  [[nodiscard]] Task task_of(int ticket, int rank) const {
    return task(schedule_, active_.count, ticket, rank);
  }

  void find_experts(int ticket) {
    await_columns(task_of(ticket, 0), schedule_.choosing_stage, INT_MAX);
    const Experts& experts = request_.experts->operands;
    // A choice that missed its input has NaN weights, but a map may leave all of them out.
    is_poisoned_ |= observe(slot_.header->abandoned) == epoch_;
    // After a miss the choices may still be being written. All tiles are NaN then anyway.
    if (!is_poisoned_) active_ = find_active(experts.choices, experts.count);
    knows_experts_ = true;
  }

  /// A flag that no launch wrote would look published once the epoch has wrapped. After a miss the
  /// slot may not be empty, and its readers must miss too.
  void skip(int ticket) {
    for (int rank = 0; rank < schedule_.cluster_size && !is_poisoned_; ++rank) {
      const int flag = published_flag(schedule_, task_of(ticket, rank));
      if (flag >= 0) publish(slot_.flags[flag], epoch_);
    }
  }

  void run_ticket(int ticket) {
    if (ticket >= schedule_.first_expert_ticket && !knows_experts_) find_experts(ticket);
    const Task first = task_of(ticket, 0);
    if (!first.has_tile) return skip(ticket);
    const DecodeStageSchedule& stage = schedule_.stages[first.stage];
    await_columns(first, stage.second_source, INT_MAX);
    std::optional<DecodeTile> tile;
    if (first.kind == StageKind::kGemm) multiply(tile.emplace(request_, active_, first), ticket);
    await_columns(first, stage.source, INT_MAX);
    if (tile && request_.stages[first.stage].peer_sum >= 0) add_up(*tile, first);
    record_.multiplied_ns = record_.reduced_ns = now_ns();
    if (probe_.delays(first.stage, ticket))
      std::this_thread::sleep_for(std::chrono::nanoseconds(probe_.delay_ns));

    for (int rank = 0; rank < schedule_.cluster_size; ++rank) {
      const Task work = task_of(ticket, rank);
      if (!work.is_finisher) continue;
      if (tile) {
        for (int token = 0; token < schedule_.tokens; ++token) {
          if (token / 2 % schedule_.cluster_size == rank) tile->store(token, is_poisoned_);
        }
      } else if (request_.stages[work.stage].chooses) {
        choose_experts(request_.experts->choice, work.row_tile, is_poisoned_);
      } else {
        add_norm(request_.dtype, request_.stages[work.stage].stream, work.row_tile, is_poisoned_);
      }
      const int flag = published_flag(schedule_, work);
      if (flag >= 0 && ticket != probe_.dropped_ticket) publish(slot_.flags[flag], epoch_);
    }
  }

  void add_up(DecodeTile& tile, const Task& work) const {
    const PeerSums& peers = *request_.peers;
    tile.add_up(peers, is_poisoned_, [&](int block, std::uint32_t epoch) {
      const auto lock = lock_miss_records();
      record_link_miss(*request_.miss_record, peers.device, work, block, epoch, 0);
    });
    const auto lock = lock_miss_records();
    end_parts(peers, schedule_.owners, *request_.miss_record);
  }

  void multiply(DecodeTile& tile, int ticket) {
    for (int rank = 0; rank < schedule_.cluster_size; ++rank) {
      const Task work = task_of(ticket, rank);
      const DecodeStageSchedule& stage = schedule_.stages[work.stage];
      for (int step = 0; step < work.k_end; ++step) {
        await_columns(work, stage.source, step_end(schedule_, work, step));
        if (is_poisoned_) return;
        if (record_.first_data_ns == 0) record_.first_data_ns = now_ns();
        tile.multiply_step(step_place(schedule_, work, step));
      }
    }
  }

  /// Until the first `columns` of that stage's output are there.
  void await_columns(const Task& work, int source, int columns) {
    if (source < 0 || probe_.skip_waits) return;
    const auto report = [&](int flag, std::uint32_t seen) {
      record_miss(*request_.miss_record, schedule_, work, flag, epoch_, seen);
    };
    const Deadline deadline{timeout_ns(request_.execution), &slot_.header->abandoned, epoch_};
    const FlagRange flags = flags_of(schedule_, active_.count, source);
    if (std::exchange(source_, source) != source) published_ = flags.begin;
    for (; !is_poisoned_ && published_ < flags.end &&
           columns_before(schedule_.stages[source], published_) < columns;
         ++published_) {
      is_poisoned_ = !await_flags(deadline, slot_.flags, {published_, published_ + 1}, epoch_,
                                  report, record_);
    }
  }

  const DecodeLaunch& request_;
  const DecodeSchedule& schedule_;
  const SignalSlot& slot_;
  Probe probe_;
  int thread_;
  std::uint32_t epoch_ = 0;
  int source_ = -1;  ///< The stage whose flags it has seen up to `published_`.
  int published_ = 0;
  bool knows_experts_ = false;
  ActiveExperts active_ = {};
  /// Once an input has missed its deadline, every tile is stored as NaN.
  bool is_poisoned_ = false;
  TaskRecord record_ = {};
};

}  // namespace

void launch_decode(const DecodeLaunch& request) {
  const TicketRules rules =
      adaptive_rules(request.execution.options.scheduler, resident_threads(request),
                     request.ticket_count(), request.flag_count());
  run_workers(request, rules, request.flag_count(),
              [&](int thread, const SignalSlot& slot, const TicketSource& tickets) {
                DecodeWorker(request, slot, thread).run(AdaptiveTickets(tickets));
              });
}

}  // namespace tilepipe::cpu
