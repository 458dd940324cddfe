// The comparisons of `tilepipe bench`. Each prints its tables, and returns the fields of its
// report.
#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "problem.hpp"
#include "results.hpp"

namespace tilepipe::cli {

using NamedCandidates = std::vector<std::pair<std::string, Candidate>>;
using NamedResults = std::map<std::string, Measurement, std::less<>>;

struct Benchmark {
  Problem problem;
  int rounds = 0;
  /// A message for each result that failed its check.
  std::vector<std::string> wrong = {};

  /// One interleaved run of the candidates on the problem called `what`.
  NamedResults compare(const NamedCandidates& candidates, const std::string& what);
};

/// A model's random block for the most tokens, and on a GPU a baseline for it.
class DenseData {
 public:
  DenseData(const Problem& problem, const Model& model);

  RandomBlock block;
  /// cuBLASLt's best on 16-bit weights. `harness` is that of `block` at this token count.
  [[nodiscard]] Candidate baseline(Harness& harness, std::int64_t tokens,
                                   const Options& options) const;

 private:
  std::optional<RandomBlock> unquantized_;
};

template <typename Ratio>
double geometric_mean(const Json& records, Ratio ratio) {
  double log_sum = 0;
  for (const Json& record : records) log_sum += std::log(ratio(record));
  return std::exp(log_sum / static_cast<double>(records.size()));
}

/// How many times as long as `ours` the member `rival` of a record takes.
inline double speedup(const Json& record, const std::string& ours, const std::string& rival) {
  return record[rival]["latency_us"].get<double>() / record[ours]["latency_us"].get<double>();
}

/// The schedulers on models that all have experts.
Json bench_experts(Benchmark& benchmark);
/// The schedulers on a fixed set of grouped GEMMs, whatever the problem's models and tokens.
Json bench_groups(Benchmark& benchmark);
/// The strategies on several devices: the comparisons of the CTA-Pipelining paper.
Json bench_devices(Benchmark& benchmark);

}  // namespace tilepipe::cli
