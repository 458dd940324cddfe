"""`tilepipe run` on 4-bit checkpoints, against the dequantisation of their own libraries."""

import json
import shutil
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import tilepipe
from library_checkpoints import COMPRESSED, MLP, SAMPLES, compress, sample_result, save_gpt_oss
from run_verb import TinyLlama, refusal, relative_error, run_layer
from tiny_models import HIDDEN, make_model

pytestmark = pytest.mark.usefixtures("_inference")


class Folder:
    """A checkpoint that a test edits."""

    def __init__(self, path, sample=None):
        if sample is not None:
            shutil.copytree(SAMPLES / sample, path)
        self.path, self.config = path, json.loads((path / "config.json").read_text())
        self.tensors = {n: t.clone() for n, t in load_file(path / "model.safetensors").items()}

    def save(self):
        (self.path / "config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, self.path / "model.safetensors")
        return self.path


def random_x(width=HIDDEN):
    return torch.randn(7, width).bfloat16().float()


def assert_gives(cli, folder, x, expected, *flags, device="cpu", rounded_to="fp16"):
    y, report = run_layer(cli, folder, 0, x.numpy(), folder.parent, *flags, device=device)
    limit = 1.5e-3 if report["dtype"] == rounded_to == "fp16" else 8e-3
    assert relative_error(y, expected.numpy()) < limit
    return report


def block_result(folder, x, **keywords):
    """Of transformers' own block, in FP32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **keywords).float()
    result = model.model.layers[0].mlp(x[None])
    return (result[0] if isinstance(result, tuple) else result).view_as(x)


@pytest.mark.parametrize(
    ("sample", "precisions", "dtype"),
    [
        ("awq", ["int4_g32"], "fp16"),
        ("gptq", ["int4_row"], "fp16"),
        ("gptq_v2", ["int4_row", "int4_g64"], "fp16"),
        ("gptq_act_order", ["int4_g32"], "fp16"),
        ("compressed_act_order", ["int4_g32"], "fp16"),
        ("modelopt", ["nvfp4"], "bf16"),
    ],
)
def test_the_libraries_own_files(cli, device, tmp_path, sample, precisions, dtype):
    folder, x = Folder(tmp_path / sample, sample).path, random_x()
    report = assert_gives(cli, folder, x, sample_result(sample, x), device=device)
    assert (report["precisions"], report["dtype"], report["dequantized"]) == (precisions, dtype, [])
    expected = sample_result(sample, x)
    report = assert_gives(cli, folder, x, expected, "--precision", "fp16", rounded_to=dtype)
    assert report["dequantized"] == sorted(precisions)
    assert "not quantised again" in refusal(cli, "--model", folder, "--precision", "mxfp4")


def compressed_copy(folder, schemes):
    """Packs each matrix of the MLP as a linear layer. The folder keeps the library's expansion."""
    wide, layers = Folder(folder), nn.Module()
    packed = Folder(shutil.copytree(folder, folder.with_name("packed")))
    names = [each for each in wide.tensors if each.startswith(MLP) and "_proj.weight" in each]
    for name in names:
        layer = nn.Linear(*wide.tensors[name].mT.shape, bias=False)
        layer.weight.data = packed.tensors.pop(name)
        layers.add_module(name.removesuffix(".weight").replace(".", "/"), layer)
    compressor = compress(layers, schemes)
    packed.tensors |= {n.replace("/", "."): t.clone() for n, t in layers.state_dict().items()}
    compressor.update_config(packed.save())
    compressor.decompress_model(layers)
    wide.tensors |= {
        name: layer.weight for name, layer in zip(names, layers.children(), strict=True)
    }
    wide.save()
    return packed.path


SIZES = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 256)


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("llama", kind) for kind in COMPRESSED]
    + [(each, kind) for each in ("phi3", "qwen3_moe") for kind in ("int4-zeros", "nvfp4", "mxfp4")],
)
def test_compressed_tensors(cli, device, tmp_path, model_type, kind):
    make_model(model_type, **SIZES, num_hidden_layers=1).save_pretrained(tmp_path / "wide")
    folder, x = compressed_copy(tmp_path / "wide", {"proj": COMPRESSED[kind]}), random_x(256)
    report = assert_gives(cli, folder, x, block_result(tmp_path / "wide", x), device=device)
    assert report["precision"].startswith(kind.split("-")[0])
    assert report["dequantized"] == []


@pytest.mark.parametrize(
    ("other", "dequantized"), [("W4A16_ASYM", []), ("NVFP4", ["int4", "nvfp4"])]
)
def test_experts_in_two_formats(cli, tmp_path, other, dequantized):
    make_model("qwen3_moe", **SIZES, num_hidden_layers=1).save_pretrained(tmp_path / "wide")
    folder = compressed_copy(tmp_path / "wide", {"experts/[02]": "W4A16", "experts/[13]": other})
    x = random_x(256)
    report = assert_gives(cli, folder, x, block_result(tmp_path / "wide", x))
    assert report["dequantized"] == dequantized


def test_gpt_oss(cli, device, tmp_path):
    save_gpt_oss(folder := tmp_path / "model")
    x, config = random_x(), transformers.Mxfp4Config(dequantize=True)
    expected = block_result(folder, x, quantization_config=config)
    report = assert_gives(cli, folder, x, expected, device=device)
    assert (report["precision"], report["dequantized"]) == ("mxfp4", [])


@pytest.mark.parametrize(("sample", "dequantized"), [("awq", []), ("gptq_act_order", ["int4_g32"])])
def test_experts_of_awq_and_gptq(cli, tmp_path, sample, dequantized):
    """Both are the sample's block without its biases, which AutoGPTQ would save as zeros."""
    dense, saved, x = (
        Folder(tmp_path / "dense", sample),
        Folder(tmp_path / "moe", sample),
        random_x(),
    )
    for name in [each for each in dense.tensors if each.endswith("bias")]:
        dense.tensors[name].zero_()
    expected, _ = run_layer(cli, dense.save(), 0, x.numpy(), tmp_path)
    saved.config |= {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}
    saved.config["mlp_bias"] = False
    saved.tensors = {f"{MLP}gate.weight": torch.randn(2, HIDDEN)} | {
        name.replace(MLP, f"{MLP}experts.{expert}."): each.clone()
        for name, each in dense.tensors.items()
        for expert in range(2)
    }
    report = assert_gives(cli, saved.save(), x, torch.from_numpy(expected))
    assert report["dequantized"] == dequantized


def test_gate_and_up_in_two_activation_orders(cli, tmp_path):
    saved, x = Folder(tmp_path / "model", "gptq_act_order"), random_x()
    saved.tensors[f"{MLP}gate_proj.g_idx"] = saved.tensors[f"{MLP}gate_proj.g_idx"].roll(1)
    expected, _ = run_layer(cli, saved.save(), 0, x.numpy(), tmp_path, "--precision", "fp16")
    report = assert_gives(cli, saved.path, x, torch.from_numpy(expected))
    assert report["precisions"] == ["fp16", "int4_g32"]


@pytest.mark.parametrize(
    ("sample", "settings", "words"),
    [
        ("awq", {"version": "gemv"}, 'the version "gemv"'),
        ("awq", {"quant_method": "auto-round"}, 'the quant_method "auto-round"'),
        ("gptq", {"checkpoint_format": "marlin"}, 'the checkpoint_format "marlin"'),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"rotation": "hadamard"}, 'the rotation "hadamard"'),
        ("gptq", {"adapter": {"name": "lora"}}, "the adapter"),
        ("gptq", {"quant_method": "awq", "format": None, "checkpoint_format": None}, "qweight' is"),
        ("gptq_act_order", {"meta": None}, "a zero point that has wrapped around"),
    ],
)
def test_other_settings_are_refused_by_name(cli, tmp_path, sample, settings, words):
    saved = Folder(tmp_path / "model", sample)
    saved.config["quantization_config"] |= settings
    assert words in refusal(cli, "--model", saved.save())


def test_the_first_format_of_gptq_from_another_writer(cli, tmp_path):
    saved, x = Folder(tmp_path / "model", "gptq"), random_x()
    saved.config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    assert_gives(cli, saved.save(), x, sample_result("gptq", x))


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("sample", "tensors", "reason"),
    [
        ("gptq", {"qweight": words(16, 96), "qzeros": words(1, 24)}, "integers of 8 bits"),
        ("gptq", {"qzeros": None}, "has no tensor"),
        ("gptq", {"qweight": words(16, 96).short()}, "is I16"),
        ("gptq", {"scales": torch.full((1, 96), torch.nan)}, "the scale nan in row 0"),
        ("gptq_act_order", {"g_idx": words(64)}, "g_idx does not make groups"),
        ("gptq_act_order", {"g_idx": words(8)}, "g_idx' is I32 [8] and not I32 [64]"),
        ("awq", {"scales": torch.ones(4, 96), "qzeros": words(4, 12)}, "groups of 16 columns"),
        ("awq", {"scales": torch.ones(0, 96)}, "scales' is [0, 96]"),
        ("compressed_act_order", {"weight_packed": words(96, 6)}, "integers of 3 bits"),
        ("compressed_act_order", {"weight_shape": torch.tensor([96, -2])}, "columns"),
        ("modelopt", {"pre_quant_scale": torch.ones(64)}, "up_proj.pre_quant_scale'"),
        ("modelopt", {"weight_scale": torch.ones(96, 1)}, "neither NVFP4 nor MXFP4"),
        ("modelopt", {"weight_scale": torch.ones(96, 2).to(torch.float8_e4m3fn)}, "[96, 4]"),
        ("modelopt", {"weight_scale_2": None}, "has no tensor"),
        ("modelopt", {"weight_scale_2": torch.tensor(-1.0)}, "the global scale -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_tensors_are_refused_by_name(cli, tmp_path, sample, tensors, reason):
    saved = Folder(tmp_path / "model", sample)
    saved.tensors |= {f"{MLP}up_proj.{name}": each for name, each in tensors.items()}
    saved.tensors = {name: each for name, each in saved.tensors.items() if each is not None}
    assert reason in refusal(cli, "--model", saved.save())


@pytest.mark.parametrize("recipe", ["int4", "int4_g64", "int4_g32", "int4_row", "mxfp4", "nvfp4"])
def test_a_sixteen_bit_checkpoint_is_quantised_as_in_python(cli, tmp_path, recipe):
    saved, x = TinyLlama(tmp_path / "model"), random_x(48).numpy()
    y, report = run_layer(cli, saved.folder, 0, x, tmp_path, "--precision", recipe)
    for name, weight in saved.layers[0].items():
        saved.layers[0][name] = tilepipe.quantize(weight.bfloat16(), recipe).dequantize()
    assert relative_error(y, saved.forward(x)) < 8e-3
    assert report["precision"] == recipe


def test_sixteen_bit_experts_get_a_global_scale_each(cli, tmp_path):
    model = make_model("gpt_oss", num_hidden_layers=1, shared_expert_intermediate_size=None)
    model.save_pretrained(folder := tmp_path / "model")
    x, saved = random_x(), Folder(folder)
    names = [f"{MLP}experts.{each}_proj" for each in ("gate_up", "down")]
    for name in names:
        saved.tensors[name] *= torch.tensor([1, 0.3, 0.7, 1.5]).view(-1, 1, 1)
    y, _ = run_layer(cli, saved.save(), 0, x.numpy(), tmp_path, "--precision", "nvfp4")
    for name in names:
        weight = tilepipe.quantize(saved.tensors[name].mT, "nvfp4")
        saved.tensors[name] = weight.dequantize().mT.contiguous()
    assert relative_error(y, block_result(saved.save(), x, dtype=torch.float32).numpy()) < 8e-3


def test_what_four_bits_cannot_hold_is_refused(cli, tmp_path):
    make_model("llama", intermediate_size=33).save_pretrained(tmp_path)
    assert "needs an even number" in refusal(cli, "--model", tmp_path, "--precision", "int4")
    assert "only FP8 has a format" in refusal(cli, "--model", "gpt2", "--precision", "int4:e5m2")


def test_a_four_bit_config_is_timed(cli):
    flags = ["--precision", "int4_g32,nvfp4", "--device", "cpu", "--tokens", "2", "--json", "-"]
    result = subprocess.run([cli, "bench", "--model", SAMPLES / "awq", *flags], capture_output=True)
    assert result.returncode == 0, result.stderr
    cells = json.loads(result.stdout)["cells"]
    assert [(each["precision"], each["intermediate"]) for each in cells] == [
        ("int4_g32", 96),
        ("nvfp4", 96),
    ]
    assert all(0 < each["tilepipe"]["relative_error"] < 8e-3 for each in cells)
