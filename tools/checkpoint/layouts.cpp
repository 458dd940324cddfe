#include "checkpoint/layouts.hpp"

#include <array>

namespace tilepipe::checkpoint {
namespace {

constexpr auto kDecoderPrefixes = std::to_array<std::string_view>({
    "model.layers.",
    "layers.",
    // A decoder inside a multimodal model.
    "language_model.model.layers.",
    "model.language_model.layers.",
    "language_model.layers.",
});
constexpr auto kGpt2Prefixes = std::to_array<std::string_view>({"transformer.h.", "h."});

constexpr Layout decoder(std::string_view model_type, std::int64_t hidden,
                         std::int64_t intermediate, std::int64_t layers,
                         Setting<std::string_view> activation = {"hidden_act", "silu"}) {
  return {.model_type = model_type,
          .hidden = {"hidden_size", hidden},
          .intermediate = {"intermediate_size", intermediate},
          .layers = {"num_hidden_layers", layers},
          .activation = activation,
          .layer_prefixes = kDecoderPrefixes};
}

constexpr Layout llama() {
  Layout layout = decoder("llama", 4096, 11008, 32);
  layout.bias_key = "mlp_bias";
  return layout;
}

constexpr Layout first_gemma() {
  Layout layout = decoder("gemma", 3072, 24576, 28, {"hidden_act", "gelu_pytorch_tanh"});
  layout.gelu_means_tanh = true;
  return layout;
}

/// From Gemma 2 on, a config may still carry hidden_act, which the model ignores.
constexpr Layout later_gemma(std::string_view model_type, std::string_view section = {}) {
  Layout layout = decoder(model_type, 2304, 9216, 26, {"hidden_activation", "gelu_pytorch_tanh"});
  layout.section = section;
  return layout;
}

constexpr Layout phi3() {
  Layout layout = decoder("phi3", 3072, 8192, 32);
  layout.storage = Storage::kMerged;
  return layout;
}

constexpr Layout gpt2() {
  return {.model_type = "gpt2",
          .hidden = {"n_embd", 768},
          .intermediate = {"n_inner", 0},
          .layers = {"n_layer", 12},
          .activation = {"activation_function", "gelu_new"},
          .layer_prefixes = kGpt2Prefixes,
          .storage = Storage::kConv1d};
}

constexpr Layout with_experts(Layout layout, Router router,
                              std::string_view width_key = "intermediate_size") {
  layout.router = router;
  layout.intermediate.key = width_key;
  return layout;
}

constexpr std::array kLayouts = {
    llama(),
    decoder("qwen2", 4096, 22016, 32),
    decoder("qwen3", 4096, 22016, 32),
    decoder("mistral", 4096, 14336, 32),
    first_gemma(),
    later_gemma("gemma2"),
    later_gemma("gemma3_text"),
    later_gemma("gemma3", "text_config"),
    phi3(),
    gpt2(),
    with_experts(decoder("mixtral", 4096, 14336, 32), {8, 2, /*always_normalises=*/true}),
    with_experts(decoder("qwen3_moe", 2048, 768, 24), {128, 8}, "moe_intermediate_size"),
    with_experts(decoder("olmoe", 2048, 2048, 16), {64, 8}),
};

}  // namespace

std::span<const Layout> layouts() {
  return kLayouts;
}

}  // namespace tilepipe::checkpoint
