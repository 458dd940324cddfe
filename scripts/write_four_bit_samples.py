"""Has other libraries write the 4-bit checkpoints in tests/python/stored/four_bit.

They are too heavy for CI, and do not fit into one environment. Name the samples whose library the
running Python has:

    python scripts/write_four_bit_samples.py SAMPLE...

    gptq, gptq_v2, gptq_act_order    gptqmodel==7.7.0
    modelopt                         nvidia-modelopt==0.49.0 transformers==5.17.0
    awq, compressed_act_order        autoawq==0.2.9 compressed-tensors==0.11.0 transformers==4.51.3

A sample is the config and the MLP's tensors of a random Llama, as the library saved them.
expected.pt holds that library's own dequantised weights, as [out, in].
"""

import functools
import importlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

SAMPLES = Path(__file__).parents[1] / "tests/python/stored/four_bit"
NAMES = ("gate_proj", "up_proj", "down_proj")
Weights = dict[str, Tensor]


def save_llama(folder: Path) -> None:
    """With a tokenizer, which the quantisers insist on."""
    sizes: Any = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=64, num_hidden_layers=1, mlp_bias=True)
    model: Any = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1).mul_(torch.rand(parameter.shape[-1]) + 0.5)
    # Groups of one sign have the zero points 0 and 15, where GPTQ's conventions wrap around.
    model.model.layers[0].mlp.up_proj.weight.data[1].abs_()
    model.model.layers[0].mlp.up_proj.weight.data[10].abs_().neg_()
    model.half().save_pretrained(folder)
    library = importlib.import_module("tokenizers")
    words = library.models.WordLevel({str(each): each for each in range(64)}, "0")
    make: Any = transformers.PreTrainedTokenizerFast
    make(tokenizer_object=library.Tokenizer(words), pad_token="0").save_pretrained(folder)


def layers_of(model: Any) -> dict[str, Any]:
    return {name: getattr(model.model.layers[0].mlp, name) for name in NAMES}


def write_gptq(source: Path, out: Path, **settings: Any) -> Weights:
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # It fails with one.
    library = importlib.import_module("gptqmodel")
    config = library.QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **settings)
    model = library.GPTQModel.load(str(source), config, dtype=torch.float16)
    texts = torch.randint(1, 64, (8, 1, 64))
    model.quantize([{"input_ids": each, "attention_mask": each > 0} for each in texts])
    model.save(str(out))
    loaded = library.GPTQModel.load(str(out), backend="gptq_torch", dtype=torch.float16)
    return {name: each.dequantize_weight().T for name, each in layers_of(loaded.model).items()}


def write_awq(source: Path, out: Path) -> Weights:
    library = importlib.import_module("awq")
    model = library.AutoAWQForCausalLM.from_pretrained(str(source))
    settings = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    # Clipping needs rows in multiples of 64.
    texts = torch.randint(1, 64, (8, 64)).tolist()
    model.quantize(None, settings, calib_data=texts, max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(str(out))
    unpack = importlib.import_module("awq.utils.packing_utils").dequantize_gemm
    layers = layers_of(model.model).items()
    return {name: unpack(each.qweight, each.qzeros, each.scales, 4, 32).T for name, each in layers}


def write_modelopt(source: Path, out: Path) -> Weights:
    library = importlib.import_module("modelopt.torch.quantization")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    library.quantize(model, library.NVFP4_DEFAULT_CFG, lambda it: it(torch.randint(64, (8, 64))))
    importlib.import_module("modelopt.torch.export").export_hf_checkpoint(model, export_dir=out)
    stored, weights = load_file(out / "model.safetensors"), {}
    for name in NAMES:
        data, scale, factor = (
            stored[f"model.layers.0.mlp.{name}.weight{end}"] for end in ("", "_scale", "_scale_2")
        )
        shape = torch.Size([len(data), 2 * data.size(1)])
        packed = library.qtensor.NVFP4QTensor(shape, torch.bfloat16, data)
        weights[name] = packed.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
    return weights


def write_compressed_act_order(source: Path, out: Path) -> Weights:
    """Newer versions refuse this variant. The order is random, and not a calibration's."""
    library = importlib.import_module("compressed_tensors.quantization")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, torch_dtype=torch.half)
    weights = {"num_bits": 4, "group_size": 32, "actorder": "group"}
    group = {"targets": ["re:.*mlp.*proj"], "weights": weights}
    library.apply_quantization_config(model, library.QuantizationConfig(config_groups={"0": group}))
    orders = {size: torch.randperm(size) for size in (64, 96)}
    for layer in layers_of(model).values():
        order = orders[layer.in_features]
        layer.weight_g_idx.copy_(order.argsort() // 32)
        groups = layer.weight[:, order].unflatten(1, (-1, 32))
        scales, _ = library.utils.calculate_qparams(
            groups.amin(2), groups.amax(2), layer.quantization_scheme.weights
        )
        layer.weight_scale.copy_(scales)
    kind = importlib.import_module("compressed_tensors").ModelCompressor
    compressor = kind.from_pretrained_model(model, None, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    compressor.decompress_model(model)
    return {name: layer.weight.data for name, layer in layers_of(model).items()}


WRITERS: dict[str, Callable[[Path, Path], Weights]] = {
    "awq": write_awq,
    "compressed_act_order": write_compressed_act_order,
    "gptq": functools.partial(write_gptq, group_size=-1, sym=True, act_group_aware=False),
    "gptq_act_order": functools.partial(write_gptq, group_size=32, sym=False, desc_act=True),
    "gptq_v2": functools.partial(write_gptq, group_size=64, sym=False, format="gptq_v2"),
    "modelopt": write_modelopt,
}


@torch.no_grad()
def write(sample: str) -> None:
    torch.manual_seed(0)
    folder = SAMPLES / sample
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        save_llama(source)
        weights = {name: each.contiguous() for name, each in WRITERS[sample](source, out).items()}
        torch.save(weights, folder / "expected.pt")
        for name in ("config.json", "hf_quant_config.json"):
            if (out / name).exists():
                shutil.copyfile(out / name, folder / name)
        (file,) = out.glob("*.safetensors")
        kept = {name: each for name, each in load_file(file).items() if ".mlp." in name}
        save_file(kept, folder / "model.safetensors")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        write(argument)
