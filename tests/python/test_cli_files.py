"""The command overwrites none of its inputs, and reads the files that `from_pretrained` reads."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from run_verb import HIDDEN, TinyLlama, refusal, relative_error, run_layer

ROOT = Path(__file__).parents[2]
MODEL = "--model model --tokens 2"
#: Each ends in a flag that names an output.
WRITERS = [
    f"run {MODEL} --device cpu --output",
    f"run {MODEL} --device cpu --json",
    f"bench {MODEL} --device cpu --rounds 1 --json",
    f"tune {MODEL} --json",
    f"trace {MODEL} --device cpu --output",
    f"trace {MODEL} --devices cpu,cpu --json",
    f"simulate {MODEL} --gpus 2 --trace",
    f"simulate {MODEL} --gpus 2 --json",
]


@pytest.fixture
def command(cli, tmp_path):
    def call(line, **variables):
        return subprocess.run(
            [cli, *line.split()],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=60,
        )

    return call


@pytest.fixture
def refused(command, tmp_path):
    """Checks that a line is refused before any work, with all files kept. Returns the message."""

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def call(line, **variables):
        before = contents()
        process = command(line, **variables)
        assert (process.returncode, process.stdout) == (1, ""), process.stderr
        assert f"{line.split()[-2]} must not be the same file as" in process.stderr
        assert contents() == before
        return process.stderr

    return call


@pytest.mark.parametrize("writer", WRITERS)
def test_no_verb_overwrites_its_checkpoint(refused, tmp_path, writer):
    model = TinyLlama(tmp_path / "model")
    (model.folder / "parts").mkdir()
    model.shards[1].rename(model.folder / "parts/second")
    index = model.index_file.read_text()
    model.index_file.write_text(index.replace(model.shards[1].name, "parts/second"))
    (model.folder / "tokenizer.json").write_text("{}")
    (tmp_path / "soft").symlink_to(model.shards[0])
    os.link(model.config_file, tmp_path / "hard")
    # In the Hub's cache, a folder holds links to blobs.
    (tmp_path / "blobs").mkdir()
    model.index_file.rename(tmp_path / "blobs/1f")
    model.index_file.symlink_to("../blobs/1f")
    for output, victim in {
        "model/config.json": "config.json",
        "blobs/../model/./tokenizer.json": "tokenizer.json",
        "model/parts/second": "parts/second",
        "soft": model.shards[0].name,
        "hard": "config.json",
        "blobs/1f": model.index_file.name,
        "model/model.safetensors": "model.safetensors",  # It would win over the index.
    }.items():
        message = refused(f"{writer} {output}")
        assert f"{output}: " in message
        assert f"model/{victim} (part of the checkpoint in --model)" in message


@pytest.mark.parametrize(
    "writer", [*WRITERS, "selftest --json", "study warps --json", "study machine --output"]
)
def test_no_verb_overwrites_a_machine_file_or_the_tuning_cache(refused, tmp_path, writer):
    TinyLlama(tmp_path / "model")
    shutil.copy(ROOT / "machines/h100-nvswitch.json", tmp_path / "node.json")
    assert "$TILEPIPE_MACHINE" in refused(f"{writer} ./node.json", TILEPIPE_MACHINE="node.json")
    if "--model" in writer or "machine" in writer:
        *start, last = writer.split()
        flag = "--machine" if "--model" in writer else "--base"
        assert flag in refused(f"{' '.join(start)} {flag} node.json {last} node.json")
    entry = next(shutil.copytree(ROOT / "tests/measure/cache_v1", tmp_path / "cache").iterdir())
    assert "tuning cache" in refused(f"{writer} {entry}", TILEPIPE_CACHE_DIR="cache")


def test_two_outputs_are_not_one_file(refused, tmp_path):
    TinyLlama(tmp_path / "model")
    (tmp_path / "link").symlink_to("new")
    for writer in WRITERS:
        if not writer.endswith("--json"):
            assert f"new ({writer.split()[-1]})" in refused(f"{writer} new --json link")


def test_other_files_are_replaced(command, tmp_path):
    TinyLlama(tmp_path / "model")
    for output in ("model/report.json", "2", "cpu"):
        (tmp_path / output).write_text("old")
        assert command(f"run {MODEL} --device cpu --json {output}").returncode == 0
        assert json.loads((tmp_path / output).read_text())["passed"]


def new_model():
    import transformers  # Slow, so only the tests that need it import it.

    config = transformers.MistralConfig(
        vocab_size=16,
        hidden_size=HIDDEN,
        intermediate_size=72,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    return transformers.MistralForCausalLM(config)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def error_against_transformers(cli, tmp_path):
    @torch.no_grad()
    def compare(folder):
        import transformers

        mlp = transformers.AutoModelForCausalLM.from_pretrained(folder).model.layers[1].mlp
        x = torch.randn(5, HIDDEN)
        return relative_error(run_layer(cli, folder, 1, x.numpy(), tmp_path)[0], mlp(x).numpy())

    return compare


@pytest.mark.parametrize(
    ("shard_size", "named"),
    [("1GB", "model.tuned.safetensors"), ("30KB", "tuned.safetensors.index.json")],
)
def test_the_weights_are_those_that_transformers_takes(
    error_against_transformers, tmp_path, shard_size, named
):
    folder = tmp_path / "model"
    new_model().save_pretrained(folder, max_shard_size="30KB")
    new_model().save_pretrained(tmp_path / "variant", variant="tuned", max_shard_size=shard_size)
    for file in (tmp_path / "variant").glob("model*"):
        file.rename(folder / (named if "index" in file.name else file.name))
    assert error_against_transformers(folder) < 2e-2

    new_model().save_pretrained(tmp_path / "single")
    shutil.copy(tmp_path / "single/model.safetensors", folder)
    assert error_against_transformers(folder) < 2e-2

    edit_json(folder / "config.json", transformers_weights=named)
    assert error_against_transformers(folder) < 2e-2


@pytest.mark.parametrize(
    "fields",
    [
        {"transformers_weights": "absent.safetensors"},
        {"transformers_weights": "../model/model-0.safetensors"},
        {"transformers_weights": "adapter_model.bin"},
        {"transformers_weights": 3},
        {"configuration_files": ["config.4.0.0.json"]},
    ],
)
def test_a_config_that_points_elsewhere_is_refused(cli, tmp_path, fields):
    model = TinyLlama(tmp_path / "model")
    edit_json(model.config_file, **fields)
    assert next(iter(fields)) in refusal(cli, "--model", model.folder)


@pytest.mark.parametrize("name", ["up_proj.weight", "up_proj.bias"])
def test_a_tensor_that_the_index_hides_is_refused(cli, tmp_path, name):
    model = TinyLlama(tmp_path / "model")
    hidden = {f"model.layers.0.mlp.{name}": torch.randn(3)}
    save_file(load_file(model.shards[1]) | hidden, model.shards[1])
    assert f"{name}', but {model.index_file.name}" in refusal(cli, "--model", model.folder)


def test_an_adapter_is_refused_until_it_is_merged(cli, error_against_transformers, tmp_path):
    import peft

    model = new_model()
    model.save_pretrained(tmp_path / "beside")
    lora = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, lora)
    for folder in (tmp_path / "beside", tmp_path / "alone"):
        adapted.save_pretrained(folder)
        message = refusal(cli, "--model", folder)
        assert "adapter_config.json" in message
        assert "merge_and_unload()" in message
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert error_against_transformers(tmp_path / "merged") < 2e-2
