"""tilepipe accepts and refuses the same safetensors files as the official reader."""

import json
import random
import struct

import pytest
from safetensors import SafetensorError, safe_open

from run_verb import run

CONFIG = {"model_type": "phi3", "hidden_size": 1, "intermediate_size": 1, "num_hidden_layers": 1}
BLOCK = (
    b'"layers.0.mlp.gate_up_proj.weight":{"dtype":"F16","shape":[2,1],"data_offsets":[0,4]},'
    b'"layers.0.mlp.down_proj.weight":{"dtype":"F16","shape":[1,1],"data_offsets":[4,6]}'
)
BLOCK_BYTES = 6
BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "C64 F64 I64 U64",
}


def file_with(entry=b"", extra_bytes=0, before=b"", after=b""):
    """A working block, and one more entry in its header."""
    header = before + b"{" + b",".join(filter(None, [BLOCK, entry])) + b"}" + after
    return struct.pack("<Q", len(header)) + header + bytes(BLOCK_BYTES + extra_bytes)


def tensor(dtype="U8", shape="2", offsets="6,8", name=b"t", more=""):
    fields = f'"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]{more}'
    return b'"' + name + b'":{' + fields.encode() + b"}"


def nested(depth):
    return ',"more":' + "[" * depth + "]" * depth


VALID = {
    "plain": file_with(),
    "padded": file_with(after=b"   "),
    "leading whitespace": file_with(before=b" \n"),
    "scalar": file_with(tensor("F16", ""), 2),
    "empty tensor": file_with(tensor("F32", "3,0", "4,4")),
    "empty name": file_with(tensor(name=b""), 2),
    "non-ascii name": file_with(tensor(name="gewichté\\ud83d\\ude00".encode()), 2),
    "unknown field": file_with(tensor(more=nested(20)), 2),
    "metadata": file_with(b'"__metadata__":{"format":"pt"}'),
    "null metadata": file_with(b'"__metadata__":null'),
} | {
    dtype: file_with(tensor(dtype, "8", f"6,{6 + bits}"), bits)
    for bits, dtypes in BITS.items()
    for dtype in dtypes.split()
}

INVALID = {
    "huge length": struct.pack("<Q", 2**64 - 1) + file_with()[8:],
    "length over the limit": struct.pack("<Q", 100_000_001) + file_with()[8:],
    "zero length": bytes(8),
    "overlap": file_with(tensor(offsets="5,7"), 1),
    "empty tensor inside another": file_with(tensor(shape="0", offsets="1,1")),
    "gap": file_with(tensor(offsets="7,9"), 3),
    "tail": file_with(extra_bytes=1),
    "reversed span": file_with(tensor(offsets="8,6"), 2),
    "three offsets": file_with(tensor(offsets="6,8,8"), 2),
    "wrong span": file_with(tensor(shape="3"), 2),
    "half a byte": file_with(tensor("F4", "3"), 2),
    "overflowing shape": file_with(tensor(shape=f"{2**32},{2**32}", offsets="6,6")),
    "overflow before a zero": file_with(tensor(shape=f"{2**32},{2**32},0", offsets="6,6")),
    "overflowing bits": file_with(tensor(shape=2**61, offsets="6,6")),
    "negative size": file_with(tensor(shape="-2"), 2),
    "fractional size": file_with(tensor(shape="2.0"), 2),
    "unknown dtype": file_with(tensor("F8"), 2),
    "duplicate field": file_with(tensor(more=',"dtype":"I8"'), 2),
    "duplicate tensor": file_with(tensor() + b"," + tensor(offsets="8,10"), 4),
    "number in metadata": file_with(b'"__metadata__":{"step":1}'),
    "bad utf-8": file_with(tensor(name=b"\xc0\xaf"), 2),
    "lone surrogate": file_with(tensor(name=b"\\ud800"), 2),
    "deep nesting": file_with(tensor(more=nested(100_000)), 2),
    "byte order mark": file_with(before=b"\xef\xbb\xbf"),
    "zero padding": file_with(after=b"\0\0"),
    "trailing comma": file_with(b" "),
}


@pytest.fixture
def verdicts(cli, tmp_path):
    """Whether tilepipe, and whether the official reader, accepts these bytes."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    path = tmp_path / "model.safetensors"

    def call(contents):
        path.write_bytes(contents)
        result = run(cli, "--model", tmp_path, "--tokens", 0)
        assert result.returncode == 0 or b"model.safetensors: " in result.stderr, result
        try:
            with safe_open(path, "numpy"):
                return result.returncode == 0, True
        except SafetensorError:
            return result.returncode == 0, False

    return call


@pytest.mark.parametrize("case", VALID)
def test_both_accept(verdicts, case):
    assert verdicts(VALID[case]) == (True, True)


@pytest.mark.parametrize("case", INVALID)
def test_both_refuse(verdicts, case):
    assert verdicts(INVALID[case]) == (False, False)


def test_both_refuse_truncation_at_every_byte(verdicts):
    whole = file_with()
    for size in range(len(whole)):
        assert verdicts(whole[:size]) == (False, False), size


def test_both_agree_on_damaged_entries(verdicts):
    generator = random.Random(0)
    seen = set()
    for _ in range(300):
        entry = bytearray(b'"__metadata__":{"key":"value"}, ' + tensor("I8", "1, 2"))
        entry[generator.randrange(len(entry))] = generator.choice(b'0126-.e,:"[]{} \\U\x00\xff')
        ours, official = verdicts(file_with(bytes(entry), 2))
        assert ours == official, entry
        seen.add(ours)
    assert seen == {True, False}


def test_duplicate_names_are_refused_as_the_format_demands(verdicts):
    """The official reader keeps the last of them, so two readers could see different tensors."""
    ours, _ = verdicts(file_with(tensor("U8") + b"," + tensor("I8"), 2))
    assert not ours
