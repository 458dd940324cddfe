#include "checkpoint/families.hpp"

#include <fmt/format.h>

#include <array>
#include <string>

namespace tilepipe::checkpoint {
namespace {

struct Fact {
  std::string_view families;  ///< Apart by spaces.
  std::string_view settings;  ///< The members of a JSON object.
};

// What transformers assumes for an absent key. Published configs of these families omit some.
constexpr auto kDefaults = std::to_array<Fact>({
    {"llama qwen2 qwen3 mistral mixtral", R"("hidden_size": 4096, "num_hidden_layers": 32)"},
    {"llama qwen2 qwen3 mistral mixtral phi3 qwen3_moe olmoe dbrx deepseek_v4 step3p5 step3p7",
     R"("hidden_act": "silu")"},
    {"llama", R"("intermediate_size": 11008, "mlp_bias": false)"},
    {"qwen2 qwen3", R"("intermediate_size": 22016)"},
    {"mistral mixtral", R"("intermediate_size": 14336)"},
    {"phi3", R"("hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32)"},
    {"gemma", R"("hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28,
                 "hidden_act": "gelu_pytorch_tanh")"},
    {"gemma2 gemma3", R"("hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                         "hidden_activation": "gelu_pytorch_tanh")"},
    {"gemma3n", R"("activation_sparsity_pattern": 0.95)"},
    {"gpt2", R"("n_embd": 768, "n_layer": 12, "activation_function": "gelu_new")"},
    {"gpt_oss", R"("swiglu_limit": 7, "swiglu_alpha": 1.702)"},
    {"deepseek_v2", R"("topk_method": "greedy")"},
    {"falcon", R"("activation": "gelu")"},
    {"mixtral", R"("num_local_experts": 8, "num_experts_per_tok": 2)"},
    {"qwen3_moe olmoe",
     R"("hidden_size": 2048, "num_experts_per_tok": 8, "norm_topk_prob": false)"},
    {"qwen3_moe", R"("intermediate_size": 6144, "moe_intermediate_size": 768,
                     "num_hidden_layers": 24, "num_local_experts": 128)"},
    {"olmoe", R"("intermediate_size": 2048, "num_hidden_layers": 16, "num_local_experts": 64)"},
});

// What the code does whatever the config says. Null takes away a key that the code ignores, or
// applies outside the block.
constexpr auto kFixed = std::to_array<Fact>({
    // Activations.
    {"llama qwen2 qwen3 mistral gemma phi3 mixtral qwen3_moe olmoe",
     R"("hidden_activation": null, "gated": true)"},
    {"bitnet zamba zamba2", R"("gated": true)"},
    {"gpt2 arcee jais2 nemotron nemotron_h", R"("gated": false)"},
    {"gemma openai-gpt", R"("gelu_means_tanh": true)"},
    {"lfm2 lfm2_moe gpt_oss minimax_m3 minimax_m3_vl", R"("hidden_act": "silu")"},
    {"bloom", R"("hidden_act": "gelu_new")"},
    {"mpt", R"("hidden_act": "gelu")"},
    {"ctrl", R"("hidden_act": "relu")"},
    {"gpt_oss minimax_m3 minimax_m3_vl", R"("swiglu_up_offset": 1)"},
    {"deepseek_v4 glm5_next hy_v4", R"("swiglu_alpha": 1, "swiglu_up_offset": 0)"},
    {"hy_v4", R"("clamps_only_experts": true)"},
    {"minimax", R"("mlp_alpha_factor": null, "mlp_beta_factor": null)"},

    // Sizes and tensors.
    {"mamba mamba2 falcon_mamba", R"("has_no_mlp": true)"},
    {"qwen2 qwen3 mistral gemma gemma2 gemma3 phi3 nanochat mpt gpt_neox_japanese",
     R"("mlp_bias": false)"},
    {"gpt2 big_bird bigbird_pegasus recurrent_gemma", R"("mlp_bias": true)"},
    {"gpt2", R"("intermediate_size": null, "hidden_act": null)"},
    {"gpt2 gpt-sw3 openai-gpt imagegpt", R"("stores_inputs_first": true)"},
    {"recurrent_gemma moshi", R"("width_counts_gate_and_up": true)"},
    {"mixtral olmoe", R"("moe_intermediate_size": null)"},
    {"mixtral olmoe qwen3_moe", R"("n_shared_experts": 0)"},
    {"llama4", R"("n_shared_experts": 1)"},
    {"gpt_oss", R"("experts_have_bias": true, "interleaves_gate_and_up": true)"},
    {"deepseek_v4", R"("gate_bias_chooses": true)"},

    // Routers. Like tensors serve unlike routers, so none is assumed.
    {"mixtral minimax qwen3_5_moe qwen3_vl_moe gpt_oss ernie4_5_moe hunyuan_v1_moe granitemoe "
     "granitemoe_swa granitemoehybrid granitemoeshared",
     R"("scoring_func": "softmax", "norm_topk_prob": true, "routed_scaling_factor": 1,
        "n_group": 1)"},
    {"qwen2_moe qwen3_moe qwen3_next qwen4_exp olmoe flex_olmo mellum jamba",
     R"("scoring_func": "softmax", "routed_scaling_factor": 1, "n_group": 1)"},
    {"deepseek_v2 deepseek_ocr2 mistral4", R"("scoring_func": "softmax")"},
    {"mistral4", R"("topk_method": "noaux_tc")"},
    {"deepseek_v3 deepseek_v32 glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa glm5_next kimi_linear "
     "nemotron_h dots1 axk2 exaone_moe hy_v4 mimo_v2_flash solar_open",
     R"("scoring_func": "sigmoid", "topk_method": "noaux_tc")"},
    {"afmoe hy_v3 laguna minimax_m2 minimax_m3 minimax_m3_vl step3p5 step3p7 lfm2_moe llama4",
     R"("scoring_func": "sigmoid", "n_group": 1)"},
    {"afmoe hy_v3 laguna minimax_m2 minimax_m3 minimax_m3_vl step3p5 step3p7 deepseek_v4",
     R"("norm_topk_prob": true)"},
    {"jamba deepseek_v2 deepseek_ocr2 llama4", R"("norm_topk_prob": false)"},
    {"minimax_m2 llama4 cohere2_moe", R"("routed_scaling_factor": 1)"},
    {"deepseek_v4 cohere2_moe", R"("n_group": 1)"},
    {"llama4", R"("moe_apply_router_weight_on_input": true)"},
    {"axk1", R"("unsupported_experts": "end in a norm")"},
    {"phimoe", R"("unsupported_experts": "are routed by SparseMixer")"},
});

bool holds_for(const Fact& fact, std::string_view family) {
  return fmt::format(" {} ", fact.families).find(fmt::format(" {} ", family)) != std::string::npos;
}

nlohmann::json settings_of(const Fact& fact) {
  return nlohmann::json::parse(fmt::format("{{{}}}", fact.settings));
}

}  // namespace

void add_family_settings(std::string_view model_type, nlohmann::json& config) {
  if (model_type.ends_with("_text")) model_type.remove_suffix(std::string_view("_text").size());
  for (const Fact& fact : kDefaults) {
    if (!holds_for(fact, model_type)) continue;
    const nlohmann::json defaults = settings_of(fact);
    config.insert(defaults.begin(), defaults.end());
  }
  for (const Fact& fact : kFixed) {
    if (holds_for(fact, model_type)) config.merge_patch(settings_of(fact));
  }
}

}  // namespace tilepipe::checkpoint
