#include "parallel/autotune.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/arena.hpp"
#include "core/slice.hpp"
#include "measure/random_block.hpp"
#include "measure/reference.hpp"
#include "measure/timing.hpp"
#include "parallel/call.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

constexpr std::int64_t kTokenRatio = 4;
constexpr std::int64_t kFewestMeasuredTokens = 16;
/// The CPU back end is not a speed target, and must not take long to build.
constexpr std::int64_t kMostCpuTokens = 256;
/// About 100 us. Below it, the choice among cuBLASLt's kernels is not worth loading them.
constexpr double kFlopsWorthTuning = 6e10;
constexpr int kTriedLibraryKernels = 4;
/// A later candidate must win by more than the noise.
constexpr double kWinningRatio = 0.99;
constexpr double kWrong = std::numeric_limits<double>::infinity();

using Times = std::array<double, 64>;

/// In rising order.
std::vector<std::int64_t> measured_token_counts(const Mesh& mesh) {
  if (mesh.device().is_cpu()) return {std::min(mesh.max_tokens, kMostCpuTokens)};
  std::vector counts{mesh.max_tokens};
  while (counts.back() >= kTokenRatio * kFewestMeasuredTokens) {
    counts.push_back(counts.back() / kTokenRatio);
  }
  std::ranges::reverse(counts);
  return counts;
}

/// Every rank makes the same calls in the same order, so nothing here depends on its own clock.
class Autotuner {
 public:
  Autotuner(const ParallelBlock::State& block, Ranks& ranks, std::int64_t most_tokens)
      : block_(block), mesh_(*block.mesh), ranks_(ranks) {
    const auto layers = mesh_.shape.layers();
    const auto allocate = [&](Buffer& memory, std::int64_t columns) {
      Matrix matrix = Arena().take_matrix(most_tokens, columns);
      memory = Buffer(mesh_.device(), most_tokens * matrix.row_stride * kElementBytes);
      matrix.data = memory.data();
      return matrix;
    };
    x_ = allocate(x_memory_, layers.front().inputs);
    out_ = allocate(out_memory_, layers.back().outputs);
    fill_random(mesh_.device(), mesh_.dtype, x_memory_, 1.0F, /*seed=*/1);
  }

  /// Runs it once on poisoned memory, and returns a sample of its result.
  std::vector<float> sample(const Variant& variant, std::int64_t tokens) {
    out_memory_.fill(0xFF);
    call(variant, tokens, nullptr, {.poisons = true});
    return spot_values(mesh_.device(), mesh_.dtype, rows_of(out_, 0, tokens));
  }

  /// The index of the fastest variant among those whose result agrees with the first's.
  std::size_t winner(const std::vector<Variant>& variants, std::int64_t tokens) {
    Times times{};
    const std::vector<float> expected = sample(variants.front(), tokens);
    for (std::size_t i = 1; i < variants.size(); ++i) {
      try {
        if (!agree(sample(variants[i], tokens), expected)) times[i] = kWrong;
      } catch (const OutOfMemoryError&) {
        throw;
      } catch (const DeviceError&) {
        // A cuBLASLt kernel may not launch on a partition. A rank cannot drop out of a call alone.
        if (mesh_.capabilities.topology.is_group) throw;
        times[i] = kWrong;
      }
    }
    times = slowest_ranks(times);

    if (!timer_) timer_.emplace(mesh_.device(), /*in_lockstep=*/true);
    std::vector<std::size_t> timed;
    std::vector<Recording> recordings;
    for (std::size_t i = 0; i < variants.size(); ++i) {
      if (times[i] == kWrong) {
        note_disagreement(variants[i], variants.front(), tokens);
        continue;
      }
      timed.push_back(i);
      recordings.push_back(timer_->record(
          calls_per_timing(tokens),
          [&, i](CUstream_st* stream, int /*weight_set*/) { call(variants[i], tokens, stream); }));
    }
    const std::vector<double> medians =
        compare(recordings, {.rounds = mesh_.device().is_cpu() ? 1 : 3, .round_us = 0});
    for (std::size_t i = 0; i < timed.size(); ++i) times[timed[i]] = medians[i];
    times = slowest_ranks(times);

    std::size_t best = 0;
    for (const std::size_t i : timed) {
      if (times[i] < kWinningRatio * times[best]) best = i;
    }
    return best;
  }

  [[nodiscard]] double flops_at(std::int64_t tokens) const {
    ChainShape shape = mesh_.shape;
    shape.tokens = tokens;
    return flops(shape);
  }

 private:
  void call(Variant variant, std::int64_t tokens, CUstream_st* stream,
            const ParallelOverrides& overrides = {}) const {
    variant.is_trial = true;
    execute(block_, variant,
            {.x = rows_of(x_, 0, tokens), .out = rows_of(out_, 0, tokens), .stream = stream},
            overrides);
  }

  /// Enough that the launch of a graph does not decide.
  [[nodiscard]] int calls_per_timing(std::int64_t tokens) const {
    if (mesh_.device().is_cpu()) return 1;
    return static_cast<int>(std::clamp(10 * kFlopsWorthTuning / flops_at(tokens), 1.0, 4.0));
  }

  /// Weights that give NaN or overflow do so in every strategy, and leave nothing to compare.
  [[nodiscard]] bool agree(std::span<const float> result, std::span<const float> expected) const {
    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (!std::ranges::all_of(expected, is_finite)) return !std::ranges::all_of(result, is_finite);
    return relative_error(result, expected) < 3 * error_limit(mesh_.shape);
  }

  Times slowest_ranks(const Times& mine) {
    Times slowest{};
    for (const Times& each : ranks_.gather(mine)) {
      for (std::size_t i = 0; i < each.size(); ++i) slowest[i] = std::max(slowest[i], each[i]);
    }
    return slowest;
  }

  void note_disagreement(const Variant& variant, const Variant& first, std::int64_t tokens) {
    std::string& reason = mesh_.capabilities.fallback_reason;
    reason += fmt::format(
        "{}a variant of '{}' in {} micro-batches did not give the result of '{}' for {} tokens, "
        "and is not used",
        reason.empty() ? "" : "; ", name(variant.plan.strategy), variant.plan.micro_batches,
        name(first.plan.strategy), tokens);
  }

  const ParallelBlock::State& block_;
  Mesh& mesh_;
  Ranks& ranks_;
  Buffer x_memory_;
  Buffer out_memory_;
  Matrix x_;
  Matrix out_;
  std::optional<Timer> timer_;
};

/// Layers alternate between two shapes in most chains, so the even and the odd ones are each tuned.
gpu::CublasLtChoice tune_library(Autotuner& tuner, const ParallelPlan& plan, std::int64_t tokens) {
  gpu::CublasLtChoice best{};
  for (int parity = 0; parity < std::min(2, plan.shape.layer_count); ++parity) {
    std::vector<Variant> variants;
    for (int kernel = 0; kernel < kTriedLibraryKernels; ++kernel) {
      variants.push_back({plan, best});
      for (int layer = parity; layer < kMaxLayers; layer += 2)
        variants.back().library[layer] = kernel;
    }
    best = variants[tuner.winner(variants, tokens)].library;
  }
  return best;
}

std::vector<ParallelPlan> candidates_at(const Mesh& mesh, std::int64_t tokens) {
  std::vector<ParallelPlan> candidates;
  for (const ParallelPlan& plan : mesh.plans) {
    for (const int count : micro_batch_counts(plan, tokens)) {
      candidates.push_back(make_parallel_plan(plan.shape, plan.topology, plan.strategy, count));
    }
  }
  return candidates;
}

}  // namespace

void choose_plans(const ParallelBlock::State& block, Ranks& ranks) {
  Mesh& mesh = *block.mesh;
  const bool is_gpu = !mesh.device().is_cpu();
  const std::vector<std::int64_t> counts = measured_token_counts(mesh);
  Autotuner tuner(block, ranks, counts.back());
  std::vector<ParallelPlan> chosen;
  for (const std::int64_t tokens : counts) {
    const bool is_last = tokens == counts.back();
    const std::vector<ParallelPlan> candidates = candidates_at(mesh, tokens);
    std::vector<Variant> variants;
    for (const ParallelPlan& plan : candidates) variants.push_back({plan});
    // NCCL connects anew for some sizes, which a call could not do with a peer missing.
    if (variants.size() == 1 && is_gpu && (is_last || mesh.nccl))
      tuner.sample(variants.front(), tokens);
    const ParallelPlan& best =
        candidates[variants.size() == 1 ? 0 : tuner.winner(variants, tokens)];
    const bool is_on_cublaslt =
        is_gpu && !is_fused(best.strategy) && !traits(mesh.shape.main_loop()).is_quantized();
    if (is_on_cublaslt && tuner.flops_at(tokens) > kFlopsWorthTuning) {
      mesh.library_choices[tokens] = tune_library(tuner, best, tokens);
    }

    if (chosen.empty() || chosen.back().strategy != best.strategy ||
        chosen.back().micro_batches != best.micro_batches) {
      chosen.push_back(best);
      mesh.choices.push_back({0, best.strategy, best.micro_batches});
    }
    // Twice the count is halfway to the next one, as a ratio.
    mesh.choices.back().most_tokens = is_last ? mesh.max_tokens : 2 * tokens;
  }
  mesh.plans = std::move(chosen);
}

}  // namespace tilepipe
