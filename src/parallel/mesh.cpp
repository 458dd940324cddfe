#include "parallel/mesh.hpp"

#include <algorithm>
#include <random>
#include <thread>

#include "backend/cpu/shared_memory.hpp"
#include "core/arena.hpp"
#include "parallel/call.hpp"
#include "parallel/ipc_memory.hpp"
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

Footprint footprint_of(const Mesh& mesh, int device) {
  Footprint most;
  for (const ParallelPlan& plan : mesh.plans) {
    ScratchCursor cursor{Arena()};
    for (const BufferPlan& buffer : plan.buffers) {
      if (buffer.device != device || buffer.role != BufferPlan::Role::kScratch) continue;
      cursor.take(buffer, mesh.max_tokens);
    }
    most = {std::max(most.flags, cursor.used_flags),
            std::max(most.scratch_bytes, cursor.arena.bytes_needed())};
  }
  return most;
}

void attach(MeshDevice& member, std::shared_ptr<void> memory, const Footprint& footprint) {
  auto* bytes = static_cast<std::byte*>(memory.get());
  member.memory = std::move(memory);
  member.signals = reinterpret_cast<DeviceSignals*>(bytes);
  member.flags = {reinterpret_cast<std::uint32_t*>(bytes + kPartBytes), footprint.flags};
  member.scratch = {bytes + footprint.signal_bytes(), footprint.scratch_bytes};
}

void allocate_scratch(MeshDevice& member, const Footprint& footprint) {
  const auto buffer = std::make_shared<Buffer>(member.device, footprint.bytes());
  const std::vector<std::byte> zeros(footprint.signal_bytes());
  buffer->upload(zeros.data(), zeros.size());
  attach(member, {buffer, buffer->data()}, footprint);
}

/// How the other ranks find one rank's memory.
struct Offer {
  gpu::IpcHandle on_gpu;
  cpu::SharedName
      on_host;  ///< The memory itself on the CPU, and otherwise the count of its exported.
};

/// Maps every other rank's memory. Returns why that failed on some rank, or nothing.
std::string share_scratch(Mesh& mesh, Ranks& ranks) {
  MeshDevice& own = mesh.devices[mesh.home];
  const bool is_cpu = own.device.is_cpu();
  cpu::SharedMemory shared;
  Offer offer{};
  std::string failure = ranks.attempt([&] {
    const Footprint footprint = footprint_of(mesh, mesh.home);
    if (is_cpu) {
      shared = cpu::create_shared_memory(footprint.bytes());
      attach(own, shared.mapping, footprint);
    } else {
      allocate_scratch(own, footprint);
      shared = cpu::create_shared_memory(kCloseCountBytes);
      offer.on_gpu = gpu::export_memory(own.device.gpu, own.memory.get());
    }
    offer.on_host = *shared.name;
  });
  if (!failure.empty()) return failure;
  if (!is_cpu) own.memory = hold_exported(std::move(own.memory), shared.mapping, ranks.size() - 1);
  const std::vector<Offer> offers = ranks.gather(offer);
  return ranks.attempt([&] {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (rank == mesh.home) continue;
      const Footprint footprint = footprint_of(mesh, rank);
      if (is_cpu) {
        attach(mesh.devices[rank], cpu::open_shared_memory(offers[rank].on_host, footprint.bytes()),
               footprint);
      } else {
        const auto count = cpu::open_shared_memory(offers[rank].on_host, kCloseCountBytes);
        attach(mesh.devices[rank],
               hold_imported(gpu::import_memory(own.device.gpu, offers[rank].on_gpu), count),
               footprint);
      }
    }
  });
}

void connect_devices(Mesh& mesh, Ranks& ranks) {
  const Topology& topology = mesh.capabilities.topology;
  const bool are_linked = mesh.capabilities.has_links && topology.devices > 1;
  if (topology.is_group && are_linked) {
    const std::string failure = share_scratch(mesh, ranks);
    if (!failure.empty()) throw LinkError(failure);
    return;
  }
  for (const int device : mesh.local_devices()) {
    allocate_scratch(mesh.devices[device], footprint_of(mesh, device));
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

MeshDevice make_device(const Processor& processor, Options options, int devices) {
  const Device device = memory_of(processor);
  if (const auto* part = std::get_if<Partition>(&processor)) {
    options.max_sms = std::min(part->sms(), options.max_sms.value_or(part->sms()));
  } else if (device.is_cpu() && !options.max_sms) {
    options.max_sms = std::max(1, static_cast<int>(std::thread::hardware_concurrency()) / devices);
  }
  return {processor, device, options};
}

std::size_t launch_bytes(const Mesh& mesh, int device) {
  const MeshDevice& member = mesh.devices[device];
  std::size_t bytes = 0;
  for (const ParallelPlan& plan : mesh.plans) {
    for (const Step& step : plan.steps) {
      if (step.device != device || step.products.empty()) continue;
      bytes = std::max(bytes, workspace_size(plan, step, mesh.max_tokens, member.device));
    }
  }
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
    member = make_device(own[i], options, capabilities.topology.devices);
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
