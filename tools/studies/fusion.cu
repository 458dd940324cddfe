// `fusion`: one gated block as four launches, as two with fused epilogues, and as one pipeline.
#include <array>

#include "arrays.cuh"
#include "baselines.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::studies {
namespace {

/// Llama 3 8B's block. Even in FP8 its weights are too large to stay in L2 between calls.
constexpr std::int64_t kHidden = 4096, kIntermediate = 14336;
constexpr std::array<std::int64_t, 2> kTokenCounts{16, 2048};

/// gate = silu(gate) * up, 16 bytes to a thread.
template <typename Value, typename Wide = float>
__global__ void activate(Value* gate, const Value* up) {
  struct alignas(16) Run {
    Value values[16 / sizeof(Value)];
  };
  Run gates = reinterpret_cast<const Run*>(gate)[thread_index()];
  const Run ups = reinterpret_cast<const Run*>(up)[thread_index()];
  for (int i = 0; i < 16 / sizeof(Value); ++i) {
    const Wide value = gates.values[i];
    gates.values[i] = value / (1 + exp(-value)) * static_cast<Wide>(ups.values[i]);
  }
  reinterpret_cast<Run*>(gate)[thread_index()] = gates;
}

template <typename Value, typename Wide = float>
void launch_activation(const Array<Value>& gate, const Array<Value>& up, cudaStream_t stream) {
  activate<Value, Wide>
      <<<gate.size() * sizeof(Value) / 16 / kBlockThreads, kBlockThreads, 0, stream>>>(gate.data(),
                                                                                       up.data());
}

/// One weight, [out, in], in each format.
struct Weight {
  const Lab& lab;
  std::int64_t rows, columns;
  Array<float> fp32 = random_array(lab, rows* columns, 1 / std::sqrt(1.0F * columns));
  Array<BFloat16> bf16 = converted<BFloat16>(lab, fp32);
  Array<std::uint8_t> fp8{lab, rows* columns};
  ScaleGrid grid = scale_grid(Recipe::kFp8Block, rows, columns);
  Array<float> scale_values{lab, grid.rows* grid.columns};
  Scales scales{Recipe::kFp8Block, Fp8Format::kE4M3, scale_values.data(), grid.columns};

  void quantise() const {
    quantize({.type = WideType::kFloat32,
              .source = {fp32.data(), 1, rows, columns},
              .out = {{fp8.data(), 1, rows, columns}, scales}},
             lab.execution());
  }
  ConstMatrix view(const void* values) const { return {values, rows, columns}; }
  ConstMatrix view_in(bool is_fp8) const { return is_fp8 ? view(fp8.data()) : view(bf16.data()); }
  std::optional<ConstScales> scales_in(bool is_fp8) const {
    return is_fp8 ? std::optional<ConstScales>(scales) : std::nullopt;
  }
  Array<double> times(const Array<double>& x) const {
    return reference_product(lab, {x.data(), x.size() / columns, columns},
                             view(converted<double>(lab, fp32).data()).transposed());
  }
};

struct Block {
  const Lab& lab;
  Weight gate{lab, kIntermediate, kHidden}, up{lab, kIntermediate, kHidden};
  Weight down{lab, kHidden, kIntermediate};

  Array<double> reference(const Array<float>& x) const {
    const Array<double> wide = converted<double>(lab, x);
    const Array<double> gates = gate.times(wide), ups = up.times(wide);
    lab.run([&](cudaStream_t stream) { launch_activation<double, double>(gates, ups, stream); });
    return down.times(gates);
  }
};

template <typename Value>
Matrix rows_of(const Array<Value>& values, std::int64_t columns) {
  return {values.data(), values.size() / columns, columns};
}

Launch cublas_layer(const Weight& weight, const Array<float>& x, const Array<float>& out) {
  return cublas_product(weight.lab, WideType::kFloat32, rows_of(x, weight.columns),
                        weight.view(weight.fp32.data()).transposed(), rows_of(out, weight.rows));
}

Launch library_layer(const Weight& weight, const Array<BFloat16>& x, const Array<BFloat16>& out,
                     bool is_fp8) {
  return library_product(weight.lab, rows_of(x, weight.columns),
                         weight.view_in(is_fp8).transposed(), rows_of(out, weight.rows),
                         weight.scales_in(is_fp8));
}

/// `layer(weight, x, out)` makes the launch of one product.
template <typename Value, typename Layer>
Launch unfused(const Block& block, const Array<Value>& x, const Array<Value>& out, Layer layer) {
  const std::int64_t size = x.size() / kHidden * kIntermediate;
  const Array<Value> gates(block.lab, size), ups(block.lab, size);
  const Launch gate = layer(block.gate, x, gates), up = layer(block.up, x, ups);
  const Launch down = layer(block.down, gates, out);
  return [=](cudaStream_t stream) {
    gate(stream);
    up(stream);
    launch_activation(gates, ups, stream);
    down(stream);
  };
}

Launch fused(const Block& block, const Array<BFloat16>& x, const Array<BFloat16>& out, bool is_fp8,
             bool pipelined) {
  return library_mlp(block.lab,
                     MlpArguments{.x = rows_of(x, kHidden),
                                  .up = block.up.view_in(is_fp8),
                                  .down = block.down.view_in(is_fp8),
                                  .activation = Activation::kSilu,
                                  .gate = block.gate.view_in(is_fp8),
                                  .out = rows_of(out, kHidden),
                                  .up_scales = block.up.scales_in(is_fp8),
                                  .gate_scales = block.gate.scales_in(is_fp8),
                                  .down_scales = block.down.scales_in(is_fp8)},
                     pipelined);
}

/// The bytes that its kernels must read and write, if each reads each operand once.
double least_bytes(std::int64_t tokens, int weight_bytes, int value_bytes, bool is_fused) {
  // Unfused, x is read twice, and gate and up are each written and read on top of their product.
  const double values =
      is_fused ? 2 * kHidden + 2 * kIntermediate : 3 * kHidden + 6 * kIntermediate;
  return 3.0 * kHidden * kIntermediate * weight_bytes + tokens * values * value_bytes;
}

struct Variant {
  const char* format;
  const char* name;
  Launch launch;
  double bytes;
  double error_limit;
};

/// Every variant of the block, on one input.
struct Comparison {
  Array<float> x, out;
  Array<BFloat16> narrow_x, narrow_out;
  std::vector<Variant> variants;

  Comparison(Lab& lab, const Block& block, std::int64_t tokens)
      : x(random_array(lab, tokens * kHidden)),
        out(lab, x.size()),
        narrow_x(converted<BFloat16>(lab, x)),
        narrow_out(lab, x.size()) {
    variants.push_back({"fp32", "unfused", unfused(block, x, out, cublas_layer),
                        least_bytes(tokens, 4, 4, false), 1e-5});
    for (const bool is_fp8 : {false, true}) {
      const auto add = [&](const char* name, const Launch& launch, bool is_fused) {
        variants.push_back({is_fp8 ? "fp8" : "bf16", name, launch,
                            least_bytes(tokens, is_fp8 ? 1 : 2, 2, is_fused),
                            is_fp8 ? 8e-2 : 8e-3});
      };
      const auto layer = [is_fp8](const Weight& weight, const auto& input, const auto& output) {
        return library_layer(weight, input, output, is_fp8);
      };
      try {
        add("unfused", unfused(block, narrow_x, narrow_out, layer), false);
        add("fused", fused(block, narrow_x, narrow_out, is_fp8, false), true);
        add("pipelined", fused(block, narrow_x, narrow_out, is_fp8, true), true);
      } catch (const InvalidArgument& refusal) {
        if (!is_fp8) throw;
        lab.findings.missing.push_back(text("FP8 at %ld tokens: %s", tokens, refusal.what()));
      }
    }
  }
};

void explain_variants(Table& table, std::int64_t tokens, const char* format) {
  const auto ratio = [&](const char* variant, const char* other, const char* column) {
    return table.at({tokens, format, variant}, column) / table.at({tokens, format, other}, column);
  };
  table.say(
      "%ld tokens, %s: fusing saves %.0f%% of the bytes. Its speed-up is %.2f, that of pipelining "
      "on top %.2f, and the whole over FP32 %.1f.",
      tokens, format, 100 - 100 * ratio("fused", "unfused", "least_mb"),
      ratio("unfused", "fused", "time_us"), ratio("fused", "pipelined", "time_us"),
      table.at({tokens, "fp32"}, "time_us") / table.at({tokens, format, "pipelined"}, "time_us"));
}

void show_block(Lab& lab) {
  const Block block{lab};
  for (const Weight* weight : {&block.gate, &block.up, &block.down}) weight->quantise();
  std::vector<Comparison> comparisons;
  std::vector<Launch> all;
  for (const std::int64_t tokens : kTokenCounts) {
    for (const Variant& variant : comparisons.emplace_back(lab, block, tokens).variants)
      all.push_back(variant.launch);
  }
  const auto counted = lab.count("counted DRAM traffic", {"dram__bytes.sum"}, all);

  Table& table = lab.table(
      "block",
      text("A gated block of %ld -> %ld -> %ld, against FP64", kHidden, kIntermediate, kHidden),
      {{"tokens"},
       {"format"},
       {"way"},
       {"time_us", 1},
       {"least_mb"},
       {"dram_mb"},
       {"error", kScientific}});
  for (const Comparison& comparison : comparisons) {
    const std::int64_t tokens = comparison.x.size() / kHidden;
    const Array<double> expected = block.reference(comparison.x);
    std::vector<Launch> launches;
    std::vector<double> errors;
    for (const Variant& variant : comparison.variants) {
      comparison.narrow_out.poison();
      lab.run(launches.emplace_back(variant.launch));
      errors.push_back(errors.empty()
                           ? relative_error(lab, comparison.out.data(), expected)
                           : relative_error(lab, comparison.narrow_out.data(), expected));
      lab.check(text("%s %s at %ld tokens", variant.name, variant.format, tokens), errors.back(),
                variant.error_limit);
    }
    const std::vector<double> times_us = lab.compare_us(launches);
    for (std::size_t i = 0; i < launches.size(); ++i) {
      const Variant& variant = comparison.variants[i];
      table.add({tokens, variant.format, variant.name, times_us[i], variant.bytes / 1e6,
                 counted.empty() ? NAN : counted[table.rows.size()][0] / 1e6, errors[i]});
    }
    for (const Variant& variant : comparison.variants) {
      if (std::string_view(variant.name) == "pipelined")
        explain_variants(table, tokens, variant.format);
    }
  }
}

/// Each thread adds up the same BF16 products three times: in BF16, in FP32 and in FP64.
__global__ void long_sums(int terms, bool are_squares, std::uint32_t seed, BFloat16* bf16,
                          float* fp32, double* fp64) {
  BFloat16 narrow = 0.0F;
  float wide = 0;
  double exact = 0;
#pragma unroll 1
  for (std::int64_t i = thread_index() * terms; i < (thread_index() + 1) * terms; ++i) {
    const float factor = kernels::random_normal(seed, 2 * i);
    const BFloat16 term = factor * (are_squares ? factor : kernels::random_normal(seed, 2 * i + 1));
    narrow += term;
    wide += static_cast<float>(term);
    exact += static_cast<float>(term);
  }
  bf16[thread_index()] = narrow;
  fp32[thread_index()] = wide;
  fp64[thread_index()] = exact;
}

void show_long_sums(Lab& lab) {
  constexpr int kSums = 1024, kMostTerms = 1 << 16;
  Table& table =
      lab.table("long_sums", "The error of a sum of BF16 terms, by the format it is kept in",
                {{"kind"}, {"terms"}, {"bf16_error", kScientific}, {"fp32_error", kScientific}});
  for (const bool are_squares : {false, true}) {
    const char* kind = are_squares ? "sum of squares" : "dot product";
    for (int terms = 16; terms <= kMostTerms; terms *= 16) {
      const Array<BFloat16> bf16(lab, kSums);
      const Array<float> fp32(lab, kSums);
      const Array<double> fp64(lab, kSums);
      lab.run([&](cudaStream_t stream) {
        long_sums<<<blocks_for(kSums), kBlockThreads, 0, stream>>>(
            terms, are_squares, fresh_seed(), bf16.data(), fp32.data(), fp64.data());
      });
      const double fp32_error = relative_error(lab, fp32.data(), fp64);
      lab.check(text("an FP32 %s of %d terms", kind, terms), fp32_error, 1e-4);
      table.add({kind, terms, relative_error(lab, bf16.data(), fp64), fp32_error});
    }
    table.say("A %s of 4096 terms is %.0f%% off in BF16, and %.0e in FP32.", kind,
              100 * table.at({kind, 4096}, "bf16_error"), table.at({kind, 4096}, "fp32_error"));
  }
}

}  // namespace

void study_fusion(Lab& lab) {
  show_block(lab);
  show_long_sums(lab);
}

}  // namespace tilepipe::studies
