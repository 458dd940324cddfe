#include "parallel/choosing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/arena.hpp"
#include "core/slice.hpp"
#include "parallel/executor.hpp"
#include "tilepipe/errors.hpp"
#include "tune/random_block.hpp"
#include "tune/reference.hpp"
#include "tune/timing.hpp"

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
std::vector<std::int64_t> measured_token_counts(const Team& team) {
  if (team.device().is_cpu()) return {std::min(team.max_tokens, kMostCpuTokens)};
  std::vector counts{team.max_tokens};
  while (counts.back() >= kTokenRatio * kFewestMeasuredTokens) {
    counts.push_back(counts.back() / kTokenRatio);
  }
  std::ranges::reverse(counts);
  return counts;
}

/// Every rank makes the same calls in the same order, so nothing here depends on its own clock.
class Contest {
 public:
  Contest(const ParallelBlock::State& block, Ranks& ranks, std::int64_t most_tokens)
      : block_(block), team_(*block.team), ranks_(ranks) {
    const auto layers = team_.shape.layers();
    const auto allocate = [&](Buffer& memory, std::int64_t columns) {
      Matrix matrix = Arena().take_matrix(most_tokens, columns);
      memory = Buffer(team_.device(), most_tokens * matrix.row_stride * kElementBytes);
      matrix.data = memory.data();
      return matrix;
    };
    x_ = allocate(x_memory_, layers.front().inputs);
    out_ = allocate(out_memory_, layers.back().outputs);
    fill_random(team_.device(), team_.dtype, x_memory_, 1.0F, /*seed=*/1);
  }

  /// Runs it once on poisoned memory, and returns a sample of its result.
  std::vector<float> sample(const Way& way, std::int64_t tokens) {
    out_memory_.fill(0xFF);
    call(way, tokens, nullptr, {.poisons = true});
    return spot_values(team_.device(), team_.dtype, rows_of(out_, 0, tokens));
  }

  /// The index of the fastest way among those whose result agrees with the first's.
  std::size_t winner(const std::vector<Way>& ways, std::int64_t tokens) {
    Times times{};
    const std::vector<float> expected = sample(ways.front(), tokens);
    for (std::size_t i = 1; i < ways.size(); ++i) {
      try {
        if (!agree(sample(ways[i], tokens), expected)) times[i] = kWrong;
      } catch (const DeviceError&) {
        // A cuBLASLt kernel may not launch on a partition. A rank cannot drop out of a call alone.
        if (team_.verdict.topology.is_group) throw;
        times[i] = kWrong;
      }
    }
    times = slowest_ranks(times);

    if (!timer_) timer_.emplace(team_.device(), /*in_lockstep=*/true);
    std::vector<std::size_t> timed;
    std::vector<Recording> recordings;
    for (std::size_t i = 0; i < ways.size(); ++i) {
      if (times[i] == kWrong) {
        note_disagreement(ways[i], ways.front(), tokens);
        continue;
      }
      timed.push_back(i);
      recordings.push_back(timer_->record(
          calls_per_timing(tokens),
          [&, i](CUstream_st* stream, int /*weight_set*/) { call(ways[i], tokens, stream); }));
    }
    const std::vector<double> medians =
        compare(recordings, {.rounds = team_.device().is_cpu() ? 1 : 3, .round_us = 0});
    for (std::size_t i = 0; i < timed.size(); ++i) times[timed[i]] = medians[i];
    times = slowest_ranks(times);

    std::size_t best = 0;
    for (const std::size_t i : timed) {
      if (times[i] < kWinningRatio * times[best]) best = i;
    }
    return best;
  }

  [[nodiscard]] double flops_at(std::int64_t tokens) const {
    ChainShape shape = team_.shape;
    shape.tokens = tokens;
    return flops(shape);
  }

 private:
  void call(Way way, std::int64_t tokens, CUstream_st* stream,
            const ParallelOverrides& overrides = {}) const {
    way.timeout_s = std::max(kBuildTimeoutS, team_.members[team_.home].options.timeout_s);
    execute(block_, way,
            {.x = rows_of(x_, 0, tokens), .out = rows_of(out_, 0, tokens), .stream = stream},
            overrides);
  }

  /// Enough that the launch of a graph does not decide.
  [[nodiscard]] int calls_per_timing(std::int64_t tokens) const {
    if (team_.device().is_cpu()) return 1;
    return static_cast<int>(std::clamp(10 * kFlopsWorthTuning / flops_at(tokens), 1.0, 4.0));
  }

  /// Weights that give NaN or overflow do so in every strategy, and leave nothing to compare.
  [[nodiscard]] bool agree(std::span<const float> result, std::span<const float> expected) const {
    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (!std::ranges::all_of(expected, is_finite)) return !std::ranges::all_of(result, is_finite);
    return relative_error(result, expected) < 3 * error_limit(team_.shape);
  }

  Times slowest_ranks(const Times& mine) {
    Times slowest{};
    for (const Times& each : ranks_.gather(mine)) {
      for (std::size_t i = 0; i < each.size(); ++i) slowest[i] = std::max(slowest[i], each[i]);
    }
    return slowest;
  }

  void note_disagreement(const Way& way, const Way& first, std::int64_t tokens) {
    std::string& reason = team_.verdict.fallback_reason;
    reason += fmt::format(
        "{}a variant of '{}' in {} micro-batches did not give the result of '{}' for {} tokens, "
        "and is not used",
        reason.empty() ? "" : "; ", name(way.plan.strategy), way.plan.micro_batches,
        name(first.plan.strategy), tokens);
  }

  const ParallelBlock::State& block_;
  Team& team_;
  Ranks& ranks_;
  Buffer x_memory_;
  Buffer out_memory_;
  Matrix x_;
  Matrix out_;
  std::optional<Timer> timer_;
};

/// Layers alternate between two shapes in most chains, so the even and the odd ones are each tuned.
gpu::CublasLtChoice tune_library(Contest& contest, const ParallelPlan& plan, std::int64_t tokens) {
  gpu::CublasLtChoice best{};
  for (int parity = 0; parity < std::min(2, plan.shape.layer_count); ++parity) {
    std::vector<Way> ways;
    for (int kernel = 0; kernel < kTriedLibraryKernels; ++kernel) {
      ways.push_back({plan, best});
      for (int layer = parity; layer < kMaxLayers; layer += 2) ways.back().library[layer] = kernel;
    }
    best = ways[contest.winner(ways, tokens)].library;
  }
  return best;
}

std::vector<ParallelPlan> candidates_at(const Team& team, std::int64_t tokens) {
  std::vector<ParallelPlan> candidates;
  for (const ParallelPlan& plan : team.plans) {
    for (const int count : micro_batch_counts(plan, tokens)) {
      candidates.push_back(make_parallel_plan(plan.shape, plan.topology, plan.strategy, count));
    }
  }
  return candidates;
}

}  // namespace

void choose_plans(const ParallelBlock::State& block, Ranks& ranks) {
  Team& team = *block.team;
  const bool is_gpu = !team.device().is_cpu();
  const std::vector<std::int64_t> counts = measured_token_counts(team);
  Contest contest(block, ranks, counts.back());
  std::vector<ParallelPlan> chosen;
  for (const std::int64_t tokens : counts) {
    const bool is_last = tokens == counts.back();
    const std::vector<ParallelPlan> candidates = candidates_at(team, tokens);
    std::vector<Way> ways;
    for (const ParallelPlan& plan : candidates) ways.push_back({plan});
    // NCCL connects anew for some sizes, which a call could not do with a peer missing.
    if (ways.size() == 1 && is_gpu && (is_last || team.nccl)) contest.sample(ways.front(), tokens);
    const ParallelPlan& best = candidates[ways.size() == 1 ? 0 : contest.winner(ways, tokens)];
    const bool is_on_cublaslt =
        is_gpu && !is_fused(best.strategy) && team.shape.precision() == Precision::k16Bit;
    if (is_on_cublaslt && contest.flops_at(tokens) > kFlopsWorthTuning) {
      team.library_choices[tokens] = tune_library(contest, best, tokens);
    }

    if (chosen.empty() || chosen.back().strategy != best.strategy ||
        chosen.back().micro_batches != best.micro_batches) {
      chosen.push_back(best);
      team.choices.push_back({0, best.strategy, best.micro_batches});
    }
    // Twice the count is halfway to the next one, as a ratio.
    team.choices.back().most_tokens = is_last ? team.max_tokens : 2 * tokens;
  }
  team.plans = std::move(chosen);
}

}  // namespace tilepipe
