"""Where tilepipe is faster than vLLM's own path. Everywhere else, that path runs."""

import hashlib
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tilepipe._agreement import Declined
from tilepipe._graph_spans import MOST_FP8_TOKENS, MOST_TOKENS
from tilepipe._options import Options


@dataclass(frozen=True)
class Limits:
    """The defaults are where a server wins on an H100."""

    dense_max_tokens: int = MOST_TOKENS
    dense_fp8_max_tokens: int = MOST_FP8_TOKENS
    dense_prefill_min_tokens: int = 2048
    # These two replace collectives, where that measures faster.
    summed_max_tokens: int = MOST_TOKENS
    spread_experts: bool = True
    # Larger steps may have padding rows, whose experts vLLM skips and `layer` would read.
    expert_layer_max_tokens: int = 2
    expert_layer_fp8_max_tokens: int = 1
    experts_min_tokens: int = 1
    experts_fp8_min_tokens: int = 2048
    # Off, as such a layer is ours at every count, and loses at some.
    four_bit: bool = False
    # The CPU back end is there to test with, and is slower than any engine.
    allow_cpu: bool = False


def options_of_calls() -> Options:
    from vllm import envs

    return Options(batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))


def _for_any_count(limits: Limits) -> Limits:
    """A row's bits would change at a limit, so what tilepipe takes it takes at every count."""
    return replace(
        limits,
        dense_max_tokens=limits.dense_max_tokens and sys.maxsize,
        dense_fp8_max_tokens=limits.dense_fp8_max_tokens and sys.maxsize,
        expert_layer_max_tokens=0,
        expert_layer_fp8_max_tokens=0,
        dense_prefill_min_tokens=0,
        summed_max_tokens=0,
        spread_experts=False,
        experts_min_tokens=1,
        experts_fp8_min_tokens=1,
    )


def limits_of(config: Any, device: torch.device) -> Limits:
    """With the changes in vLLM's `additional_config["tilepipe"]`."""
    if not isinstance(config.additional_config, dict):
        raise Declined("additional_config is no dict, so the compile cache cannot tell us apart")
    given = config.additional_config.get("tilepipe", {})
    kinds = {name: type(default) for name, default in asdict(Limits()).items()}
    if not isinstance(given, dict) or any(
        type(value) is not kinds.get(name) or value < 0 for name, value in given.items()
    ):
        wanted = ", ".join(f"{name} ({kind.__name__})" for name, kind in kinds.items())
        raise Declined(f"its settings are {given!r}, but may only be {wanted}, and not negative")
    if device.type == "cuda" and "H100" not in torch.cuda.get_device_name(device):
        # With faster memory, L2 limits the decode kernel at fewer tokens.
        given = {"dense_max_tokens": MOST_TOKENS // 2} | given
    limits = Limits(**given)
    return _for_any_count(limits) if options_of_calls().batch_invariant else limits


def mark_compile_cache(config: Any, key: str, settings: object) -> None:
    """vLLM hashes `additional_config` into its cache's key. This adds all that shapes a graph."""
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    config.additional_config = config.additional_config | {key: digest.hexdigest()}


def require_suitable(config: Any, device: torch.device, limits: Limits) -> None:
    """Declines an engine in which no layer at all may be taken."""
    if config.lora_config is not None:
        raise Declined("LoRA is enabled, and it would bypass the adapters")
    if config.model_config.dtype not in (torch.bfloat16, torch.float16):
        raise Declined(f"the model is {config.model_config.dtype}, not BF16 or FP16")
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise Declined("weights are offloaded")
    if config.parallel_config.enable_elastic_ep:
        raise Declined("elastic expert parallelism replaces layers while serving")
    if device.type == "cuda":
        if torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
            raise Declined(f"it is only faster on Hopper, not {torch.cuda.get_device_name(device)}")
    elif not (device.type == "cpu" and limits.allow_cpu):
        raise Declined(f"it is only faster on Hopper, not on the {device.type}")
