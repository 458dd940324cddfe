// `ladder`: one GEMM, a step at a time. The kernels are in ladder/.
#include <algorithm>

#include "backend/cuda/runtime.hpp"
#include "ladder/direct.cuh"
#include "ladder/operands.cuh"
#include "ladder/tensor_cores.cuh"
#include "probes.hpp"

namespace tilepipe::studies {
namespace {

constexpr int kN = 4096;
/// The tiling of the steps up to warp tiles.
constexpr int kL = 128, kV = 8, kS = 16;

template <Idea kIdea>
TiledKernel step_kernel() {
  return tiled_kernel<Tiling<kL, kV, kV, kS, kIdea>>();
}

std::vector<TiledKernel> tuning_candidates() {
  return {tiled_kernel<Tiling<32, 4, 4, 8>>(),    tiled_kernel<Tiling<64, 4, 4, 16>>(),
          tiled_kernel<Tiling<64, 8, 8, 8>>(),    tiled_kernel<Tiling<128, 8, 8, 8>>(),
          step_kernel<Idea::kWarpTiles>(),        tiled_kernel<Tiling<128, 16, 8, 8>>(),
          tiled_kernel<Tiling<128, 16, 8, 16>>(), spilling_kernel()};
}

struct Step {
  const char* name;
  Launch launch;
  /// The terms that each value serves once it is read from global memory, and from shared memory.
  double global_reuse = NAN;
  double shared_reuse = NAN;
  bool is_bf16 = false;
};

std::vector<Step> steps_of(const Operands<float>& fp32, const Operands<BFloat16>& bf16) {
  return {
      {"naive", fp32.by(product_by_elements<false>, 32, {32, 32}), 1},
      {"coalesced", fp32.by(product_by_elements<true>, 32, {32, 32}), 1},
      {"register tiles", fp32.by(product_by_register_tiles<kV>, 16 * kV, {16, 16}), kV},
      {"shared tiles", fp32.by(step_kernel<Idea::kSharedTiles>()), kL, kV},
      {"no bank conflicts", fp32.by(step_kernel<Idea::kNoBankConflicts>()), kL, kV},
      {"double buffering", fp32.by(step_kernel<Idea::kDoubleBuffering>()), kL, kV},
      {"warp tiles", fp32.by(step_kernel<Idea::kWarpTiles>()), kL, kV},
      {"cuBLAS FP32", fp32.by_cublas()},
      {"tensor cores", bf16.by(product_on_tensor_cores, kLargestTile, kTensorThreads), kLargestTile,
       NAN, true},
      {"tilepipe", bf16.by_library(), NAN, NAN, true},
      {"cuBLAS BF16", bf16.by_cublas(), NAN, NAN, true},
  };
}

/// One core computes a few rows, and the time is scaled to all of them.
void add_cpu_step(Table& table, const Operands<float>& fp32, double cublas_us) {
  constexpr int kRows = 16;
  Lab& lab = fp32.lab;
  const std::vector<float> a = fp32.a.to_host(), b = fp32.b.to_host();
  std::vector<float> c(kRows * kN);
  const double time_us = kN / kRows * wall_us([&] {
                           for (int row = 0; row < kRows; ++row) {
                             for (int k = 0; k < kN; ++k) {
                               const float factor = a[row * kN + k];
                               for (int j = 0; j < kN; ++j)
                                 c[row * kN + j] += factor * b[k * kN + j];
                             }
                           }
                         });
  const Array<double> expected =
      reference_product(lab, {converted<double>(lab, fp32.a).data(), kRows, kN},
                        {converted<double>(lab, fp32.b).data(), kN, kN});
  const double error = relative_error(lab, Array<float>(lab, c).data(), expected);
  lab.check("the CPU", error, fp32.kErrorLimit);
  table.add({"one CPU core", "fp32", time_us, tflops(fp32.flops(), time_us),
             100 * cublas_us / time_us, error});
}

TiledKernel autotune(Table& table, const Operands<float>& fp32, const Array<double>& expected) {
  Lab& lab = fp32.lab;
  const std::vector<TiledKernel> candidates = tuning_candidates();
  std::vector<Launch> launches;
  for (const TiledKernel& each : candidates) {
    launches.push_back(fp32.by(each));
    fp32.check(text("L %d, V %d x %d, S %d", each.l, each.v_rows, each.v_columns, each.s),
               launches.back(), expected);
  }
  const std::vector<double> times_us = lab.compare_us(launches);
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    const TiledKernel& each = candidates[i];
    const auto* kernel = reinterpret_cast<const void*>(each.kernel);
    cudaFuncAttributes needs{};
    gpu::require(cudaFuncGetAttributes(&needs, kernel), "describing a kernel");
    const int resident = Lab::resident_blocks(kernel, each.threads) * each.threads;
    table.add({each.l, text("%d x %d", each.v_rows, each.v_columns), each.s, each.threads,
               needs.numRegs, needs.localSizeBytes, needs.sharedSizeBytes / 1024.0,
               100.0 * resident / lab.gpu.maxThreadsPerMultiProcessor, times_us[i],
               tflops(fp32.flops(), times_us[i])});
  }
  const std::size_t best = table.row_of_least("time_us"), last = candidates.size() - 1;
  const TiledKernel& winner = candidates[best];
  table.say("The fastest is L %d, V %d x %d, S %d, at an occupancy of %.0f%%.", winner.l,
            winner.v_rows, winner.v_columns, winner.s, table.at_row(best, "occupancy_percent"));
  table.say("The last spills %.0f bytes of each thread, and takes %.1f times as long.",
            table.at_row(last, "spilled_bytes"), times_us[last] / times_us[best]);
  return winner;
}

void climb(Table& table, const std::vector<Step>& steps, const Operands<float>& fp32,
           const Array<double>& expected, const Operands<BFloat16>& bf16) {
  // The formats are timed apart, since tensor cores draw more power and lower the clock.
  for (const bool is_bf16 : {false, true}) {
    const Array<double> reference = is_bf16 ? bf16.reference() : expected;
    std::vector<const char*> names;
    std::vector<Launch> launches;
    std::vector<double> errors;
    for (const Step& step : steps) {
      if (step.is_bf16 != is_bf16) continue;
      names.push_back(step.name);
      launches.push_back(step.launch);
      errors.push_back(is_bf16 ? bf16.check(step.name, step.launch, reference)
                               : fp32.check(step.name, step.launch, reference));
    }
    const std::vector<double> times_us = fp32.lab.compare_us(launches);
    const double cublas_us = times_us.back();
    if (!is_bf16) add_cpu_step(table, fp32, cublas_us);
    for (std::size_t i = 0; i < names.size(); ++i) {
      table.add({names[i], is_bf16 ? "bf16" : "fp32", times_us[i],
                 tflops(fp32.flops(), times_us[i]), 100 * cublas_us / times_us[i], errors[i]});
    }
  }
  std::string gains;
  for (std::size_t row = 2; table.rows[row][0].label != "cuBLAS FP32"; ++row) {
    gains += text("%s%s %.2f", gains.empty() ? "" : ", ", table.rows[row][0].label.c_str(),
                  table.at_row(row - 1, "time_us") / table.at_row(row, "time_us"));
  }
  table.say("Each step's speed over the one before: %s.", gains.c_str());
  table.say(
      "The tuned FP32 kernel reaches %.0f%% of cuBLAS. Tensor cores give %.1f times its "
      "speed, and the library's kernel %.1f times.",
      table.at({"autotuned"}, "of_cublas_percent"),
      table.at({"tensor cores"}, "tflops") / table.at({"autotuned"}, "tflops"),
      table.at({"tilepipe"}, "tflops") / table.at({"autotuned"}, "tflops"));
}

void show_traffic(Lab& lab, const std::vector<Step>& steps,
                  const std::vector<std::vector<double>>& counted) {
  Table& table = lab.table("traffic", "Reads as predicted (2N^3/L, 2N^3/V), and as ncu counts them",
                           {{"step"},
                            {"predicted_global_gb", 2},
                            {"global_gb", 2},
                            {"from_l2_gb", 2},
                            {"from_dram_gb", 2},
                            {"predicted_shared_gb", 1},
                            {"shared_gb", 1},
                            {"shared_mcycles"},
                            {"conflict_mcycles"}});
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    const std::vector<double> values = counted.empty() ? std::vector<double>(6, NAN) : counted[i];
    const double unshared_gb = 2.0 * kN * kN * kN * (step.is_bf16 ? 2 : 4) / 1e9;
    // In our FP32 kernels every load from shared memory brings 16 bytes to each lane.
    const double shared_gb = std::isnan(step.shared_reuse) ? NAN : values[3] * kWarpSize * 16 / 1e9;
    table.add({step.name, unshared_gb / step.global_reuse,
               std::isnan(step.global_reuse) ? NAN : values[0] * kSectorBytes / 1e9,
               values[1] * kSectorBytes / 1e9, values[2] / 1e9, unshared_gb / step.shared_reuse,
               shared_gb, values[4] / 1e6, values[5] / 1e6});
  }
  table.say(
      "Shared tiles should read %.0f times less from global memory than register tiles alone.",
      table.at({"register tiles"}, "predicted_global_gb") /
          table.at({"shared tiles"}, "predicted_global_gb"));
  if (counted.empty()) return;
  const auto cycles = [&](const char* step) { return table.at({step}, "shared_mcycles"); };
  table.say(
      "Avoiding conflicts saves %.0f%% of the cycles that loads take in shared memory, and warp "
      "tiles %.0f%% of the rest.",
      100 - 100 * cycles("no bank conflicts") / cycles("shared tiles"),
      100 - 100 * cycles("warp tiles") / cycles("double buffering"));
  const auto share = [&](const char* step, const std::string& column) {
    return table.at({step}, column) / table.at({step}, "predicted_" + column);
  };
  table.say("With warp tiles, global reads are %.2f times the prediction and shared reads %.2f.",
            share("warp tiles", "global_gb"), share("warp tiles", "shared_gb"));
  table.say(
      "Without tiles the prediction counts each thread's reads. Whole sectors make the naive "
      "kernel's %.1f times that, and lanes that share a value the coalesced one's %.2f.",
      share("naive", "global_gb"), share("coalesced", "global_gb"));
}

void show_roofs(Lab& lab, const Table& steps) {
  int clock_khz = 0;
  gpu::require(cudaDeviceGetAttribute(&clock_khz, cudaDevAttrClockRate, lab.settings.device.gpu),
               "asking for the clock");
  const int lanes_per_sm = lab.gpu.major == 8 && lab.gpu.minor == 0 ? 64 : 128;
  const double peak = 2.0 * lanes_per_sm * lab.gpu.multiProcessorCount * clock_khz / 1e9;
  const double l2 = read_gb_per_s(lab, Level::kL2), dram = read_gb_per_s(lab, Level::kDram);
  Table& table = lab.table("roofs", "The roofline: FP32 lanes at the highest clock, and bandwidth",
                           {{"fp32_tflops", 1}, {"l2_gb_per_s"}, {"dram_gb_per_s"}});
  table.add({peak, l2, dram});
  table.say(
      "FP32 needs %.0f operations for each byte from L2, and L = %d gives %d. The tuned "
      "kernel reaches %.0f%% of the FP32 roof.",
      peak * 1e3 / l2, kL, kL / 4, 100 * steps.at({"autotuned"}, "tflops") / peak);
}

void sweep_sizes(Lab& lab, const TiledKernel& tiled) {
  Table& table = lab.table("sizes", "The tuned kernel at other sizes",
                           {{"n"},
                            {"tiles"},
                            {"useful_sums_percent"},
                            {"busy_sms_percent"},
                            {"tflops", 1},
                            {"cublas_tflops", 1}});
  for (const int n : {1000, 1024, 1025, 1408, 1409, 2000, 2048, 2049, 3000, 3072, 4096, 4097}) {
    const Operands<float> operands{lab, n};
    const Array<double> expected = operands.reference();
    const std::vector<Launch> launches{operands.by(tiled), operands.by_cublas()};
    operands.check("the tuned kernel", launches[0], expected);
    operands.check("cuBLAS", launches[1], expected);
    const std::vector<double> times_us = lab.compare_us(launches);
    const int across = blocks_for(n, tiled.l), tiles = across * across;
    table.add({n, tiles, 100.0 * n * n / tiles / (tiled.l * tiled.l),
               100.0 * tiles / round_up(tiles, lab.gpu.multiProcessorCount),
               tflops(operands.flops(), times_us[0]), tflops(operands.flops(), times_us[1])});
  }
  const auto loss = [&](const char* column) {
    return 100 * (1 - table.at({2049}, column) / table.at({2048}, column));
  };
  table.say(
      "From 2048 to 2049 it loses %.0f%% of its speed, and cuBLAS %.0f%%. Partial tiles "
      "account for %.0f%%, and SMs that idle in the last round for %.0f%%.",
      loss("tflops"), loss("cublas_tflops"), loss("useful_sums_percent"), loss("busy_sms_percent"));
}

}  // namespace

void study_ladder(Lab& lab) {
  const Operands<float> fp32{lab, kN};
  const Operands<BFloat16> bf16{lab, kN};
  std::vector<Step> steps = steps_of(fp32, bf16);
  std::vector<Launch> launches;
  for (const Step& step : steps) launches.push_back(step.launch);
  const auto counted = lab.count("counted traffic and bank conflicts",
                                 {kLoadedSectors, kL2ReadSectors, "dram__bytes_read.sum",
                                  "smsp__inst_executed_op_shared_ld.sum",
                                  "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
                                  "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum"},
                                 launches);

  Table& ladder = lab.table(
      "steps", text("A product of N = %d, with L %d, V %d and S %d until tuned", kN, kL, kV, kS),
      {{"step"},
       {"format"},
       {"time_us"},
       {"tflops", 3},
       {"of_cublas_percent", 1},
       {"error", kScientific}});
  show_traffic(lab, steps, counted);
  Table& tuning = lab.table("tuning", "Autotuning the warp-tiled kernel",
                            {{"l"},
                             {"v"},
                             {"s"},
                             {"threads"},
                             {"registers"},
                             {"spilled_bytes"},
                             {"shared_kib", 1},
                             {"occupancy_percent"},
                             {"time_us"},
                             {"tflops", 1}});
  const Array<double> expected = fp32.reference();
  const TiledKernel best = autotune(tuning, fp32, expected);
  const auto is_baseline = [](const Step& step) { return std::isnan(step.global_reuse); };
  steps.insert(std::find_if(steps.begin(), steps.end(), is_baseline), {"autotuned", fp32.by(best)});
  climb(ladder, steps, fp32, expected, bf16);
  show_roofs(lab, ladder);
  sweep_sizes(lab, best);
}

}  // namespace tilepipe::studies
