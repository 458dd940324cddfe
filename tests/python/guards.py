"""Tensors that lie in poison, so that a stray read gives NaN and a stray write shows."""

import torch

POISON = 0xFF  # NaN in BF16, FP16 and FP32.
GUARD_ELEMENTS = 1024

# Each maps (rows, columns) to the row stride, the column stride and the offset, in elements.
LAYOUTS = {
    "dense": lambda rows, columns: (columns, 1, 0),
    "padded": lambda rows, columns: ((columns // 8 + 3) * 8, 1, 0),
    "odd_stride": lambda rows, columns: (columns + 3, 1, 0),
    "misaligned": lambda rows, columns: (columns, 1, 1),
    "transposed": lambda rows, columns: (1, rows, 0),
    "every_other": lambda rows, columns: (2 * columns, 2, 0),
}


def poisoned_bytes(count, device):
    buffer = torch.full((count + 2 * GUARD_ELEMENTS,), POISON, dtype=torch.uint8, device=device)
    return buffer[GUARD_ELEMENTS : GUARD_ELEMENTS + count]


def poisoned(rows, columns, like, layout="dense"):
    row_stride, column_stride, offset = LAYOUTS[layout](rows, columns)
    guard = GUARD_ELEMENTS + 2 * max(row_stride, column_stride) // 64 * 64
    count = 2 * guard + rows * row_stride + columns * column_stride
    buffer = torch.full((2 * count,), POISON, dtype=torch.uint8, device=like.device)
    return buffer.view(like.dtype).as_strided(
        (rows, columns), (row_stride, column_stride), guard + offset
    )


def placed(values, layout="dense"):
    """A copy of a matrix or a vector in the given layout, with poison all around it."""
    if values.dim() == 1:
        return placed(values[None], layout)[0]
    return poisoned(*values.shape, values, layout).copy_(values)


def assert_guards_intact(view):
    """Only the view's own elements may have changed."""
    storage = torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())
    if view.is_contiguous():
        # A workspace is far larger than its guards, so only they are read.
        first = view.storage_offset() * view.itemsize
        guards = torch.cat([storage[:first], storage[first + view.nbytes :]])
        if torch.equal(guards, torch.full_like(guards, POISON)):
            return
    words, poison = (storage, POISON) if view.itemsize == 1 else (storage.view(torch.int16), -1)
    changed = words != poison
    changed.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(False)
    assert not changed.any(), f"written out of bounds at {changed.nonzero()[:4].tolist()}"
