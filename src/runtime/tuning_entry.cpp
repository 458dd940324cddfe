#include "runtime/tuning_entry.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "plan/plan_json.hpp"
#include "plan/workload.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

using nlohmann::json;

/// Raise it when a field changes its meaning, or when old winners would now be poor choices.
constexpr int kFormatVersion = 1;
constexpr int kMaxSize = std::numeric_limits<int>::max();

/// FNV-1a, since std::hash may differ between the builds that share a directory.
std::uint64_t stable_hash(std::string_view text) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001B3;
  return hash;
}

/// What an entry that names no kernel stands for.
Kernel usual_kernel(const gpu::Properties& card) {
  return card.is_hopper() ? Kernel::kHopper : Kernel::kPortable;
}

json key_of(const CacheEntry& entry) {
  json layers = json::array();
  for (const LayerShape& layer : entry.shape.chain.layers()) {
    layers.push_back({{"inputs", layer.inputs},
                      {"outputs", layer.outputs},
                      {"gated", layer.gated},
                      {"transposed", layer.transposed},
                      {"scattered_gate", layer.scattered_gate},
                      {"activation", name(layer.activation)}});
  }
  json problem = {
      {"dtype", name(entry.dtype)}, {"tokens", entry.shape.chain.tokens}, {"layers", layers}};
  // A library that predates these fields computes another name for the file, and so skips it.
  if (entry.shape.experts > 0) {
    problem.update({{"experts", entry.shape.experts}, {"top_k", entry.shape.top_k}});
  }
  if (const MainLoopTraits loop = traits(entry.shape.chain.main_loop()); loop.is_quantized())
    problem["precision"] = loop.name;
  json key = {{"gpu",
               {{"name", entry.gpu.name},
                {"sms", entry.gpu.sms},
                {"compute_capability", entry.gpu.compute_capability}}},
              {"problem", problem}};
  if (entry.kernel != usual_kernel(entry.gpu)) key["kernel"] = name(entry.kernel);
  return key;
}

void expect(bool condition) {
  if (!condition) throw std::invalid_argument("not a valid cache entry");
}

int integer(const json& value, int least, int most) {
  expect(value.is_number_unsigned() && value >= least && value <= most);
  return value.get<int>();
}

ChainShape read_shape(const json& problem) {
  const json& layers = problem.at("layers");
  expect(!layers.empty() && layers.size() <= kMaxLayers);
  ChainShape shape{.tokens = integer(problem.at("tokens"), 1, kMaxSize)};
  for (const json& layer : layers) {
    shape.layer_storage[shape.layer_count++] = {
        .inputs = integer(layer.at("inputs"), 1, kMaxSize),
        .outputs = integer(layer.at("outputs"), 1, kMaxSize),
        .gated = layer.at("gated").get<bool>(),
        .transposed = layer.at("transposed").get<bool>(),
        .activation = parse_activation(layer.at("activation").get<std::string>()),
        .scattered_gate = layer.value("scattered_gate", false)};
  }
  if (!problem.contains("precision")) return shape;
  const auto* loop = std::ranges::find_if(kMainLoops, [&](MainLoop each) {
    return traits(each).is_quantized() && problem.at("precision") == traits(each).name;
  });
  expect(loop != kMainLoops.end());
  return with_main_loop(shape, *loop);
}

ExpertShape read_problem(const json& problem) {
  ExpertShape shape{read_shape(problem)};
  if (problem.contains("experts")) {
    shape.experts = integer(problem.at("experts"), 1, kMaxExperts);
    shape.top_k = integer(problem.at("top_k"), 1, kMaxSize);
    expect(shape.chain.layer_count == 2);
  }
  return shape;
}

Tuned read_winner(const json& root, const ExpertShape& problem) {
  const ChainShape& shape = problem.chain;
  if (problem.experts > 0 || root.contains("plan")) {
    const auto plan = root.at("plan").get<Plan>();
    expect(!(problem.experts > 0 ? find_flaw(plan, problem) : find_flaw(plan, shape)));
    return plan;
  }
  const json& candidates = root.at("cublaslt");
  expect(candidates.size() == shape.layers().size() && !traits(shape.main_loop()).is_quantized());
  gpu::CublasLtChoice choice{};
  for (int i = 0; i < shape.layer_count; ++i) {
    choice[i] = integer(candidates.at(i), 0, gpu::kCublasLtCandidates - 1);
  }
  return choice;
}

CacheEntry read_entry(const json& root) {
  const json& gpu = root.at("gpu");
  const json& problem = root.at("problem");
  const ExpertShape shape = read_problem(problem);
  CacheEntry entry{
      .gpu = {.name = gpu.at("name").get<std::string>(),
              .sms = integer(gpu.at("sms"), 1, kMaxSize),
              .compute_capability = integer(gpu.at("compute_capability"), 1, kMaxSize)},
      .dtype = parse_dtype(problem.at("dtype").get<std::string>()),
      .shape = shape,
      .tuned = read_winner(root, shape)};
  entry.kernel = parse_kernel(root.value("kernel", std::string(name(usual_kernel(entry.gpu)))));
  const bool is_for_decode = entry.kernel == Kernel::kDecode && entry.gpu.is_hopper();
  expect(is_for_decode || entry.kernel == Kernel::kPortable ||
         entry.kernel == usual_kernel(entry.gpu));
  const auto* plan = std::get_if<Plan>(&entry.tuned);
  expect(is_for_decode || plan == nullptr || !plan->is_decode);
  return entry;
}

}  // namespace

std::string file_name(const CacheEntry& entry) {
  return fmt::format("v{}-{:016x}.json", kFormatVersion, stable_hash(key_of(entry).dump()));
}

std::string to_text(const CacheEntry& entry) {
  json root = key_of(entry);
  root["format_version"] = kFormatVersion;
  root["tilepipe_version"] = TILEPIPE_VERSION;
  root["kernel"] = name(entry.kernel);
  if (const auto* plan = std::get_if<Plan>(&entry.tuned)) {
    root["plan"] = *plan;
  } else {
    const auto& choice = std::get<gpu::CublasLtChoice>(entry.tuned);
    root["cublaslt"] = std::vector(choice.begin(), choice.begin() + entry.shape.chain.layer_count);
  }
  return root.dump(2) + "\n";
}

CacheEntry parse_entry(std::string_view text) {
  int version = 0;
  try {
    const json root = json::parse(text);
    version = integer(root.at("format_version"), 1, kMaxSize);
    if (version == kFormatVersion) return read_entry(root);
  } catch (const std::exception&) {
    throw InvalidArgument("is damaged");
  }
  throw InvalidArgument(
      fmt::format("has format_version {}, but this tilepipe reads {}", version, kFormatVersion));
}

}  // namespace tilepipe
