// `window`: out[i] = in[i - radius] + ... + in[i + radius]. Values beyond either end count as zero.
#include <algorithm>

#include "arrays.cuh"

namespace tilepipe::studies {
namespace {

/// No multiple of a tile, so the last one is partial.
constexpr int kSignalSize = (1 << 24) + 77;
constexpr int kWindowTile = 4 * kBlockThreads;
constexpr int kWidestRadius = 256;

/// Every output reads its whole window from global memory.
__global__ void window_from_global(const float* in, float* out, int radius) {
  const int index = thread_index();
  if (index >= kSignalSize) return;
  const int last = min(index + radius, kSignalSize - 1);
  float sum = 0;
  for (int i = max(index - radius, 0); i <= last; ++i) sum += in[i];
  out[index] = sum;
}

/// A block reads its tile once, with a halo of `radius` on each side. The rule for the edges is
/// applied as it loads, so the sums need no test.
__global__ void window_from_tile(const float* in, float* out, int radius) {
  __shared__ float tile[kWindowTile + 2 * kWidestRadius];
  const int first = blockIdx.x * kWindowTile;
  for (int i = threadIdx.x; i < kWindowTile + 2 * radius; i += kBlockThreads) {
    const int source = first - radius + i;
    tile[i] = source >= 0 && source < kSignalSize ? in[source] : 0;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kWindowTile && first + i < kSignalSize; i += kBlockThreads) {
    float sum = 0;
    for (int offset = 0; offset <= 2 * radius; ++offset) sum += tile[i + offset];
    out[first + i] = sum;
  }
}

std::vector<float> window_on_host(const float* in, int radius) {
  std::vector<float> out(kSignalSize);
  int sum = 0;
  for (int i = -radius; i < kSignalSize; ++i) {
    if (i + radius < kSignalSize) sum += static_cast<int>(in[i + radius]);
    if (i > radius) sum -= static_cast<int>(in[i - radius - 1]);
    if (i >= 0) out[i] = static_cast<float>(sum);
  }
  return out;
}

}  // namespace

void study_window(Lab& lab) {
  // Small whole numbers add up exactly. None is zero, in the margins either, so a read past an end
  // or a value left out shows.
  const std::vector<unsigned> words = random_words(kSignalSize + 2 * kWidestRadius);
  std::vector<float> values(words.size());
  std::transform(words.begin(), words.end(), values.begin(),
                 [](unsigned word) { return static_cast<float>(1 + word % 1000); });
  const Array<float> in(lab, values), out(lab, kSignalSize);

  Table& table = lab.table(
      "radii", text("Window sums over %d floats, with zeros beyond the ends", kSignalSize),
      {{"radius"},
       {"naive_reads"},
       {"tiled_reads", 2},
       {"naive_us"},
       {"tiled_us"},
       {"speedup", 2},
       {"tiled_gb_per_s"}});
  for (const int radius : {1, 4, 16, 64, kWidestRadius}) {
    const std::vector<float> expected = window_on_host(values.data() + kWidestRadius, radius);
    const auto checked_us = [&](auto kernel, int outputs_per_block, const char* method) {
      out.poison();
      const double time_us = lab.time_us([&](cudaStream_t stream) {
        kernel<<<blocks_for(kSignalSize, outputs_per_block), kBlockThreads, 0, stream>>>(
            in.data() + kWidestRadius, out.data(), radius);
      });
      lab.check(text("%s, radius %d", method, radius), count_wrong(out.to_host().data(), expected));
      return time_us;
    };
    const double naive_us = checked_us(window_from_global, kBlockThreads, "naive");
    const double tiled_us = checked_us(window_from_tile, kWindowTile, "tiled");
    table.add({radius, 2 * radius + 1, 1 + 2.0 * radius / kWindowTile, naive_us, tiled_us,
               naive_us / tiled_us, gb_per_s(2.0 * kSignalSize * sizeof(float), tiled_us)});
  }

  const auto widest = [&](const char* column) { return table.at({kWidestRadius}, column); };
  table.say(
      "Reads are those of global memory, for each output. At radius %d the tile makes %.0f "
      "times fewer, and has %.2f times the speed.",
      kWidestRadius, widest("naive_reads") / widest("tiled_reads"), widest("speedup"));
  table.say(
      "There the naive kernel reads %.0f GB/s, which L1 serves, and the tiled one %.0f GB/s "
      "of shared memory.",
      gb_per_s(widest("naive_reads") * kSignalSize * sizeof(float), widest("naive_us")),
      gb_per_s(widest("naive_reads") * kSignalSize * sizeof(float), widest("tiled_us")));
}

}  // namespace tilepipe::studies
