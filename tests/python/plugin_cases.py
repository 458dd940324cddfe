"""Cases for collective_cases.py: how the vLLM plugin's ranks decide together. They need no vLLM."""

import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tilepipe import _vllm_ranks
from tilepipe._agreement import Declined


def the_plugin_takes_the_slowest_ranks_time(rank):
    """One rank's host is slow, and no GPU is."""
    values = torch.zeros(1, device=rank.device)

    def call():
        time.sleep(1e-3 * rank.is_last)
        values.add_(1)

    for with_host in (True, False):
        time_us = _vllm_ranks.slowest_us(call, rank.group, values.device, with_host=with_host)
        assert (time_us > 500) == (with_host or values.is_cpu), time_us


def as_peers(rank, settings=0, use_ubatching=False):
    config = SimpleNamespace(parallel_config=SimpleNamespace(nnodes=1, use_ubatching=use_ubatching))
    return _vllm_ranks.as_peers(config, "layer", rank.group, torch.device("cpu"), settings)


def try_as_peers(rank, *, fails=False, **keywords):
    with as_peers(rank, **keywords):
        if fails:
            raise MemoryError("no room")


def the_plugins_ranks_decline_alike(rank):
    for reason, keywords in {
        "two batches overlap": {"use_ubatching": True},
        "different settings": {"settings": rank.index},
        "MemoryError: no room": {"fails": rank.is_last},
    }.items():
        with pytest.raises(Declined, match=reason):
            try_as_peers(rank, **keywords)
        try_as_peers(rank)


@mock.patch.object(_vllm_ranks, "_PATIENCE", timedelta(seconds=0.1))
def the_plugin_outlasts_an_absent_rank(rank):
    if rank.is_last:
        dist.barrier(rank.group)
    with pytest.raises(Declined, match="another rank did not take part"):
        try_as_peers(rank)
    if not rank.is_last:
        dist.barrier(rank.group)


@mock.patch.object(_vllm_ranks, "_PATIENCE", _vllm_ranks._PATIENCE)
def the_plugin_does_not_step_aside_from_ranks_that_wait(rank):
    def leave_ahead_of_a_collective():
        with as_peers(rank):
            _vllm_ranks._PATIENCE = timedelta(seconds=0.1)
            if rank.is_last:
                raise MemoryError("no room")
            dist.barrier(rank.group)

    with pytest.raises(_vllm_ranks.OutOfStep, match="no room" if rank.is_last else "another one"):
        leave_ahead_of_a_collective()
    if rank.is_last:
        dist.barrier(rank.group)
