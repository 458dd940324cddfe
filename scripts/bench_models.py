"""Times whole transformers models with and without `tilepipe.patch`, and compares their logits.

    python scripts/bench_models.py --json models.json
    python scripts/bench_models.py --models llama-3-8b --phases decode --modes compiled

The models have their published sizes and random BF16 weights. Compiling one is slow, so each
compiled case has its own process, which reads the same weights through CUDA IPC. They all compile
at once. Then one case runs at a time, and its two sides take turns.
"""

import argparse
import copy
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor

import tilepipe
from tilepipe._graph_replace import replace_span

FORMAT_VERSION = 1
MIN_ROUNDS = 7
# Both sides round to BF16 in every layer, and a router's near ties can fall either way.
LOGIT_TOLERANCE = 0.05
MODELS: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "llama-3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "olmoe-1b-7b": {
        "model_type": "olmoe",
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 1024,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_experts": 64,
        "num_experts_per_tok": 8,
    },
}
TINY = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}


class Case(NamedTuple):
    model: str
    phase: str
    mode: str


class Sample(NamedTuple):
    ms: float
    logits: Tensor


Side = Callable[[], Sample]
Result = dict[str, Any]


def synchronized_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def make_tokens(model: Any, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(count)
    return torch.randint(model.config.vocab_size, (1, count), generator=generator).to(model.device)


def make_model(name: str, flags: argparse.Namespace, device: str) -> Any:
    sizes = MODELS[name] | (TINY if flags.tiny else {})
    sizes["num_hidden_layers"] = flags.layers or sizes["num_hidden_layers"]
    config = transformers.AutoConfig.for_model(
        **sizes, max_position_embeddings=max(4096, flags.tokens), eos_token_id=None, pad_token_id=0
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    if "num_experts" in sizes and device != "meta":
        # Attention adds nearly the same vector to every token. Unless that stays small beside the
        # embeddings, the later layers send all tokens to the same experts.
        model.get_input_embeddings().weight.normal_()
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.mul_((2 * config.num_hidden_layers) ** -0.5)
    return model


def measure_imbalance(model: Any, tokens: int) -> float | None:
    """The busiest expert's tokens over the mean, in the layer where that is largest."""
    if not hasattr(model.config, "num_experts"):
        return None
    output = model.model(make_tokens(model, tokens), output_router_logits=True)
    choices = (each.topk(model.config.num_experts_per_tok).indices for each in output.router_logits)
    shares = (each.flatten().bincount().max().item() / each.numel() for each in choices)
    return float(max(shares) * model.config.num_experts)


def make_prefill(model: Any, case: Case, flags: argparse.Namespace) -> Side:
    tokens = make_tokens(model, flags.tokens)

    def prefill(tokens: Tensor) -> Any:
        output = model(tokens, use_cache=True, logits_to_keep=1)
        return output.logits, [(each.keys, each.values) for each in output.past_key_values.layers]

    call: Any = prefill
    if case.mode == "compiled":
        call = torch.compile(prefill, **compile_settings(flags))

    def sample() -> Sample:
        call(tokens)  # So that the clocks are those of a busy GPU.
        start = synchronized_time(model.device)
        logits = call(tokens)[0]
        elapsed = synchronized_time(model.device) - start
        return Sample(elapsed * 1e3, logits.float().cpu())

    return sample


def make_decode(model: Any, case: Case, flags: argparse.Namespace) -> Side:
    """Times the steps of `generate` itself, so each side gets the defaults that users get."""
    text = make_tokens(model, flags.context + flags.steps + 2)
    settings: dict[str, Any] = {"max_new_tokens": flags.steps + 2, "do_sample": False}
    if case.mode == "compiled":
        compilation = transformers.CompileConfig(**compile_settings(flags))
        compilation._compile_all_devices = True
        settings |= {"cache_implementation": "static", "compile_config": compilation}
    # One row for each step, whose largest value is at that step's token.
    forced = torch.nn.functional.one_hot(text[0, flags.context :], model.config.vocab_size).float()

    def sample() -> Sample:
        times: list[float] = []
        logits: list[Tensor] = []

        def record(_tokens: Tensor, scores: Tensor) -> Tensor:
            step = len(logits)
            if step in (1, flags.steps + 1):
                times.append(synchronized_time(model.device))
            logits.append(scores)
            return forced[step : step + 1]  # Both sides go on with the same text.

        prompt = text[:, : flags.context]
        model.generate(
            prompt, attention_mask=torch.ones_like(prompt), logits_processor=[record], **settings
        )
        return Sample((times[1] - times[0]) * 1e3 / flags.steps, torch.cat(logits).cpu())

    return sample


def compile_settings(flags: argparse.Namespace) -> dict[str, Any]:
    return {"backend": "eager", "mode": None} if flags.tiny else {"mode": "reduce-overhead"}


def prepare(model: Any, case: Case, patched: bool, flags: argparse.Namespace) -> Side:
    """One side of a case, warmed up, on a copy of the model that shares its weights."""
    start = time.monotonic()
    torch._dynamo.utils.counters.clear()
    model = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    if patched:
        options = tilepipe.Options(kernel="decode") if flags.no_layer else None
        report = tilepipe.patch(model, options=options)
        if len(report.patched) != model.config.num_hidden_layers:
            raise RuntimeError(str(report))
    sample = (make_prefill if case.phase == "prefill" else make_decode)(model, case, flags)
    with mock.patch("tilepipe._patch_compile.replace_span", wraps=replace_span) as spy:
        for _ in range(2 if case.mode == "compiled" else 1):
            sample()
    line = f"{' '.join(case)}, {'patched' if patched else 'unpatched'}: "
    line += f"warm after {time.monotonic() - start:.0f} s"
    if case.mode == "compiled":
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        line += f", {graphs} compiled graphs, {skips} of them without a CUDA graph"
        line += f", {spy.call_count} blocks compiled to `layer`"
    print(line, flush=True)
    return sample


def race(case: Case, sides: list[Side], seconds: float) -> Result:
    """The first side is the unpatched one. Each goes first in every other round."""
    times: list[list[float]] = [[], []]
    logits = {}
    deadline = time.monotonic() + seconds
    while len(times[0]) < MIN_ROUNDS or time.monotonic() < deadline:
        for side in (1, 0) if len(times[0]) % 2 else (0, 1):
            elapsed_ms, logits[side] = sides[side]()
            times[side].append(elapsed_ms)
    tilepipe.check()
    plain, patched = map(statistics.median, times)
    difference = ((logits[1] - logits[0]).norm() / logits[0].norm()).item()
    print(
        f"{case.model:14}{case.phase:9}{case.mode:10}{plain:9.3f} ms{patched:9.3f} ms"
        f"{plain / patched:8.3f}x{difference:10.2%}",
        flush=True,
    )
    samples = {"unpatched_ms": times[0], "patched_ms": times[1]}
    return case._asdict() | samples | {"speedup": plain / patched, "logit_difference": difference}


def prepare_race(model: Any, case: Case, flags: argparse.Namespace) -> Callable[[], Result]:
    sides = [prepare(model, case, patched, flags) for patched in (False, True)]
    return lambda: race(case, sides, flags.seconds)


@torch.no_grad()
def serve(pipe: Connection, case: Case, flags: argparse.Namespace) -> None:
    model = make_model(case.model, flags, "meta")
    for name, tensor in pipe.recv().items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)
    run = prepare_race(model, case, flags)
    pipe.send("ready")
    pipe.recv()
    pipe.send(run())
    pipe.poll(None)  # Exiting now would disturb the next case.


class Worker:
    """A case in a process of its own."""

    def __init__(self, case: Case, flags: argparse.Namespace) -> None:
        context = torch.multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, case, flags))
        self.process.start()
        theirs.close()

    def share(self, model: Any) -> None:
        parameters = model.named_parameters(remove_duplicate=False)
        self.pipe.send(dict(itertools.chain(parameters, model.named_buffers())))

    def is_ready_by(self, deadline: float) -> bool:
        try:
            return self.pipe.poll(max(deadline - time.monotonic(), 0)) and bool(self.pipe.recv())
        except EOFError:
            return False

    def __call__(self) -> Any:
        self.pipe.send("your turn")
        return self.pipe.recv()


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = {"models": MODELS, "phases": ("prefill", "decode"), "modes": ("eager", "compiled")}
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=list(values))
    parser.set_defaults(models=["llama-3.2-1b", "olmoe-1b-7b"])
    parser.add_argument("--no-layer", action="store_true", help="compiled blocks stay `mlp`")
    parser.add_argument("--tokens", type=int, default=4096, help="of the prefill")
    parser.add_argument("--context", type=int, default=128, help="the tokens before decoding")
    parser.add_argument("--steps", type=int, default=16, help="decoded tokens in one sample")
    parser.add_argument("--seconds", type=float, default=3, help="of taking samples, in each case")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--setup-limit-s", type=float, default=900, help="drops slower cases")
    parser.add_argument("--tiny", action="store_true", help="tries this script out on the CPU")
    parser.add_argument("--json", type=Path, help="also writes every sample to this file")
    flags = parser.parse_args()
    if not flags.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU; --tiny runs small models on the CPU")
    return flags


@torch.no_grad()
def main() -> int:
    flags = parse_flags()
    start = time.monotonic()
    device = "cpu" if flags.tiny else "cuda"
    cases = [Case(*each) for each in itertools.product(flags.models, flags.phases, flags.modes)]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    workers = {case: Worker(case, flags) for case in cases if case.mode == "compiled"}
    try:
        models = {name: make_model(name, flags, device) for name in flags.models}
        print(f"made the models in {time.monotonic() - start:.0f} s", flush=True)
        for case, worker in workers.items():
            worker.share(models[case.model])
        races = {
            case: prepare_race(models[case.model], case, flags)
            for case in cases
            if case not in workers
        }
        report: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "device": "cpu" if flags.tiny else torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
            "imbalance": {
                key: measure_imbalance(each, flags.tokens) for key, each in models.items()
            },
        }
        print(json.dumps(report), flush=True)
        for case, worker in workers.items():
            if worker.is_ready_by(start + flags.setup_limit_s):
                races[case] = worker
            else:
                print(f"{' '.join(case)} failed or took too long to set up", file=sys.stderr)
                worker.process.kill()
        print(f"set up in {time.monotonic() - start:.0f} s")
        print(f"{'':33}{'unpatched':>12}{'patched':>12}{'speedup':>9}{'logits':>10}", flush=True)
        report["cases"] = [races[case]() for case in cases if case in races]
    finally:
        for worker in workers.values():
            worker.process.kill()
    if flags.json is not None:
        flags.json.write_text(json.dumps(report, indent=2) + "\n")
    agreeing = sum(each["logit_difference"] <= LOGIT_TOLERANCE for each in report["cases"])
    return int(agreeing != len(cases))


if __name__ == "__main__":
    sys.exit(main())
