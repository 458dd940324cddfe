"""Random experts and groups, and their FP64 references. A block is the keywords of `moe`."""

import torch

from blocks import ACTIVATIONS, assert_close, clamped, random_values, random_weight
from guards import assert_guards_intact, placed, poisoned, poisoned_bytes
from plans import RECORD_FIELDS, ceil_div
from tilepipe import _testing

GPT_OSS = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0}


def stacked(values, layout="dense"):
    """A copy of [experts, out, in] in poison: a layout of guards.py, or one of these three."""
    count, rows, _ = values.shape
    if layout == "in_out":
        return stacked(values.mT).mT
    if layout == "spaced":
        return stacked(torch.cat([values, torch.full_like(values, torch.nan)], 1))[:, :rows]
    if layout == "experts_inside":
        return stacked(values.transpose(0, 1)).transpose(0, 1)
    return placed(values.flatten(0, 1), layout).unflatten(0, (count, rows))


def random_ids(tokens, experts, top_k, device):
    """Skewed, as a router's are. They repeat within a token only if they must."""
    if 0 in (tokens, experts, top_k):
        return torch.zeros(tokens, top_k, dtype=torch.int64, device=device)
    popularity = 1 / (torch.randperm(experts) + 1.0)
    return popularity.expand(tokens, -1).multinomial(top_k, top_k > experts).to(device)


def random_moe(
    device,
    tokens,
    hidden=128,
    intermediate=192,
    *,
    experts=4,
    top_k=2,
    outputs=None,
    biases=(),
    dtype=torch.bfloat16,
    **keywords,
):
    outputs = hidden if outputs is None else outputs
    rows = intermediate * (2 if keywords.get("gated", True) else 1)
    where = {"device": device, "dtype": dtype}

    def weights(out, inputs):
        return random_weight(experts * out, inputs, **where).unflatten(0, (experts, out))

    block = {
        "x": random_values(tokens, hidden, **where),
        "gate_up": weights(rows, hidden),
        "down": weights(outputs, intermediate),
        "expert_ids": random_ids(tokens, experts, top_k, device),
        "expert_weights": torch.randn(tokens, top_k, device=device).softmax(-1),
        "activation": "silu",
    }
    widths = {"gate_up_bias": rows, "down_bias": outputs}
    extras = {name: random_values(experts, widths[name], scale=0.5, **where) for name in biases}
    return block | extras | keywords


def moe_with_rows(device, rows, *sizes, **keywords):
    """Expert i gets rows[i] tokens, in random order."""
    ids = torch.arange(len(rows)).repeat_interleave(torch.tensor(rows))
    block = random_moe(device, len(ids), *sizes, experts=len(rows), top_k=1, **keywords)
    return block | {"expert_ids": ids[torch.randperm(len(ids)), None].to(device)}


def rerouted(block):
    """The same experts with new tokens and a new routing."""
    tokens, top_k = block["expert_ids"].shape
    return block | {
        "x": torch.randn_like(block["x"]),
        "expert_ids": random_ids(tokens, len(block["down"]), top_k, block["x"].device),
        "expert_weights": torch.randn_like(block["expert_weights"]).softmax(-1),
    }


def only_rows(block, rows):
    return block | {name: block[name][rows] for name in ("x", "expert_ids", "expert_weights")}


def expert_reference(block, expert, x):
    def linear(values, name):
        bias = block[f"{name}_bias"][expert].double() if f"{name}_bias" in block else 0
        return values @ block[name][expert].double().T + bias

    first, activate = linear(x, "gate_up"), ACTIVATIONS[block["activation"]]
    if not block.get("gated", True):
        return linear(activate(first), "down")
    half = first.shape[1] // 2
    gate, up = first[:, :half], first[:, half:]
    if block.get("interleaved"):
        gate, up = first[:, ::2], first[:, 1::2]
    if limit := block.get("limit"):
        gate, up = clamped(gate, up, limit)
    alpha = block.get("alpha", 1)
    return linear(activate(alpha * gate) / alpha * (up + block.get("up_offset", 0)), "down")


def moe_reference(block):
    x, ids = block["x"].double(), block["expert_ids"]
    sorted_ids, order = ids.flatten().sort()
    used, counts = (each.tolist() for each in sorted_ids.unique_consecutive(return_counts=True))
    weights = block["expert_weights"].flatten().double()
    result = x.new_zeros(len(x), block["down"].shape[1])
    for expert, slots in zip(used, order.split(counts), strict=True):
        if 0 <= expert < len(block["down"]):
            tokens = slots // ids.shape[1]
            before, after = 1, weights[slots, None]
            if block.get("weights_on_input"):
                before, after = after, before
            part = expert_reference(block, expert, x[tokens] * before) * after
            result.index_add_(0, tokens, part)
    return result


def moe_guarded(block, *, out=None, options=None, **overrides):
    """Runs the block on a poisoned output and workspace, and checks the guards around both."""
    out = poisoned(len(block["x"]), block["down"].shape[1], block["x"]) if out is None else out
    size = _testing.workspace_size(**block, out=out, options=options)
    workspace = poisoned_bytes(size, out.device)
    result = _testing.moe(**block, out=out, options=options, workspace=workspace, **overrides)
    assert_guards_intact(out)
    assert_guards_intact(workspace)
    return result


def describe_errors(result, expected):
    """Which rows and columns are far off, to tell one kind of fault from another."""
    wrong = ~((result.double() - expected).abs() <= 0.05 * (expected.abs() + expected.std()))
    rows, columns = (wrong.any(axis).nonzero().flatten().tolist() for axis in (1, 0))
    text = (
        f"of {list(result.shape)}, {result.isnan().sum()} are NaN, {(result == 0).sum()} zero and "
        f"{wrong.sum()} far off, in {len(rows)} rows {rows[:12]}..{rows[-1:]} and {len(columns)} "
        f"columns {columns[:12]}..{columns[-1:]}; first got {result[wrong][:4].tolist()} for "
        f"{expected[wrong][:4].tolist()}"
    )
    return text, rows


def assert_moe_right(block, **keywords):
    expected = moe_reference(block)
    result = moe_guarded(block, **keywords)
    served = (expected != 0).any(1)
    try:
        assert (result[~served] == 0).all(), "a token with no expert is not zero"
        assert_close(result[served], expected[served])
    except AssertionError as error:
        text, rows = describe_errors(result, expected)
        ids = block["expert_ids"]
        plan = keywords.get("plan") or _testing.route(**block, options=keywords.get("options")).plan
        raise AssertionError(
            f"{error}; {text}; those rows' slots for each expert are "
            f"{ids[rows].clamp(0, 15).flatten().bincount().tolist()} of "
            f"{ids.clamp(0, 15).flatten().bincount().tolist()}; the plan is {plan}"
        ) from None
    return result


def blank_records(count, device):
    return torch.zeros(count, len(RECORD_FIELDS), dtype=torch.int64, device=device)


def most_moe_records(block):
    """For any plan: its tiles are at least 8 tokens by 64 columns."""
    (count, outputs, intermediate), ids = block["down"].shape, block["expert_ids"]
    columns = ceil_div(outputs, 64) + ceil_div(intermediate, 64) + 2
    return (count + ceil_div(ids.numel(), 8)) * columns + len(ids) * ceil_div(outputs, 256) + 2


def workers_of(records):
    stored = records[records[:, RECORD_FIELDS.index("stored_ns")] != 0]
    return stored[:, RECORD_FIELDS.index("worker")].unique().tolist()


def random_groups(device, sizes, dtype=torch.bfloat16):
    """The keywords of `grouped_gemm`, for sizes (M, N, K)."""
    where = {"device": device, "dtype": dtype}
    return {
        "inputs": [random_values(m, k, **where) for m, _, k in sizes],
        "weights": [random_weight(n, k, **where) for _, n, k in sizes],
    }


def groups_reference(groups):
    pairs = zip(groups["inputs"], groups["weights"], strict=True)
    return [x.double() @ weight.double().T for x, weight in pairs]


def assert_groups_close(results, expected):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        try:
            assert_close(result, wanted)
        except AssertionError as error:
            text, _ = describe_errors(result, wanted)
            raise AssertionError(f"in group {index}: {error}; {text}") from None


def assert_groups_right(groups, *, outs=None, options=None, **overrides):
    expected = groups_reference(groups)
    outs = outs or [poisoned(*each.shape, groups["inputs"][0]) for each in expected]
    size = _testing.workspace_size(**groups, outs=outs, options=options)
    workspace = poisoned_bytes(size, outs[0].device)
    results = _testing.grouped_gemm(
        **groups, outs=outs, options=options, workspace=workspace, **overrides
    )
    assert_groups_close(results, expected)
    for view in (*outs, workspace):
        assert_guards_intact(view)
    return results
