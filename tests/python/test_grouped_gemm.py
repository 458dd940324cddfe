"""grouped_gemm is right for any sizes and layouts. The simplest cases come first."""

import itertools

import pytest
import torch

import tilepipe
from backends import SCHEDULERS, sized
from blocks import DTYPES, assert_close, assert_same_bits
from experts import (
    assert_groups_close,
    assert_groups_right,
    blank_records,
    groups_reference,
    random_groups,
    workers_of,
)
from graphs import capture
from guards import LAYOUTS, placed, poisoned
from plans import uniform_plan

MIXED = [(300, 192, 64), (1, 520, 328), (129, 64, 448), (70, 8, 8), (256, 384, 136), (17, 61, 83)]


@pytest.mark.parametrize(
    "sizes", [[(128, 64, 64)], [(8, 64, 128)], [(128, 128, 64), (256, 64, 192)]], ids=str
)
def test_the_simplest_groups(tiled_device, sizes):
    assert_groups_right(random_groups(tiled_device, sizes), plan=uniform_plan(1, tile_width=64))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_each_group_has_its_own_sizes(backend, dtype):
    groups = random_groups(backend.device, MIXED, dtype)
    assert_groups_right(groups, options=backend.options)
    results = tilepipe.grouped_gemm(*map(iter, groups.values()), options=backend.options)
    assert isinstance(results, list)
    assert_groups_close(results, groups_reference(groups))


def test_no_groups():
    assert tilepipe.grouped_gemm([], []) == []


@pytest.mark.parametrize("count", [1, 2, 33, 64, 65, 150])
def test_any_number_of_groups(tiled_device, count):
    sizes = (torch.randint(1, 20, (count, 3)) * 8 - torch.tensor([3, 0, 0])).tolist()
    assert_groups_right(random_groups(tiled_device, sizes))


@pytest.mark.parametrize("most_rows", [1, 8, 9, 40, 64, 65, 127, 130, 170, 200, 230, 2200])
def test_any_number_of_rows(tiled_device, most_rows):
    sizes = [(rows, 200, 72) for rows in (1, most_rows, (most_rows + 1) // 2)]
    assert_groups_right(random_groups(tiled_device, sizes))


def test_any_size_may_be_zero(backend):
    sizes = [(0, 64, 64), (5, 0, 64), (5, 64, 0), (130, 64, 64), (0, 0, 0)]
    for some in (sizes, sizes[:2], sizes[2:3]):
        assert_groups_right(random_groups(backend.device, some), options=backend.options)


@pytest.mark.parametrize("name", ["inputs", "weights", "outs"])
def test_layouts_may_be_mixed(tiled_device, name):
    sizes = [(136 + 8 * i, 200, 72 + 64 * i) for i in range(len(LAYOUTS))]
    groups = random_groups(tiled_device, sizes)
    if name == "outs":
        pairs = zip(groups["inputs"], LAYOUTS, strict=True)
        assert_groups_right(groups, outs=[poisoned(len(x), 200, x, each) for x, each in pairs])
    else:
        assert_groups_right(groups | {name: list(map(placed, groups[name], LAYOUTS))})


def test_an_output_may_be_its_own_input(backend):
    """With several column tiles, one could overwrite what another has yet to read."""
    groups = random_groups(backend.device, [(300, 576, 576), (9, 64, 64)])
    results = assert_groups_right(groups, outs=groups["inputs"], options=backend.options)
    assert results[0] is groups["inputs"][0]


def test_groups_may_share_operands_and_have_leading_dimensions(tiled_device):
    groups = random_groups(tiled_device, [(12, 64, 72), (12, 136, 72)])
    x, weights = groups["inputs"][0], groups["weights"]
    results = tilepipe.grouped_gemm([x, x.view(3, 4, 72), x[0]], [*weights, weights[0]])
    first, second = groups_reference(groups | {"inputs": [x, x]})
    assert_groups_close(results, [first, second.view(3, 4, -1), first[0]])


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_scheduler_gives_the_same_bits(tiled_device, scheduler):
    side = sized(tiled_device, cpu=136, gpu=1024)
    groups = random_groups(tiled_device, [(side, side, k) for k in (128, 512, 64, 1024) * 2])
    results = assert_groups_right(groups, options=tilepipe.Options(scheduler=scheduler))
    assert_same_bits(torch.cat(results), torch.cat(tilepipe.grouped_gemm(**groups)))


@pytest.mark.parametrize("pairing", [None, "shared_tokens", "shared_weights"])
@pytest.mark.parametrize(
    "stage",
    [
        {"tile_width": 64, "slot_depth": 2},
        {"tile_width": 128, "group_rows": 2},
        {"tile_width": 192, "window_kib": 1},
        {"tile_width": 256, "stagger_slots": 3},
    ],
    ids=str,
)
def test_forced_plans(tiled_device, stage, pairing):
    """Every other weight is transposed, and few workers take many tasks each."""
    groups = random_groups(tiled_device, MIXED)
    groups["weights"] = list(
        map(placed, groups["weights"], itertools.cycle(["transposed", "dense"]))
    )
    plan = uniform_plan(1, 2 if pairing else 1, pairing=pairing or "shared_weights", **stage)
    assert_groups_right(groups, plan=plan, workers=4)


@pytest.mark.parametrize("max_sms", [1, 3])
def test_max_sms_is_obeyed(tiled_device, max_sms):
    records = blank_records(1000, tiled_device)
    options = tilepipe.Options(max_sms=max_sms)
    assert_groups_right(random_groups(tiled_device, MIXED), options=options, records=records)
    assert 1 <= len(workers_of(records)) <= max_sms


def test_a_graph_follows_new_values(gpu_backend):
    groups = random_groups("cuda", MIXED)
    graph, results = capture(lambda: tilepipe.grouped_gemm(**groups, options=gpu_backend.options))
    for _ in range(3):
        for tensor in (*groups["inputs"], *groups["weights"]):
            tensor.normal_()
        graph.replay()
        assert_groups_close(results, groups_reference(groups))


@pytest.mark.slow
def test_rows_past_two_to_the_31_elements(hopper):
    groups = random_groups(hopper, [(1, 64, 16384), (131200, 16384, 64)])
    groups["inputs"][0] = torch.randn(131200, 16384, dtype=torch.bfloat16, device=hopper)
    results = [result[-200:].clone() for result in tilepipe.grouped_gemm(**groups)]
    groups["inputs"] = [x[-200:].clone() for x in groups["inputs"]]
    torch.cuda.empty_cache()
    for result, expected in zip(results, groups_reference(groups), strict=True):
        assert_close(result, expected)
