"""Layers of a published model, with a real sentence's activations and transformers' output.

As a program, it downloads the models that the Hugging Face cache lacks, about 820 MB in all.

A sample is a checkpoint folder of a few megabytes, cut from that cache. To run the tests on a
machine without the models, fill a folder here and point $TILEPIPE_TEST_DATA at a copy:

    python tests/python/real_models.py FOLDER
"""

import functools
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
SENTENCE = (
    "The ferry left the harbour an hour late, and by the time it reached the island the last bus "
    "had gone, so we walked the four miles to the village in the dark."
)


@dataclass(frozen=True)
class RealModel:
    name: str
    repository: str
    layer: int
    module: str
    """The MLP's name in transformers' base model."""

    def snapshot(self):
        """The whole checkpoint's folder, or None. Nothing is downloaded."""
        from huggingface_hub import try_to_load_from_cache

        paths = [try_to_load_from_cache(self.repository, file) for file in FILES]
        return Path(paths[0]).parent if all(isinstance(path, str) for path in paths) else None

    def fetch(self):
        """Downloads the model if it is missing. A failure only makes its tests skip."""
        from huggingface_hub import hf_hub_download

        if self.snapshot() is not None:
            return
        print(f"downloading {self.repository}", flush=True)
        try:
            for file in FILES:
                hf_hub_download(self.repository, file)
        except Exception as error:  # The hub, its HTTP client and the disk share no error type.
            print(f"the tests of {self.repository} will be skipped: {error}")

    def sample(self, root):
        """The sample's folder under `root`, made if need be, or None without the model."""
        folder = root / f"{self.name}-layer{self.layer}"
        if not folder.exists():
            if self.snapshot() is None:
                return None
            root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                draft = Path(scratch) / folder.name
                draft.mkdir()
                self._copy_layer(draft)
                self._record_activations(draft)
                draft.rename(folder)
        return folder

    def _keeps(self, name):
        return f"{self.module}." in name

    def _copy_layer(self, folder):
        shutil.copyfile(self.snapshot() / "config.json", folder / "config.json")
        # A BF16 call rounds the weights just so. The expected output comes from the originals.
        tensors = {
            name: tensor.bfloat16()
            for name, tensor in load_file(self.snapshot() / "model.safetensors").items()
            if self._keeps(name)
        }
        save_file(tensors, folder / "model.safetensors")

    def _record_activations(self, folder):
        def record(_module, inputs, output):
            np.save(folder / "input.npy", inputs[0].numpy())
            np.save(folder / "expected.npy", output.numpy())

        self._run_sentence({self.module: record})

    def _run_sentence(self, hooks):
        from transformers import AutoModel, AutoTokenizer

        model = AutoModel.from_pretrained(self.snapshot(), dtype=torch.float32).eval()
        for name, hook in hooks.items():
            model.get_submodule(name).register_forward_hook(hook)
        with torch.no_grad():
            model(**AutoTokenizer.from_pretrained(self.snapshot())(SENTENCE, return_tensors="pt"))


@dataclass(frozen=True)
class TwoLayers(RealModel):
    """Of a Llama: all from the attention of `layer` to that of the second layer after it.

    `module` is the list of the layers. activations.safetensors holds the residual stream and what
    attention takes and returns, as `MODULE.input` or `MODULE.output`, and the rotary cos and sin.
    """

    def _modules(self):
        first, second, third = (f"{self.module}.{self.layer + step}" for step in range(3))
        entries = ("input_layernorm", *(f"self_attn.{each}_proj" for each in "qkv"))
        exits = ("self_attn.o_proj", "post_attention_layernorm", "mlp")
        return [
            *(f"{layer}.{name}" for layer in (first, second) for name in exits),
            *(f"{layer}.{name}" for layer in (second, third) for name in entries),
        ]

    def _keeps(self, name):
        return any(f"{module}." in name for module in self._modules())

    def _record_activations(self, folder):
        found = {}

        def record(name, _module, inputs, output):
            if name.endswith(("input_layernorm", "o_proj")):
                found[f"{name}.input"] = inputs[0][0]
            elif name.endswith("_proj"):
                found[f"{name}.output"] = output[0]

        def record_angles(_module, _inputs, output):
            found["cos"], found["sin"] = (each[0] for each in output)

        names = [f"{self.module}.{self.layer}.input_layernorm", *self._modules()]
        hooks = {name: functools.partial(record, name) for name in names}
        self._run_sentence(hooks | {"rotary_emb": record_angles})
        copies = {name: each.clone() for name, each in found.items()}
        save_file(copies, folder / "activations.safetensors")


GPT2 = RealModel("gpt2", "openai-community/gpt2", 5, "h.5.mlp")
SMOLLM2 = RealModel("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", 7, "layers.7.mlp")
MODELS = [GPT2, SMOLLM2]
SMOLLM2_LAYERS = TwoLayers("smollm2-two", SMOLLM2.repository, 7, "layers")

if __name__ == "__main__":
    for real_model in (*MODELS, SMOLLM2_LAYERS):
        real_model.fetch()
        if len(sys.argv) > 1:
            made = real_model.sample(Path(sys.argv[1]))
            print(made or sys.exit(f"{real_model.repository} is not in the Hugging Face cache"))
