#include "parallel/team.hpp"

#include <algorithm>
#include <random>
#include <thread>

#include "core/arena.hpp"
#include "cpu/shared_memory.hpp"
#include "parallel/device_work.hpp"
#include "parallel/gpu_queues.hpp"
#include "parallel/linked_launch.hpp"
#include "parallel/loan.hpp"
#include "parallel/survey.hpp"

namespace tilepipe {
namespace {

/// CUDA IPC exposes whole blocks of this size, so a shared allocation must fill its own.
constexpr std::size_t kSharedUnitBytes = std::size_t{2} << 20;
constexpr std::size_t kPartBytes = 1024;
static_assert(sizeof(DeviceSignals) <= kPartBytes);

/// What one device's buffers take. Every rank works it out alike, so no offsets are sent.
struct Footprint {
  std::size_t flags = 1;
  std::size_t scratch_bytes = 0;

  [[nodiscard]] std::size_t signal_bytes() const {
    return kPartBytes + round_up(flags * sizeof(std::uint32_t), kPartBytes);
  }
  [[nodiscard]] std::size_t bytes() const {
    return round_up(signal_bytes() + scratch_bytes, kSharedUnitBytes);
  }
};

/// Hands out one device's flags and buffers for one plan.
struct ScratchCursor {
  Arena arena;
  std::uint32_t* flags = nullptr;
  std::size_t used_flags = 0;

  BufferView take(const BufferPlan& buffer, std::int64_t tokens) {
    BufferView view{arena.take_matrix(tokens, buffer.width, buffer.is_fp8 ? 1 : kElementBytes)};
    if (buffer.is_fp8) view.scales = take_token_scales(arena, tokens, buffer.width);
    if (!buffer.has_flags) return view;
    const std::int64_t per_row = ceil_div(buffer.width, kLinkColumns);
    if (flags != nullptr) view.flags = {flags + used_flags, static_cast<int>(per_row)};
    used_flags += per_row * ceil_div(tokens, kTileRows);
    return view;
  }
};

Footprint footprint_of(const Team& team, int device) {
  Footprint most;
  for (const ParallelPlan& plan : team.plans) {
    ScratchCursor cursor{Arena()};
    for (const BufferPlan& buffer : plan.buffers) {
      if (buffer.device != device || buffer.role != BufferPlan::Role::kScratch) continue;
      cursor.take(buffer, team.max_tokens);
    }
    most = {std::max(most.flags, cursor.used_flags),
            std::max(most.scratch_bytes, cursor.arena.bytes_needed())};
  }
  return most;
}

void attach(Member& member, std::shared_ptr<void> memory, const Footprint& footprint) {
  auto* bytes = static_cast<std::byte*>(memory.get());
  member.memory = std::move(memory);
  member.signals = reinterpret_cast<DeviceSignals*>(bytes);
  member.flags = {reinterpret_cast<std::uint32_t*>(bytes + kPartBytes), footprint.flags};
  member.scratch = {bytes + footprint.signal_bytes(), footprint.scratch_bytes};
}

void allocate_scratch(Member& member, const Footprint& footprint) {
  const auto buffer = std::make_shared<Buffer>(member.device, footprint.bytes());
  const std::vector<std::byte> zeros(footprint.signal_bytes());
  buffer->upload(zeros.data(), zeros.size());
  attach(member, {buffer, buffer->data()}, footprint);
}

/// How the other ranks find one rank's memory.
struct Offer {
  gpu::IpcHandle on_gpu;
  cpu::SharedName on_host;  ///< The memory itself on the CPU, and otherwise the count of its loan.
};

/// Maps every other rank's memory. Returns why that failed on some rank, or nothing.
std::string share_scratch(Team& team, Ranks& ranks) {
  Member& own = team.members[team.home];
  const bool is_cpu = own.device.is_cpu();
  cpu::SharedMemory shared;
  Offer offer{};
  std::string failure = ranks.attempt([&] {
    const Footprint footprint = footprint_of(team, team.home);
    if (is_cpu) {
      shared = cpu::create_shared_memory(footprint.bytes());
      attach(own, shared.mapping, footprint);
    } else if constexpr (TILEPIPE_HAS_CUDA) {
      allocate_scratch(own, footprint);
      shared = cpu::create_shared_memory(kLoanCountBytes);
      offer.on_gpu = gpu::export_memory(own.device.gpu, own.memory.get());
    }
    offer.on_host = *shared.name;
  });
  if (!failure.empty()) return failure;
  if (!is_cpu) own.memory = lend(std::move(own.memory), shared.mapping, ranks.size() - 1);
  const std::vector<Offer> offers = ranks.gather(offer);
  return ranks.attempt([&] {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (rank == team.home) continue;
      const Footprint footprint = footprint_of(team, rank);
      if (is_cpu) {
        attach(team.members[rank], cpu::open_shared_memory(offers[rank].on_host, footprint.bytes()),
               footprint);
      } else if constexpr (TILEPIPE_HAS_CUDA) {
        const auto count = cpu::open_shared_memory(offers[rank].on_host, kLoanCountBytes);
        attach(team.members[rank],
               borrow(gpu::import_memory(own.device.gpu, offers[rank].on_gpu), count), footprint);
      }
    }
  });
}

void connect_members(Team& team, Ranks& ranks) {
  const Topology& topology = team.verdict.topology;
  const bool are_linked = team.verdict.has_links && topology.devices > 1;
  if (topology.is_group && are_linked) {
    const std::string failure = share_scratch(team, ranks);
    if (!failure.empty()) throw LinkError(failure);
    return;
  }
  for (const int device : team.own_members()) {
    allocate_scratch(team.members[device], footprint_of(team, device));
  }
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (!are_linked || team.device().is_cpu()) return;
    const std::string failure = ranks.attempt([&] {
      for (const Member& from : team.members) {
        for (const Member& to : team.members)
          gpu::enable_peer_access(from.device.gpu, to.device.gpu);
      }
    });
    if (!failure.empty()) throw LinkError(failure);
  }
}

Member make_member(const Processor& processor, Options options, int devices) {
  const Device device = memory_of(processor);
  if (const auto* part = std::get_if<Partition>(&processor)) {
    options.max_sms = std::min(part->sms(), options.max_sms.value_or(part->sms()));
  } else if (device.is_cpu() && !options.max_sms) {
    options.max_sms = std::max(1, static_cast<int>(std::thread::hardware_concurrency()) / devices);
  }
  return {processor, device, options};
}

std::size_t launch_bytes(const Team& team, int device) {
  const Member& member = team.members[device];
  std::size_t bytes = 0;
  for (const ParallelPlan& plan : team.plans) {
    for (const Step& step : plan.steps) {
      if (step.device != device || step.products.empty()) continue;
      const ChainShape shape = shape_of(plan, step, team.max_tokens);
      bytes = std::max(bytes, step.kind == Step::Kind::kFused
                                  ? linked_workspace_size(shape, has_row_pass(plan, step))
                                  : library_workspace_size(shape, member.device));
    }
  }
  return bytes;
}

Staging make_staging(const Team& team) {
  Staging staging;
  const auto lay_out = [&](Arena arena) {
    const auto layers = team.shape.layers();
    staging.x = arena.take_matrix(team.max_tokens, layers.front().inputs);
    staging.residual = arena.take_matrix(team.max_tokens, layers.back().outputs);
    staging.out = arena.take_matrix(team.max_tokens, layers.back().outputs);
    return arena.bytes_needed();
  };
  staging.memory = Buffer(team.device(), lay_out(Arena()));
  lay_out(Arena(staging.memory.data()));
  return staging;
}

}  // namespace

std::vector<int> Team::own_members() const {
  std::vector<int> own;
  for (int device = 0; device < std::ssize(members); ++device) {
    if (members[device].processor) own.push_back(device);
  }
  return own;
}

ParallelBlock::State::State(std::string_view name, std::shared_ptr<Team> devices)
    : operation(name), team(std::move(devices)) {}

ParallelBlock::State::~State() {
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (team->queues) wait_for_calls(*team->queues);
  }
}

std::shared_ptr<Team> make_team(const Chain& chain, const ParallelSetup& setup,
                                const BuildOverrides& overrides, const Verdict& verdict,
                                Ranks& ranks) {
  free_returned_loans();
  const auto team = std::make_shared<Team>();
  team->dtype = chain.dtype;
  for (const Layer& layer : chain.layers()) {
    team->shape.layer_storage[team->shape.layer_count++] = {.inputs = layer.weight.columns,
                                                            .outputs = layer.weight.rows,
                                                            .gated = layer.gate.has_value(),
                                                            .activation = layer.activation};
  }
  team->shape = with_precision(team->shape, chain.layers().front().precision());
  team->max_tokens = setup.max_tokens;
  team->identity = ranks.gather(std::random_device()()).front();
  team->verdict = verdict;
  team->overrides = overrides;
  for (const Strategy strategy : verdict.strategies) {
    team->plans.push_back(make_parallel_plan(team->shape, verdict.topology, strategy));
  }

  const std::vector<Processor> own = own_devices(setup);
  team->devices_asked_for = static_cast<int>(own.size());
  team->home = verdict.topology.is_group ? ranks.rank() : 0;
  team->members.resize(verdict.topology.devices);
  for (int i = 0; i < std::min(team->devices_asked_for, verdict.topology.devices); ++i) {
    Member& member = team->members[team->home + i];
    member = make_member(own[i], setup.options, verdict.topology.devices);
    member.launch_workspace = Buffer(member.device, launch_bytes(*team, team->home + i));
  }
  team->staging = make_staging(*team);
  connect_members(*team, ranks);
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (!team->device().is_cpu()) team->queues = make_gpu_queues(*team);
  }
  return team;
}

std::vector<BufferView> scratch_of(const Team& team, const ParallelPlan& plan) {
  std::vector<ScratchCursor> cursors;
  for (const Member& member : team.members) {
    cursors.push_back({Arena(member.scratch.data()), member.flags.data()});
  }
  std::vector<BufferView> views;
  for (const BufferPlan& buffer : plan.buffers) {
    const bool is_scratch = buffer.role == BufferPlan::Role::kScratch;
    views.push_back(is_scratch ? cursors[buffer.device].take(buffer, team.max_tokens)
                               : BufferView{});
  }
  return views;
}

}  // namespace tilepipe
