"""--model on one family of each kind, and by Hub id. families.py can sweep them all."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from families import judge_layer, judge_model, layers_of, shape_of, tiny_model
from run_verb import HIDDEN, TinyLlama, benched_cell, refusal, relative_error, run_layer
from test_checkpoint_layouts import edit_config

# The words of the refusal for each layer that has one.
FAMILIES = {
    "bart": {},
    "bert": {},
    "cohere2_moe": {},
    "deepseek_v2": {},
    "deepseek_v3": {},
    "deepseek_v4": dict.fromkeys([0, 1, 2], "tid2eid"),
    "ernie4_5_moe": {},
    "falcon": {},
    "gemma4_unified_text": {},
    "gpt_bigcode": {},
    "gpt_oss": {},
    "granitemoeshared": {},
    "hy_v4": {},
    "lfm2": {},
    "llama4_text": {},
    "minimax_m3_vl_text": {},
    "qwen3_next": {},
    "axk1": {1: "end in a norm", 3: "end in a norm"},
    "gemma3n_text": {0: "activation_sparsity_pattern"},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_run_is_right_or_refuses_and_bench_needs_only_the_config(cli, tmp_path, family):
    verdicts = judge_model(cli, tmp_path, tiny_model(family, unusual=True))
    for layer, (verdict, told) in verdicts.items():
        assert verdict == ("refused" if layer in FAMILIES[family] else "right"), told
        assert verdict == "right" or FAMILIES[family][layer] in told
    (tmp_path / "model.safetensors").unlink()
    cell = benched_cell(cli, tmp_path)
    reports = [told for verdict, told in verdicts.values() if verdict == "right"]
    assert FAMILIES[family] or shape_of(cell) in map(shape_of, reports)
    assert ("experts" in cell) >= any("experts" in report for report in reports)


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("apertus", '"xielu"'),
        ("bitnet", "ffn_sub_norm"),
        ("falcon_h1", "mlp_multipliers"),
        ("gemma4_text", "beside the block"),
        ("hrm_text", "more than one layer 1"),
        ("laguna", "moe_router_logit_softcapping"),
        ("nemotron_h", "fc1_latent_proj"),
        ("phimoe", "SparseMixer"),
    ],
)
def test_a_block_that_computes_something_else_is_refused(cli, tmp_path, family, words):
    tiny_model(family, unusual=True).save_pretrained(tmp_path)
    assert words in refusal(cli, "--model", tmp_path, "--layer", 1)


def test_ungated_experts_and_the_report_of_a_shared_one(cli, tmp_path):
    verdict, report = judge_model(cli, tmp_path, tiny_model("nemotron_h"))[1]
    assert verdict == "right", report
    assert (report["gated"], report["intermediate"]) == (False, 48)
    assert report["shared_expert"]["intermediate"] == 40
    assert 0 < report["shared_expert"]["relative_error"] < 1e-3


@pytest.mark.parametrize("family", ["deepseek_v3", "smollm3", "phi"])
def test_an_unknown_family_is_judged_by_its_config_and_tensors(cli, tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    told = {"model_type": "new", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    edit_config(tmp_path, lambda config: config.update(told))
    verdict, report = judge_layer(cli, tmp_path, 1, layers_of(model)[1])
    assert verdict == "right", report


def test_the_bias_that_chooses_experts_is_not_rounded(cli, tmp_path):
    model = tiny_model("glm4_moe")
    layer = layers_of(model)[1]
    layer.mlp.gate.e_score_correction_bias += 1000
    model.save_pretrained(tmp_path)
    verdict, report = judge_layer(cli, tmp_path, 1, layer)
    assert verdict == "right", report


def test_a_merged_gate_and_up_with_biases(cli, tmp_path):
    model = tiny_model("modernbert-decoder", mlp_bias=True)
    verdict, report = judge_model(cli, tmp_path, model)[1]
    assert verdict == "right", report
    assert report["bias"]


def test_a_norm_between_loose_projections_is_refused(cli, tmp_path):
    tiny_model("opt").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"model.decoder.layers.0.inner_norm.weight": torch.ones(96)}, file)
    assert "inner_norm" in refusal(cli, "--model", tmp_path)


def test_a_decoder_of_something_else_is_not_the_language_model(cli, tmp_path):
    model = TinyLlama(tmp_path / "model")
    for name, tensor in list(model.layers[0].items()):
        model.layers[0][name.replace("model", "mask_decoder")] = tensor.clone()
    model.save()
    assert "more than one layer 0" in refusal(cli, "--model", model.folder)


def test_a_lost_gate_does_not_make_a_block_ungated(cli, tmp_path):
    model = TinyLlama(tmp_path / "model")
    model.config["model_type"] = "new"
    del model.layers[0]["model.layers.0.mlp.gate_proj.weight"]
    model.save()
    assert "no tensor 'model.layers.0.mlp.gate_proj" in refusal(cli, "--model", model.folder)


def test_simulate_takes_a_width_that_each_layer_derives(cli, tmp_path):
    config = {"model_type": "nemotron-nas", "hidden_size": 8192, "hidden_act": "silu"}
    config |= {"intermediate_size": None, "block_configs": [{"ffn": {"ffn_mult": 2.625}}]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = subprocess.check_output([cli, "simulate", "--model", tmp_path, "--json", "-"])
    assert '"intermediate": 14336' in json.dumps(json.loads(report))


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_a_hub_id_in_the_cache(cli, tmp_path, variable, below):
    from huggingface_hub import snapshot_download

    repository = tmp_path / below / "models--us--tiny"
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text("b" * 40)
    _, model, _ = (TinyLlama(repository / "snapshots" / (letter * 40)) for letter in "abc")
    found = snapshot_download("us/tiny", cache_dir=tmp_path / below, local_files_only=True)
    assert found == str(model.folder)

    others = ("HF_", "HUGGINGFACE_", "XDG_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(others)}
    env[variable] = str(tmp_path)
    x = np.random.default_rng(0).normal(size=(3, HIDDEN))
    y, report = run_layer(cli, "us/tiny", 1, x, tmp_path, env=env)
    assert relative_error(y, model.forward(x, layer=1)) < 1e-2
    assert report["model"] == "us/tiny"
    flags = ["--model", "us/tiny", "--json", model.config_file]
    assert "part of the checkpoint" in refusal(cli, *flags, env=env)
    assert "Hugging Face cache" in refusal(cli, "--model", "us/other", env=env)
