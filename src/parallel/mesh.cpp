#include "parallel/mesh.hpp"

#include <algorithm>
#include <random>

#include "core/arena.hpp"
#include "parallel/call.hpp"
#include "parallel/ipc_memory.hpp"
#include "parallel/survey.hpp"

namespace tilepipe {
namespace {

constexpr std::size_t kPartBytes = 1024;
static_assert(sizeof(DeviceSignals) <= kPartBytes);

/// What one device's buffers take. Every rank works it out alike, so no offsets are sent.
struct Footprint {
  std::size_t flags = 1;
  std::size_t scratch_bytes = 0;
  std::size_t inbox_words = 0;

  [[nodiscard]] std::size_t inbox_offset() const {
    return kPartBytes + round_up(flags * sizeof(std::uint32_t), kPartBytes);
  }
  [[nodiscard]] std::size_t signal_bytes() const {
    return inbox_offset() + round_up(inbox_words * sizeof(std::uint64_t), kPartBytes);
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

void for_each_plan(const Mesh& mesh, const auto& visit) {
  for (const ParallelPlan& plan : mesh.plans) {
    visit(plan, mesh.max_tokens);
    if (plan.for_few_tokens)
      visit(*plan.for_few_tokens, std::min(mesh.max_tokens, most_summed_tokens(plan)));
  }
}

Footprint footprint_of(const Mesh& mesh, int device) {
  Footprint most;
  for_each_plan(mesh, [&](const ParallelPlan& plan, std::int64_t tokens) {
    ScratchCursor cursor{Arena()};
    for (const BufferPlan& buffer : plan.buffers) {
      if (buffer.device != device || buffer.role != BufferPlan::Role::kScratch) continue;
      cursor.take(buffer, mesh.max_tokens);
    }
    most.flags = std::max(most.flags, cursor.used_flags);
    most.scratch_bytes = std::max(most.scratch_bytes, cursor.arena.bytes_needed());
    if (std::ranges::count(plan.steps, Step::Kind::kSummed, &Step::kind) > 0)
      most.inbox_words =
          plan.topology.devices * summed_words(tokens, plan.shape.layers().back().outputs);
  });
  return most;
}

void attach(MeshDevice& member, std::shared_ptr<void> memory, const Footprint& footprint) {
  auto* bytes = static_cast<std::byte*>(memory.get());
  member.memory = std::move(memory);
  member.signals = reinterpret_cast<DeviceSignals*>(bytes);
  member.flags = {reinterpret_cast<std::uint32_t*>(bytes + kPartBytes), footprint.flags};
  member.inbox = {reinterpret_cast<std::uint64_t*>(bytes + footprint.inbox_offset()),
                  footprint.inbox_words};
  member.scratch = {bytes + footprint.signal_bytes(), footprint.scratch_bytes};
}

void share_scratch(Mesh& mesh, Ranks& ranks) {
  std::vector<std::size_t> bytes;
  for (int rank = 0; rank < ranks.size(); ++rank) bytes.push_back(footprint_of(mesh, rank).bytes());
  const std::vector<std::shared_ptr<void>> all =
      share_memory(mesh.device(), ranks, bytes, footprint_of(mesh, mesh.home).signal_bytes());
  for (int rank = 0; rank < ranks.size(); ++rank)
    attach(mesh.devices[rank], all[rank], footprint_of(mesh, rank));
}

void connect_devices(Mesh& mesh, Ranks& ranks) {
  const Topology& topology = mesh.capabilities.topology;
  const bool are_linked = mesh.capabilities.has_links && topology.devices > 1;
  if (topology.is_group && are_linked) return share_scratch(mesh, ranks);
  for (const int device : mesh.local_devices()) {
    const Footprint footprint = footprint_of(mesh, device);
    MeshDevice& member = mesh.devices[device];
    attach(member, allocate_zeroed(member.device, footprint.bytes(), footprint.signal_bytes()),
           footprint);
  }
  if (!are_linked || mesh.device().is_cpu()) return;
  const std::string failure = ranks.attempt([&] {
    for (const MeshDevice& from : mesh.devices) {
      for (const MeshDevice& to : mesh.devices)
        gpu::enable_peer_access(from.device.gpu, to.device.gpu);
    }
  });
  if (!failure.empty()) throw LinkError(failure);
}

std::size_t launch_bytes(const Mesh& mesh, int device) {
  const MeshDevice& member = mesh.devices[device];
  std::size_t bytes = 0;
  for_each_plan(mesh, [&](const ParallelPlan& plan, std::int64_t tokens) {
    for (const Step& step : plan.steps) {
      if (step.device != device || step.products.empty()) continue;
      bytes = std::max(bytes, workspace_size(plan, step, tokens, member.device));
    }
  });
  return bytes;
}

Staging make_staging(const Mesh& mesh) {
  Staging staging;
  const auto lay_out = [&](Arena arena) {
    const auto layers = mesh.shape.layers();
    staging.x = arena.take_matrix(mesh.max_tokens, layers.front().inputs);
    staging.residual = arena.take_matrix(mesh.max_tokens, layers.back().outputs);
    staging.out = arena.take_matrix(mesh.max_tokens, layers.back().outputs);
    return arena.bytes_needed();
  };
  staging.memory = Buffer(mesh.device(), lay_out(Arena()));
  lay_out(Arena(staging.memory.data()));
  return staging;
}

std::unique_ptr<Queues> make_queues(const Mesh& mesh) {
  if (mesh.device().is_cpu()) return cpu::make_queues();
  const Topology& topology = mesh.capabilities.topology;
  QueueSetup setup{.devices = {},
                   .queues_per_device = topology.is_group        ? 0
                                        : topology.shares_memory ? 1
                                                                 : 2,
                   .favours_later = mesh.overrides.favours_consumers};
  for (const MeshDevice& member : mesh.devices) {
    if (member.processor) setup.devices.push_back(*member.processor);
  }
  return gpu::make_queues(setup);
}

}  // namespace

std::vector<int> Mesh::local_devices() const {
  std::vector<int> own;
  for (int device = 0; device < std::ssize(devices); ++device) {
    if (devices[device].processor) own.push_back(device);
  }
  return own;
}

ParallelBlock::State::State(std::string_view name, std::shared_ptr<Mesh> devices)
    : operation(name), mesh(std::move(devices)), number(mesh->blocks++) {}

ParallelBlock::State::~State() {
  mesh->queues->wait();
}

std::shared_ptr<Mesh> make_mesh(const Chain& chain, const ParallelSetup& setup,
                                const BuildOverrides& overrides, const Capabilities& capabilities,
                                Ranks& ranks) {
  free_closed_exports();
  const auto mesh = std::make_shared<Mesh>();
  mesh->dtype = chain.dtype;
  for (const Layer& layer : chain.layers()) {
    mesh->shape.layer_storage[mesh->shape.layer_count++] = {.inputs = layer.weight.columns,
                                                            .outputs = layer.weight.rows,
                                                            .gated = layer.gate.has_value(),
                                                            .activation = layer.activation};
  }
  mesh->shape = with_main_loop(mesh->shape, chain.layers().front().main_loop());
  mesh->max_tokens = setup.max_tokens;
  mesh->identity = ranks.gather(std::random_device()()).front();
  mesh->miss_scope = make_miss_scope(/*is_lasting=*/capabilities.topology.is_group);
  mesh->capabilities = capabilities;
  mesh->overrides = overrides;
  for (const Strategy strategy : capabilities.strategies) {
    mesh->plans.push_back(make_parallel_plan(mesh->shape, capabilities.topology, strategy));
  }

  Options options = setup.options;
  if (!options.timeout_s) options.timeout_s = setup.group ? setup.group->timeout_s : kLongTimeoutS;
  const std::vector<Processor> own = own_devices(setup);
  mesh->devices_asked_for = static_cast<int>(own.size());
  mesh->home = capabilities.topology.is_group ? ranks.rank() : 0;
  mesh->devices.resize(capabilities.topology.devices);
  for (int i = 0; i < std::min(mesh->devices_asked_for, capabilities.topology.devices); ++i) {
    MeshDevice& member = mesh->devices[mesh->home + i];
    member = {own[i], memory_of(own[i]),
              options_on(own[i], options, capabilities.topology.devices)};
    member.launch_workspace = Buffer(member.device, launch_bytes(*mesh, mesh->home + i));
  }
  mesh->staging = make_staging(*mesh);
  connect_devices(*mesh, ranks);
  mesh->queues = make_queues(*mesh);
  return mesh;
}

std::vector<BufferView> scratch_of(const Mesh& mesh, const ParallelPlan& plan) {
  std::vector<ScratchCursor> cursors;
  for (const MeshDevice& member : mesh.devices) {
    cursors.push_back({Arena(member.scratch.data()), member.flags.data()});
  }
  std::vector<BufferView> views;
  for (const BufferPlan& buffer : plan.buffers) {
    const bool is_scratch = buffer.role == BufferPlan::Role::kScratch;
    views.push_back(is_scratch ? cursors[buffer.device].take(buffer, mesh.max_tokens)
                               : BufferView{});
  }
  return views;
}

}  // namespace tilepipe
