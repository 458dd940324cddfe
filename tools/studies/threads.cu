// `threads`: one matrix product on one thread, and on up to all that the GPU holds at once.
#include <algorithm>

#include "arrays.cuh"
#include "probes.hpp"

namespace tilepipe::studies {
namespace {

/// B is too large for L1, so that every row of the result reads it from L2 again.
constexpr int kColumns = 1024;
constexpr int kTerms = 128;
constexpr double kShortSumLimit = 1e-6;

/// The threads take the results in turn, however many they are.
__global__ void __launch_bounds__(1024, 2)
    product_in_turns(const float* a, const float* b, float* c, unsigned results) {
  for (unsigned result = thread_index(); result < results; result += gridDim.x * blockDim.x) {
    const float* row = a + result / kColumns * kTerms;
    const float* column = b + result % kColumns;
    float sum = 0;
#pragma unroll 4
    for (int k = 0; k < kTerms; ++k) sum += row[k] * column[k * kColumns];
    c[result] = sum;
  }
}

/// A block computes `per_block` products of n x n, with a thread for each result.
__global__ void small_products(const float* a, const float* b, float* c, int n, int per_block,
                               int count) {
  const int place = threadIdx.x / (n * n), result = threadIdx.x % (n * n);
  const int problem = blockIdx.x * per_block + place;
  if (place >= per_block || problem >= count) return;
  const int first = problem * n * n, row = result / n, column = result % n;
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += a[first + row * n + k] * b[first + k * n + column];
  c[first + result] = sum;
}

/// It has a result for each resident thread.
struct SharedProduct {
  Lab& lab;
  int resident = lab.gpu.multiProcessorCount * lab.gpu.maxThreadsPerMultiProcessor;
  int rows = blocks_for(resident, kColumns);
  Array<float> a = random_array(lab, rows* kTerms);
  Array<float> b = random_array(lab, kTerms* kColumns);
  Array<float> c{lab, rows* kColumns};
  Array<double> expected = reference_product(lab, {converted<double>(lab, a).data(), rows, kTerms},
                                             {converted<double>(lab, b).data(), kTerms, kColumns});

  Launch on(int blocks, int block_threads) const {
    return [=, this](cudaStream_t stream) {
      product_in_turns<<<blocks, block_threads, 0, stream>>>(a.data(), b.data(), c.data(),
                                                             c.size());
    };
  }
  Launch on(int threads) const { return on(blocks_for(threads), std::min(threads, kBlockThreads)); }

  double checked_us(const Launch& launch, const std::string& subject) const {
    c.poison();
    const double time_us = lab.time_us(launch);
    lab.check(subject, relative_error(lab, c.data(), expected), kShortSumLimit);
    return time_us;
  }
};

void show_scaling(Lab& lab, const SharedProduct& product) {
  Table& table = lab.table(
      "scaling",
      text("A %d x %d x %d product, in blocks of up to 256", product.rows, kColumns, kTerms),
      {{"threads"}, {"time_us", 1}, {"speedup", 1}, {"efficiency_percent", 1}});
  std::vector<int> counts{1, 2, 4, 8, 16, 24, 32, 33, 48, 64, 100};
  // Once every SM has a block, the counts are whole blocks for each.
  const int block_each = lab.gpu.multiProcessorCount * kBlockThreads;
  for (int threads = 128; threads < block_each / 2; threads *= 2) counts.push_back(threads);
  for (int threads = block_each; threads < product.resident; threads *= 2)
    counts.push_back(threads);
  counts.push_back(product.resident);

  double alone_us = 0;
  for (const int threads : counts) {
    const double time_us = product.checked_us(product.on(threads), text("%d threads", threads));
    if (threads == 1) alone_us = time_us;
    table.add({threads, time_us, alone_us / time_us, 100 * alone_us / time_us / threads});
  }

  const double best_us = table.at_row(table.row_of_least("time_us"), "time_us");
  std::size_t knee = 0;
  while (table.at_row(knee, "time_us") > 1.25 * best_us) ++knee;
  table.say("A full warp is %.1f times as fast as one thread (published for an RTX 5090: 10).",
            table.at({kWarpSize}, "speedup"));
  table.say("Scaling stops at %d threads, %.0f%% of those that fit: more gain %.0f%% at most.",
            counts[knee], 100.0 * counts[knee] / product.resident,
            100 * (table.at_row(knee, "time_us") / best_us - 1));
  table.say("All %d are %.0f times as fast as one, an efficiency of %.1f%%.", product.resident,
            table.at({product.resident}, "speedup"),
            table.at({product.resident}, "efficiency_percent"));
}

void show_block_sizes(Lab& lab, const SharedProduct& product) {
  Table& table =
      lab.table("block_sizes", "The same product on as many blocks of each size as the GPU holds",
                {{"block_threads"}, {"lanes_used_percent"}, {"resident_threads"}, {"time_us", 1}});
  for (const int size : {1, 8, 16, 31, 32, 33, 48, 64, 65, 96, 100, 128, 250, 256, 1000, 1024}) {
    const int blocks = lab.gpu.multiProcessorCount *
                       Lab::resident_blocks(reinterpret_cast<void*>(product_in_turns), size);
    table.add({size, 100.0 * size / round_up(size, kWarpSize), blocks * size,
               product.checked_us(product.on(blocks, size), text("blocks of %d", size))});
  }
  for (const int size : {33, 100}) {
    const int padded = round_up(size, kWarpSize);
    table.say("Blocks of %d take %.2f times as long as blocks of %d, which have as many warps.",
              size, table.at({size}, "time_us") / table.at({padded}, "time_us"), padded);
  }
}

void show_small_problems(Lab& lab) {
  constexpr int kCount = 1 << 16;
  Table& table = lab.table(
      "small_problems", text("%d products of n x n: a block each, or batched in blocks", kCount),
      {{"n"}, {"block_each_us", 1}, {"padded_to_warps_us", 1}, {"batched_us", 1}});
  for (const int n : {2, 3, 5, 7}) {
    const int size = n * n;
    const Array<float> a = random_array(lab, kCount * size), b = random_array(lab, kCount * size);
    const std::vector<float> left = a.to_host(), right = b.to_host();
    std::vector<double> sums(left.size());
    for (int i = 0; i < kCount * size; ++i) {
      for (int k = 0; k < n; ++k) {
        sums[i] += 1.0 * left[i / n * n + k] * right[i / size * size + k * n + i % n];
      }
    }
    const Array<double> expected(lab, sums);
    const auto checked_us = [&](int threads, int per_block) {
      const Array<float> c(lab, a.size());
      const double time_us = lab.time_us([&](cudaStream_t stream) {
        small_products<<<blocks_for(kCount, per_block), threads, 0, stream>>>(
            a.data(), b.data(), c.data(), n, per_block, kCount);
      });
      lab.check(text("%d x %d in blocks of %d", n, n, threads),
                relative_error(lab, c.data(), expected), kShortSumLimit);
      return time_us;
    };
    table.add({n, checked_us(size, 1), checked_us(round_up(size, kWarpSize), 1),
               checked_us(kBlockThreads, kBlockThreads / size)});
  }
  const double each_us = table.at({3}, "block_each_us");
  table.say(
      "At n = 3, padding with idle lanes gives %.2f times the speed, and batching %.1f times.",
      each_us / table.at({3}, "padded_to_warps_us"), each_us / table.at({3}, "batched_us"));
}

std::string stall_metric(const char* reason) {
  return text("smsp__warp_issue_stalled_%s_per_warp_active.pct", reason);
}

void show_counters(Lab& lab, const SharedProduct& product, const std::vector<int>& counts,
                   const std::vector<std::vector<double>>& counted) {
  Table& table = lab.table("counters", "Where a warp's time goes, and what it reads (ncu)",
                           {{"threads"},
                            {"l1tex_wait_percent"},
                            {"load_queue_percent"},
                            {"dependency_percent"},
                            {"not_selected_percent"},
                            {"sector_use_percent", 1},
                            {"l2_read_mb", 1}});
  for (std::size_t i = 0; i < counts.size(); ++i) {
    const std::vector<double>& values = counted[i];
    // For each term a warp wants one value of A, and one of B for each lane.
    const double lanes = std::min(counts[i], kWarpSize);
    const double wanted_bytes = product.c.size() / lanes * kTerms * (1 + lanes) * sizeof(float);
    table.add({counts[i], values[0], values[1], values[2], values[3],
               100 * wanted_bytes / (values[4] * kSectorBytes), values[5] * kSectorBytes / 1e6});
  }
  const double alone = table.at({1}, "sector_use_percent");
  table.say("One warp waits on L1TEX for %.0f%% of its time (RTX 5090: 80%% of stalls).",
            table.at({kWarpSize}, "l1tex_wait_percent"));
  table.say("One thread uses %.1f%% of each sector, or %.1f%% of a 128-byte line (RTX 5090: 3%%).",
            alone, alone / 4);
  table.say(
      "A warp reads %.2f times as much from L2 as one thread, and all threads %.2f times "
      "(RTX 5090: no change).",
      table.at({kWarpSize}, "l2_read_mb") / table.at({1}, "l2_read_mb"),
      table.at({product.resident}, "l2_read_mb") / table.at({1}, "l2_read_mb"));
}

}  // namespace

void study_threads(Lab& lab) {
  const SharedProduct product{lab};
  const std::vector<int> counts{1, 8, kWarpSize, 1024, product.resident};
  std::vector<Launch> launches;
  for (const int threads : counts) launches.push_back(product.on(threads));
  const auto counted =
      lab.count("stall reasons, sector use and L2 traffic",
                {stall_metric("long_scoreboard"), stall_metric("lg_throttle"), stall_metric("wait"),
                 stall_metric("not_selected"), kLoadedSectors, kL2ReadSectors},
                launches);

  show_scaling(lab, product);
  lab.findings.tables.back().say(
      "An L2 hit takes %.0f cycles, which only other loads can hide (RTX 5090: about 150).",
      latency(lab, Level::kL2).cycles);
  show_block_sizes(lab, product);
  show_small_problems(lab);
  if (!counted.empty()) show_counters(lab, product, counts, counted);
}

}  // namespace tilepipe::studies
