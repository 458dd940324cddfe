"""PyTorch versions of the CPU kernels that vLLM's wheel, which is built for GPUs, leaves out.

They serve greedy sampling, causal attention and SiLU experts. The engine above them is real.
"""

import torch
from torch.nn import functional


def _tokens_of(idx_mapping, starts):
    """For each token of a batch: its request's row in the tables, and its place in that request."""
    counts = starts[: len(idx_mapping) + 1].diff().long()
    request = torch.repeat_interleave(counts)
    return idx_mapping.long()[request], torch.arange(len(request)) - starts[request]


def prepare_prefill_inputs_cpu(input_ids, following, idx_mapping, starts, known, lengths, done):
    rows, places = _tokens_of(idx_mapping, starts)
    in_prompt = done[rows] < lengths[rows]
    input_ids[: len(rows)][in_prompt] = known[rows, done[rows] + places][in_prompt]
    rows = idx_mapping.long()
    following[..., rows] = known[rows, done[rows] + starts[: len(rows) + 1].diff()]


def prepare_pos_seq_lens_cpu(idx_mapping, starts, done, positions, seq_lens):
    rows, places = _tokens_of(idx_mapping, starts)
    positions[: len(rows)] = done[rows] + places
    count = len(idx_mapping)
    seq_lens.zero_()[:count] = done[idx_mapping.long()] + starts[: count + 1].diff()


def combine_sampled_and_draft_tokens_cpu(input_ids, idx_mapping, sampled, starts, seq_lens, *rest):
    rows = idx_mapping.long()
    lasts = starts[1 : len(rows) + 1].long() - 1
    decoding = seq_lens[: len(rows)] > rest[0][rows]
    input_ids[lasts[decoding]] = sampled[rows[decoding], 0].to(input_ids.dtype)
    return lasts


def post_update_cpu(idx_mapping, done, last, _bins, sampled, kept, rejected, starts, known, total):
    live = idx_mapping >= 0
    if starts is not None:
        done[idx_mapping[live].long()] += starts[: len(live) + 1].diff()[live]
    done[idx_mapping[live].long()] -= rejected[live]
    grown = live & (kept > 0)
    rows, tokens = idx_mapping[grown].long(), sampled[grown, 0]
    last[rows, 0], known[rows, total[rows]] = tokens.to(last.dtype), tokens.to(known.dtype)
    total[rows] += 1


def gather_block_table_cpu(block_table, output, idx_mapping, *_):
    output[: len(idx_mapping)] = block_table[idx_mapping.long()]


def compute_slot_mapping_cpu(table, slots, idx_mapping, starts, positions, size, _enabled, unused):
    rows, _ = _tokens_of(idx_mapping, starts)
    positions = positions[: len(rows)]
    slots.fill_(unused)[: len(rows)] = size * table[rows, positions // size] + positions % size


def gumbel_sample_cpu(logits, *_):
    return logits.max(dim=-1).indices


def cpu_attn_get_scheduler_metadata(*_, **__):
    return torch.zeros(1)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    real = slot_mapping >= 0
    slots, size = slot_mapping[real], key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // size, :, slots % size] = new[: len(real)][real]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, **batch):
    size, sharing = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    starts = batch["query_start_loc"].tolist()
    for request, length in enumerate(batch["seq_lens"].tolist()):
        new, past = slice(*starts[request : request + 2]), torch.arange(length)
        place = batch["block_table"][request, past // size], slice(None), past % size
        keys = key_cache[place].float().repeat_interleave(sharing, 1)
        values = value_cache[place].float().repeat_interleave(sharing, 1)
        scores = batch["scale"] * torch.einsum("qhd,khd->hqk", query[new].float(), keys)
        scores.masked_fill_(past > past[length - scores.shape[1] :, None], -torch.inf)
        output[new] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def sum_of_experts(x, gate_up, down, weights, ids):
    total = torch.zeros(x.shape)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        gate, up = functional.linear(x.float(), first.float()).chunk(2, -1)
        share = (weights * (ids == expert)).sum(-1, keepdim=True)
        total += share * functional.linear(functional.silu(gate) * up, second.float())
    return total


def cpu_fused_moe(out, x, gate_up, down, _gate_up_bias, _down_bias, weights, ids, *_):
    out.copy_(sum_of_experts(x, gate_up, down, weights, ids))


def static_scaled_fp8_quant(out, x, scale, *_):
    out.copy_((x.float() / scale).clamp(-448, 448))


def _dequantized(data, scales):
    grid = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return data.float() * grid[..., : data.shape[-2], : data.shape[-1]]


def fused_experts_cpu(out, x, gate_up, down, weights, ids, _format, first, second, *_):
    gate_up, down = _dequantized(gate_up, first), _dequantized(down, second)
    out.copy_(sum_of_experts(x, gate_up, down, weights, ids))


def block_scaled_linear(_kernel, layer, x, bias=None):
    weight = _dequantized(layer.weight, layer.weight_scale_inv)
    return functional.linear(x, weight.to(x.dtype), bias)


BY_NAME = (
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    gumbel_sample_cpu,
    cpu_attn_get_scheduler_metadata,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
)
