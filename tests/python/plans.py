"""Plans to force on a call, and the records that a call leaves of its tasks."""

import torch

from blocks import call_guarded, weights_of
from tilepipe import _testing

TILE_ROWS = 128
BLOCK_K = 64
# The ring holds this many rows of one K block, in at most RING_SLOTS slots.
RING_ROWS = 1536
RING_SLOTS = 16
RECORD_FIELDS = (
    "worker_start_ns",
    "drawn_ns",
    "taken_ns",
    "first_data_ns",
    "multiplied_ns",
    "reduced_ns",
    "stored_ns",
    "published_ns",
    "input_wait_ns",
    "worker",
)


def ceil_div(value, step):
    return -(-value // step)


def uniform_plan(stage_count=2, cluster_size=1, **stage):
    return {"cluster_size": cluster_size, "stages": [stage] * stage_count}


def swapped_plan(token_width, stage_count=2, cluster_size=1, **stage):
    plan = uniform_plan(stage_count, cluster_size, tile_width=TILE_ROWS, **stage)
    return plan | {"token_width": token_width}


def most_records(block, plan):
    """An upper bound on tickets times ranks: a pass over x, spare tiles and gated ones count."""
    if plan.get("decode"):
        tiles = sum(
            ceil_div(2 * len(weight), stage["tile_width"])
            for weight, stage in zip(weights_of(block), plan["stages"], strict=True)
        )
        return (len(block["x"]) + tiles) * plan["cluster_size"]
    rows = ceil_div(len(block["x"]), plan.get("token_width") or TILE_ROWS) + 1
    tiles = sum(
        rows * (ceil_div(2 * len(weight), stage["tile_width"]) + 1) * stage.get("splits", 1)
        for weight, stage in zip(weights_of(block), plan["stages"], strict=True)
    )
    return len(block["x"]) + 1 + tiles


def call_recorded(block, *, plan=None, options=None, **overrides):
    """Returns the result and, for each field of a record, its values in ticket order."""
    capacity = most_records(block, plan or _testing.route(**block, options=options).plan)
    assert len(RECORD_FIELDS) == _testing.RECORD_WORDS
    records = torch.zeros(capacity, len(RECORD_FIELDS), dtype=torch.int64, device=block["x"].device)
    result = call_guarded(block, plan=plan, options=options, records=records, **overrides)
    stored = records[records[:, RECORD_FIELDS.index("stored_ns")] != 0]
    return result, dict(zip(RECORD_FIELDS, stored.T.cpu(), strict=True))
