// `link`: a producer whose tiles cross a real link, PCIe to the host's memory. The CPU is a second
// observer there, so this also tests the order of tiles and flags.
#include <cstring>
#include <numeric>

#include "backend/cuda/allocation.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/gpus.hpp"
#include "core/number_format.hpp"
#include "core/slice.hpp"
#include "lab.hpp"
#include "measure/random_block.hpp"
#include "measure/reference.hpp"
#include "program/lowering.hpp"
#include "runtime/executor.hpp"
#include "sim/call.hpp"

namespace tilepipe::studies {
namespace {

constexpr std::int64_t kWidth = 8192;
constexpr std::int64_t kMostTokens = 2048;
constexpr std::size_t kValueBytes = kMostTokens * kWidth * kElementBytes;
constexpr std::size_t kFlagBytes = std::size_t{1} << 16;
constexpr int kRowFlags = kWidth / kLinkColumns;
constexpr std::uint16_t kUnwritten = 0xFFFF;

/// A producer's results and their flags, in the memory of their reader.
struct Target {
  void* memory;

  [[nodiscard]] Matrix values(std::int64_t tokens) const { return {memory, tokens, kWidth}; }
  [[nodiscard]] LinkFlags flags() const {
    return {reinterpret_cast<std::uint32_t*>(static_cast<std::byte*>(memory) + kValueBytes),
            kRowFlags};
  }
};

/// One layer of a chain, as one device's launch.
class Stage {
 public:
  Stage(Device device, const Chain& whole, int layer, int sms)
      : execution_{.device = device, .options = {.kernel = Kernel::kHopper, .max_sms = sms}},
        chain_{.operation = "study", .layer_storage = {whole.layers()[layer]}, .layer_count = 1},
        header_(device, sizeof(LinkHeader)),
        workspace_(device, kMaxPartialBytes + 2 * Arena::kAlignment) {
    execution_.workspace = {workspace_.data(), workspace_.bytes()};
    start_call();
  }

  std::uint32_t start_call() {
    const LinkHeader header{epoch_ + 1, epoch_};
    header_.upload(&header, sizeof(header));
    return ++epoch_;
  }

  /// With no `link_gb_per_s`, the blocks take no turns.
  void run(const Inlet& input, const Outlet& output, cudaStream_t stream, double link_gb_per_s = 0,
           const Overrides& overrides = {}) const {
    Links links{.header = static_cast<LinkHeader*>(header_.data()), .link_gb_per_s = link_gb_per_s};
    links.stages[0] = {input, {output}, /*crosses_link=*/true};
    const LayerShape layer{.inputs = input.values.columns,
                           .outputs = output.values.columns,
                           .link = Link::kRows,
                           .has_outlets = true};
    Execution execution = execution_;
    execution.stream = stream;
    Program program;
    Lowering("study", program, execution, overrides)
        .add_linked(chain_, {input.values.rows, 1, {layer}}, std::move(links), false);
    execute(program, execution);
  }

 private:
  Execution execution_;
  Chain chain_;
  Buffer header_;
  Buffer workspace_;
  std::uint32_t epoch_ = 0;
};

BlockSpec one_layer(std::int64_t tokens, std::int64_t inputs, std::int64_t outputs = kWidth) {
  return {.shape = {tokens, 1, {LayerShape{inputs, outputs}}}};
}

/// With so short a K, all SMs together wait for nothing but the link.
double store_gb_per_s(const Lab& lab, const Target& host) {
  const RandomBlock block(lab.settings.device, one_layer(kMostTokens, kBlockK));
  const Chain chain = block.chain(0, kMostTokens);
  const Stage stage(lab.settings.device, chain, 0, lab.gpu.multiProcessorCount);
  return gb_per_s(kValueBytes, lab.time_us([&](cudaStream_t stream) {
    stage.run({chain.x}, {host.values(kMostTokens), host.flags()}, stream);
  }));
}

double simulated_us(const Machine& machine, std::int64_t tokens, std::int64_t inputs,
                    bool takes_turns) {
  const ChainShape shape{0, 2, {LayerShape{inputs, kWidth}, LayerShape{kWidth, inputs}}};
  sim::Simulator simulator({machine, {2}, sim::Power::kBurst, takes_turns});
  const ParallelPlan plan = make_parallel_plan(shape, {2}, Strategy::kPipeline);
  // The first device also runs the small kernel that starts a call.
  return simulator.play(plan, tokens).device_end_us.front() - machine.launch_us;
}

/// A few SMs run at a higher clock than the whole GPU that the machine file describes. So its SMs
/// are made as fast as they were measured to be without the link.
void fit_clock(Machine& machine, std::int64_t tokens, std::int64_t inputs, double local_us) {
  Machine unhindered = machine;
  unhindered.links.value().store_gb_per_s = machine.l2_gb_per_s;
  const double factor = simulated_us(unhindered, tokens, inputs, false) / local_us;
  for (double* rate : {&machine.sm_tflops, &machine.sm_load_gb_per_s, &machine.sm_store_gb_per_s})
    *rate *= factor;
  for (double* time : {&machine.load_us, &machine.task_us, &machine.slot_us, &machine.block_us})
    *time /= factor;
}

void time_producer(Lab& lab, const Target& host) {
  const Device device = lab.settings.device;
  const Buffer memory(device, kValueBytes + kFlagBytes);
  const Target local{memory.data()};
  Machine machine = load_machine("h100-nvswitch", "the study");
  const double rate = store_gb_per_s(lab, host);
  const int sms =
      2 * static_cast<int>(std::lround(machine.sms * rate / link_gb_per_s(machine) / 2));
  machine.sms = std::clamp(sms, 2, lab.gpu.multiProcessorCount);
  machine.links.value().store_gb_per_s = rate;

  Table& table =
      lab.table("producer",
                text("A GEMM with %ld outputs on %d SMs, which share the link's %.1f GB/s", kWidth,
                     machine.sms, rate),
                {{"tokens"},
                 {"inputs"},
                 {"local_us"},
                 {"together_us"},
                 {"simulated_together_us"},
                 {"in_turns_us"},
                 {"simulated_in_turns_us"},
                 {"together_loss_percent", 1},
                 {"in_turns_loss_percent", 1}});
  // The first has about as many waves of tiles as 16384 tokens have on a whole GPU.
  for (const auto& [tokens, inputs] :
       {std::pair{kMostTokens, kWidth}, {512, kWidth}, {kMostTokens, kWidth / 2}}) {
    const RandomBlock block(device, one_layer(tokens, inputs));
    const Chain chain = block.chain(0, tokens);
    const Stage stage(device, chain, 0, machine.sms);
    const auto into = [&](const Target& target, double turns) -> Launch {
      return [&, turns](cudaStream_t stream) {
        stage.run({chain.x}, {target.values(chain.x.rows), target.flags()}, stream, turns);
      };
    };
    const std::vector<double> times =
        lab.compare_us({into(local, 0), into(host, 0), into(host, rate)});
    if (table.rows.empty()) fit_clock(machine, tokens, inputs, times[0]);
    table.add({tokens, inputs, times[0], times[1], simulated_us(machine, tokens, inputs, false),
               times[2], simulated_us(machine, tokens, inputs, true),
               100 * (times[1] / times[0] - 1), 100 * (times[2] / times[0] - 1)});
  }
  table.say("Each SM has as much of this link as one of a whole H100 has of NVLink.");
  table.say("The simulator's clock is fitted to the first local time, and to no time on the link.");
  table.say("Blocks that finish together all wait for the link. In turns, each has it to itself.");
}

/// Looks at a tile's last value the moment its flag is there. Returns how many were not.
int count_early_flags(const Target& host, std::int64_t tokens, std::uint32_t epoch) {
  const Matrix values = host.values(tokens);
  std::vector<int> awaited(tokens / kTileRows * kRowFlags);
  std::iota(awaited.begin(), awaited.end(), 0);
  int early = 0;
  const Stopwatch watch;
  while (!awaited.empty() && watch.elapsed_s() < kLaunchTimeoutS) {
    std::erase_if(awaited, [&](int flag) {
      if (observe(host.flags().first[flag]) != epoch) return false;
      const Matrix row = rows_of(values, (flag / kRowFlags + 1) * kTileRows - 1, 1);
      early += static_cast<volatile std::uint16_t*>(
                   row.data)[(flag % kRowFlags + 1) * kLinkColumns - 1] == kUnwritten;
      return true;
    });
  }
  return early + static_cast<int>(awaited.size());
}

void test_order(Lab& lab, const Target& host) {
  constexpr std::int64_t kTokens = 2 * kTileRows;
  constexpr int kRounds = 200;
  const RandomBlock block(lab.settings.device, one_layer(kTokens, 1024));
  const Chain chain = block.chain(0, kTokens);
  const Matrix values = host.values(kTokens);
  Stage producer(lab.settings.device, chain, 0, 16);
  const auto produce = [&](Omission omission) {
    gpu::require(cudaDeviceSynchronize(), "running the producer");
    std::memset(values.data, 0xFF, kTokens * kWidth * kElementBytes);
    const std::uint32_t epoch = producer.start_call();
    producer.run({chain.x}, {values, host.flags()}, nullptr, 0,
                 {.probe = Probe{.omission = omission}});
    return epoch;
  };
  std::memset(host.flags().first, 0, kFlagBytes);

  RandomBlock second(Device::cpu(), one_layer(kTokens, kWidth, kLinkColumns));
  Chain consumed = second.chain(0, kTokens);
  consumed.x = values;
  Stage consumer(Device::cpu(), consumed, 0, 2);
  double worst = 0;
  for (int round = 0; round < 5; ++round) {
    second.poison_output();
    consumer.start_call();
    produce(Omission::kNothing);
    consumer.run({values, host.flags()}, {consumed.out}, nullptr);
    const double error = relative_error(to_floats(chain.dtype, consumed.out), reference(consumed));
    worst = error <= worst || std::isnan(worst) ? worst : error;
  }
  lab.check("the CPU back end, consuming tiles as the GPU produces them", worst,
            error_limit(shape_of(consumed)));
  Chain produced = chain;
  produced.out = values;
  const SpotCheck spots(lab.settings.device, produced);
  lab.check("the producer's tiles", spots.error(), spots.limit());

  Table& table = lab.table("order", "Flags that the CPU saw ahead of their tile's last value",
                           {{"left_out"}, {"flags"}, {"early"}});
  for (const auto& [omission, label] :
       {std::pair{Omission::kNothing, "nothing"},
        {Omission::kSystemFence, "the system fence"},
        {Omission::kWaitAndFences, "the wait for the stores too"}}) {
    int early = 0;
    for (int round = 0; round < kRounds; ++round)
      early += count_early_flags(host, kTokens, produce(omission));
    table.add({label, kRounds * kTokens / kTileRows * kRowFlags, early});
    if (omission == Omission::kNothing) lab.check("flags ahead of their tiles", early);
  }
  table.say("Where leaving a step out shows no early flag, this link cannot test that step.");
}

}  // namespace

void study_link(Lab& lab) {
  if (!gpu::properties(lab.settings.device.gpu).is_hopper()) {
    lab.findings.missing.emplace_back("everything: only the Hopper kernel has links");
    return;
  }
  const Target host{gpu::allocate_mapped(kValueBytes + kFlagBytes)};
  time_producer(lab, host);
  test_order(lab, host);
}

}  // namespace tilepipe::studies
