"""Two CPU ranks that load each model of CASES in parallel and patch it: patch_ranks.py FOLDER."""

import faulthandler
import inspect
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import tilepipe
from tiny_models import LAYERS, make_model

RANKS = 2
TOKENS = torch.arange(3, 21).view(2, 9)


def load(folder, **plan):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, distributed_config=DistributedConfig(tp_size=RANKS, **plan)
    )


def over_experts(implementation):
    if "ep_size" in inspect.signature(DistributedConfig).parameters:
        return {"ep_size": RANKS, "ep_implementation": implementation}
    return {"enable_expert_parallel": True}


def assert_near(ours, theirs):
    assert (ours - theirs).float().norm() < 0.03 * theirs.float().norm()


@torch.no_grad()
def is_taken(folder, **plan):
    model = load(folder, **plan)
    expected = model(TOKENS).logits
    report = tilepipe.patch(model, strict=True)
    weights = model.get_submodule(report.patched[0]).parameters()
    assert any(type(each).__name__ == "DTensor" for each in weights)
    assert_near(model(TOKENS).logits, expected)
    assert list(report.calls.values()) == [1] * LAYERS
    tilepipe.unpatch(model)
    assert model(TOKENS).logits.equal(expected)


@torch.no_grad()
def compiles(folder):
    model = load(folder)
    block, x = model.model.layers[0].mlp, torch.linspace(-1, 1, 192).view(3, 64).bfloat16()
    expected = block(x)
    tilepipe.patch(model, strict=True)
    assert_near(torch.compile(block, backend="eager", fullgraph=True)(x), expected)


@torch.no_grad()
def one_rank_may_stay_unpatched(folder):
    model = load(folder)
    expected = model(TOKENS).logits
    if dist.get_rank() == 0:
        tilepipe.patch(model, strict=True)
    assert_near(model(TOKENS).logits, expected)


def gradients(model):
    model.zero_grad()
    model(TOKENS, labels=TOKENS).loss.backward()
    found = (each.grad for each in model.model.layers[0].mlp.parameters())
    return [each.to_local() if hasattr(each, "to_local") else each for each in found]


def trains(folder, falls_back, **plan):
    model = load(folder, **plan)
    expected = gradients(model)
    report = tilepipe.patch(model)
    for ours, theirs in zip(gradients(model), expected, strict=True):
        assert (ours - theirs).float().norm() < 0.1 * theirs.float().norm()
    assert len(report.fallbacks) == LAYERS * falls_back


def is_left_alone(folder):
    report = tilepipe.patch(load(folder))
    assert not report.patched
    assert all("tensor-parallel plan" in each for each in report.skipped.values()), report


# Each token takes every expert, as rounding would otherwise change a close choice.
EXPERTS = {"num_experts_per_tok": 4}
MODELS = {"llama": {"mlp_bias": True}, "phi3": {}, "qwen3_moe": EXPERTS, "gpt_oss": EXPERTS}
CASES = {
    "dense": lambda root: is_taken(root / "llama"),
    "compiled": lambda root: compiles(root / "llama"),
    "one-rank": lambda root: one_rank_may_stay_unpatched(root / "llama"),
    "dense-gradients": lambda root: trains(root / "llama", True),
    "gathered": lambda root: is_left_alone(root / "phi3"),
    "all-reduce": lambda root: is_taken(root / "qwen3_moe", **over_experts("all_reduce")),
    "all-to-all": lambda root: is_taken(root / "qwen3_moe", **over_experts("all_to_all")),
    "biased-experts": lambda root: is_taken(root / "gpt_oss", **over_experts("auto")),
    "expert-gradients": lambda root: trains(root / "qwen3_moe", False, **over_experts("auto")),
}


def run_cases(root, rank):
    faulthandler.dump_traceback_later(150, exit=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    store = dist.FileStore(str(root / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    # With no driver, PyTorch aborts if its first backward pass meets DTensor's fake devices.
    torch.ones((), requires_grad=True).backward()
    for name, case in CASES.items():
        try:
            case(root)
        except Exception:
            traceback.print_exc()
        else:
            print(f"{name}: passed\n", end="", flush=True)


def main(root):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for family, settings in MODELS.items():
        make_model(family, **settings).save_pretrained(root / family)
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=run_cases, args=(root, rank)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
