"""`tilepipe run`: its flags, its input and output files, and its messages."""

import io
import json
import os
import re
import resource
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

from run_verb import HIDDEN, TinyLlama, refusal, relative_error, run, run_layer, succeed

SMALL_BLOCK = ["--hidden", 72, "--intermediate", 200, "--activation", "gelu"]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    return TinyLlama(tmp_path / "model")


@pytest.fixture
def x(tmp_path):
    values = torch.randn(5, HIDDEN).numpy()
    np.save(tmp_path / "x.npy", values)
    return values


@pytest.fixture
def model_and_input(model, x, tmp_path):
    return ["--model", model.folder, "--input", tmp_path / "x.npy"]


@pytest.fixture
def refused(cli, model_and_input, tmp_path):
    """Runs layer 0 over an existing output, which must survive, and returns the message."""

    def call(*arguments, **options):
        output = tmp_path / "y.npy"
        output.write_text("precious")
        before = set(tmp_path.iterdir())
        message = refusal(cli, *model_and_input, "--output", output, *arguments, **options)
        assert output.read_text() == "precious"
        assert set(tmp_path.iterdir()) == before
        return message

    return call


def test_version_is_that_of_the_reports(cli):
    report = json.loads(succeed(cli, *SMALL_BLOCK, "--json", "-").stdout)
    version = subprocess.check_output([cli, "--version"], text=True)
    assert version == f"tilepipe {report['tilepipe_version']}\n"
    assert report["format_version"] == 1


def test_random_block_is_checked_and_timed(cli, device, tmp_path):
    flags = ["--gated", "--bias", "--tokens", 131, "--dtype", "fp16", "--json", tmp_path / "r.json"]
    text = succeed(cli, *SMALL_BLOCK, *flags, device=device).stdout.decode()
    report = json.loads((tmp_path / "r.json").read_text())
    expected = {"tokens": 131, "dtype": "fp16", "gated": True, "bias": True, "passed": True}
    assert {key: report[key] for key in expected} == expected
    assert 0 < report["relative_error"] < 1e-3
    assert report["latency_us"] > 0
    assert (report["backend"] == "cpu") == (report["gpu"] is None) == (device == "cpu")
    assert re.search(f"back end +{report['backend']}", text)


def test_without_a_gpu_a_preset_runs_on_the_cpu_and_says_why(cli):
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = succeed(cli, "--model", "SmolLM2-135M", "--tokens", 2, device=None, env=no_gpu)
    assert "576 -> 1536 -> 576, gated silu" in result.stdout.decode()
    assert re.search(r"cpu, because there is no GPU: \w", result.stdout.decode())
    assert "no GPU" in refusal(cli, *SMALL_BLOCK, device="cuda", env=no_gpu)


def test_zero_random_tokens(cli):
    assert json.loads(succeed(cli, *SMALL_BLOCK, "--tokens", 0, "--json", "-").stdout)["passed"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a problem"),
        (["--model", "llama9"], "llama3-8b"),
        (["--model", __file__], "name the folder"),
        (["--model", "gpt2", "--layer", 3], "checkpoint folder"),
        (["--model", "gpt2", *SMALL_BLOCK], "excludes"),
        (["--hidden", 8], "requires"),
        ([*SMALL_BLOCK[:-1], "tanh"], "gelu_tanh"),
        ([*SMALL_BLOCK, "--tokens", -1], "whole number"),
        ([*SMALL_BLOCK, "--tokens", "010"], "leading zeros"),
        ([*SMALL_BLOCK, "--tokens", 1, 2], "not expected"),
        ([*SMALL_BLOCK, "--dtype", "fp8"], "bf16"),
        ([*SMALL_BLOCK, "--timeout-s", 0], "--timeout-s: '0' must be a positive"),
        ([*SMALL_BLOCK, "--device", "cuda:x"], "cuda:N"),
    ],
    ids=lambda value: value.replace("cuda", "gpu") if isinstance(value, str) else "",
)
def test_bad_flags(cli, arguments, words):
    assert words in refusal(cli, *arguments, device=None)


def test_checkpoint_without_an_input_gets_a_random_one(cli, model):
    result = succeed(cli, "--model", model.folder, "--tokens", 7, "--output", "-")
    y = np.load(io.BytesIO(result.stdout))
    assert y.shape == (7, HIDDEN)
    assert y.std() > 0.1


@pytest.mark.parametrize(
    ("dtype", "order", "version", "leading"),
    [
        ("<f2", "C", (1, 0), (5,)),
        (">f2", "F", (2, 0), (5,)),
        ("<f4", "F", (3, 0), (2, 3)),
        (">f4", "C", (1, 0), ()),
        ("<f8", "C", (2, 0), (2, 1, 3)),
        (">f8", "F", (1, 0), (400,)),
    ],
)
def test_every_form_of_npy_is_read_from_a_pipe(cli, model, dtype, order, version, leading):
    x = torch.randn(*leading, HIDDEN).numpy().astype(dtype, order=order)
    stream = io.BytesIO()
    np.lib.format.write_array(stream, x, version=version)
    flags = ["--model", model.folder, "--input", "/dev/stdin", "--output", "/dev/stdout"]
    y = np.load(io.BytesIO(succeed(cli, *flags, input=stream.getvalue()).stdout))
    assert y.dtype == np.float32
    assert relative_error(y, model.forward(x)) < 1.5e-2


def test_zero_tokens(cli, device, model, tmp_path):
    y, _ = run_layer(cli, model.folder, 0, np.zeros((2, 0, HIDDEN)), tmp_path, device=device)
    assert y.shape == (2, 0, HIDDEN)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((HIDDEN, 5)), f"[{HIDDEN}, 5], but its last dimension"),
        (np.float32(1), "last dimension"),
        (np.zeros((5, HIDDEN), dtype=np.int64), "'<i8'"),
        (np.full((5, HIDDEN), np.nan), "nan at element 0"),
        (np.full((5, HIDDEN), 1e300), "too large for bf16"),
    ],
    ids=["transposed", "scalar", "integers", "nan", "huge"],
)
def test_bad_input_array(refused, tmp_path, array, words):
    np.save(tmp_path / "x.npy", array)
    assert words in refused()


def test_input_that_is_no_npy_file(refused, tmp_path):
    torch.save(torch.zeros(5, HIDDEN), tmp_path / "x.npy")
    assert "numpy.save" in refused()
    (tmp_path / "x.npy").unlink()
    assert "x.npy: cannot read: No such file" in refused()


def test_overflow_in_any_row_fails_the_run(cli, refused, model_and_input, tmp_path):
    x = torch.randn(1000, HIDDEN).numpy()
    x[1] *= 1000  # The reference samples the rows, and skips this one.
    np.save(tmp_path / "x.npy", x)
    assert "try --dtype bf16" in refused("--dtype", "fp16")
    succeed(cli, *model_and_input, "--dtype", "bf16")


def test_large_error_fails_the_run(cli, model_and_input, x, tmp_path):
    np.save(tmp_path / "x.npy", x * 1e-3)  # The hidden values then underflow in FP16.
    result = run(cli, *model_and_input, "--dtype", "fp16", "--json", "-")
    assert result.returncode == 1
    assert b"over the limit" in result.stderr
    assert json.loads(result.stdout)["passed"] is False


def test_truncated_shard(refused, model):
    model.shards[0].write_bytes(model.shards[0].read_bytes()[:-1])
    assert "model-0.safetensors: is truncated" in refused()


@pytest.mark.parametrize("name", ["model-0.safetensors", "config.json"])
@pytest.mark.parametrize(
    ("text", "words"),
    [(LFS_POINTER, "Git LFS pointer"), ("<!DOCTYPE html>", "HTML page"), ("", "empty")],
    ids=["pointer", "page", "empty"],
)
def test_failed_download(refused, model, name, text, words):
    (model.folder / name).write_text(text)
    assert re.search(f"{name}: is .*{words}", refused())


def test_only_the_layers_own_shard_must_be_there(cli, refused, model, x, tmp_path):
    model.shards[0].unlink()
    assert "model-0.safetensors: this shard is missing" in refused()
    model.shards[0].symlink_to("../blobs/1234")
    assert "target is missing" in refused()
    y, _ = run_layer(cli, model.folder, 1, x, tmp_path)
    assert relative_error(y, model.forward(x, layer=1)) < 1e-2


def test_bad_index(refused, model):
    index = model.index_file.read_text()
    model.index_file.write_text(index.replace("model-0", "model-1"))
    assert "model-1.safetensors: has no tensor" in refused()
    model.index_file.write_text(index.replace("model-0", "../model/model-0"))
    assert "not a file in its folder" in refused()
    model.index_file.write_text(index.replace("layers.0", "stages.0"))
    assert "no MLP tensors for layer 0" in refused()
    model.index_file.write_text(index[:100])
    assert "not valid JSON" in refused()
    model.index_file.rename(model.folder / "pytorch_model.bin.index.json")
    assert "convert pytorch_model.bin" in refused()


def test_bad_layer(refused):
    assert "no layer 2; its layers are 0 to 1" in refused("--layer", 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mamba"}, "no MLP block"),
        ({"mlp_multipliers": [1, 0.5]}, "has mlp_multipliers"),
        ({"swiglu_limit": 7}, "has swiglu_limit (7)"),
        ({"per_layer_config": {"00": {"hidden_act": "xielu"}}}, 'hidden_act is "xielu"'),
        ({"model_type": None}, "model_type is null"),
        ({"quantization_config": {"quant_method": "bitnet"}}, 'quant_method "bitnet"'),
        ({"hidden_act": "quick_gelu"}, 'hidden_act is "quick_gelu"'),
        ({"hidden_size": "48"}, "whole number"),
        ({"num_hidden_layers": None}, "num_hidden_layers is null"),
        ({"intermediate_size": float("nan")}, "intermediate_size is null or not finite"),
        ({"intermediate_size": 64}, "[80, 48], but config.json implies [64, 48]"),
        ({"mlp_bias": True}, "no tensor 'model.layers.0.mlp.gate_proj.bias'"),
    ],
    ids=lambda value: "" if isinstance(value, str) else "-".join(value),
)
def test_bad_config(refused, model, change, words):
    model.config |= change
    model.save()
    assert words in refused()


@pytest.mark.parametrize(
    ("name", "dtype", "words"),
    [
        (UP, torch.float8_e4m3fn, "is F8_E4M3"),
        (f"{UP}_scale_inv", torch.float32, "weight_scale_inv"),
        (UP.replace("weight", "bias"), torch.float32, "up_proj.bias"),
    ],
    ids=["fp8", "scale", "bias"],
)
def test_tensors_that_the_config_does_not_declare(refused, model, name, dtype, words):
    model.layers[0][name] = model.layers[0][UP].to(dtype, copy=True)
    model.save()
    assert words in refused()


def test_config_as_python_and_windows_write_it(cli, model, x, tmp_path):
    model.config |= {
        "note": 'a "NaN\\',
        "limits": [float("nan"), float("inf"), -float("inf")],
        "hidden_size": float(HIDDEN),
        "quantization_config": None,
    }
    model.save()
    for file in (model.config_file, model.index_file):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    y, _ = run_layer(cli, model.folder, 0, x, tmp_path)
    assert relative_error(y, model.forward(x)) < 1e-2


def test_output_may_replace_the_input(cli, model, model_and_input, x, tmp_path):
    succeed(cli, *model_and_input, "--output", tmp_path / "x.npy")
    assert relative_error(np.load(tmp_path / "x.npy"), model.forward(x)) < 1e-2


def test_redirected_standard_output_gets_the_array_alone(cli, model, model_and_input, x, tmp_path):
    with (tmp_path / "log").open("wb") as log:
        log.write(b"earlier")
        log.flush()
        result = succeed(cli, *model_and_input, "--output", "/dev/stdout", stdout=log)
    stream = io.BytesIO((tmp_path / "log").read_bytes())
    assert stream.read(7) == b"earlier"
    assert relative_error(np.load(stream), model.forward(x)) < 1e-2
    assert stream.read() == b""
    assert b"latency" in result.stderr


def test_failed_write_keeps_the_old_output(refused):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    assert "y.npy: cannot write: File too large" in refused(preexec_fn=limit_file_size)


def test_files_that_would_destroy_one_another(cli, refused, model, model_and_input, tmp_path):
    assert "same file" in refused("--json", tmp_path / "y.npy")
    assert "same file" in refused("--json", tmp_path / "x.npy")
    assert "same file" in refusal(cli, *model_and_input, "--output", "-", "--json", "/dev/stdout")
    succeed(cli, *model_and_input, "--output", "/dev/null", "--json", "/dev/null")
    assert "part of the checkpoint" in refused("--json", model.config_file)
    (tmp_path / "link").symlink_to(model.shards[1])
    assert "part of the checkpoint" in refusal(cli, *model_and_input, "--output", tmp_path / "link")


def peak_memory_bytes(*command):
    # A child's peak starts from its parent's, so a bare interpreter stands between.
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    output = subprocess.check_output([sys.executable, "-S", "-c", script, *map(str, command)])
    return 1024 * int(output)


def test_memory_grows_with_the_layer_and_not_the_checkpoint(cli, model):
    command = [cli, "run", "--device", "cpu", "--max-sms", 2, "--tokens", 1]
    small = peak_memory_bytes(*command, "--model", model.folder)

    width, layers = 2048, 32
    tensor_bytes = 4 * width * width
    model.config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers}
    model.save()
    names = [
        f"model.layers.{layer}.mlp.{name}_proj.weight"
        for layer in range(layers)
        for name in ("gate", "up", "down")
    ]
    entries = {
        name: {
            "dtype": "F32",
            "shape": [width, width],
            "data_offsets": [index * tensor_bytes, (index + 1) * tensor_bytes],
        }
        for index, name in enumerate(names)
    }
    header = json.dumps(entries).encode()
    with (model.folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + len(names) * tensor_bytes)  # 1.5 GiB, but sparse.

    large = peak_memory_bytes(*command, "--model", model.folder, "--layer", 20)
    assert large - small < 3 * tensor_bytes
