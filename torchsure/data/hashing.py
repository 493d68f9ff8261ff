"""Keys for rows, from their content, and for the positions within a row.

Content is the one identity that survives shuffling, workers, ranks and resuming.
"""

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsure.probes import position_keys

_WORD_TYPES = {1: torch.uint8, 2: torch.int16}


class RowHasher:
    """Hashes each row as a sum of its 32-bit words times random odd numbers, modulo 2⁶⁴."""

    def __init__(self) -> None:
        self._multipliers = lru_cache(maxsize=64)(_multipliers)

    def __call__(self, columns: list[Any], rows: int) -> NDArray[np.uint64]:
        total = np.zeros(rows, dtype=np.int64)
        for salt, column in enumerate(columns):
            words = _words(column if isinstance(column, Tensor) else _hash_names(column), rows)
            if isinstance(words, Tensor):
                multipliers = self._multipliers(words.shape[1:], salt, words.device)
                total += (words.reshape(rows, -1) * multipliers).sum(dim=1).cpu().numpy()
            else:
                total += words.reshape(rows, -1) @ self._multipliers(words.shape[1:], salt, None)
        return total.view(np.uint64)


def fingerprint(tensors: list[Tensor]) -> int:
    """A checksum that tells one set of weights from another, the same on every device."""
    dense = [tensor for tensor in tensors if not tensor.is_sparse]
    if not dense:
        return 0
    with torch.no_grad():
        return int(
            _words(
                torch.cat([tensor.reshape(1, -1).to(dense[-1].device) for tensor in dense], dim=1), 1
            ).sum()
        )


def _words(column: Tensor, rows: int) -> Any:
    """The column's bits as integers: an array where NumPy can take it, which is quicker for small batches."""
    if column.is_cpu and column.element_size() >= 4:
        array = np.ascontiguousarray(column.numpy(force=True))
        return (array if array.ndim > 1 and len(array) == rows else array.reshape(rows, -1)).view(np.int32)
    if column.ndim < 2 or len(column) != rows:
        column = column.reshape(rows, -1)
    if column.stride(-1) != 1:
        column = column.clone(memory_format=torch.contiguous_format)
    return column.view(_WORD_TYPES.get(column.element_size(), torch.int32))


def _multipliers(shape: tuple[int, ...], salt: int, device: torch.device | None) -> Any:
    odd = (position_keys(shape, salt) | np.uint64(1)).view(np.int64)
    return odd if device is None else torch.from_numpy(odd).to(device)


def _hash_names(names: Any) -> Tensor:
    digests = b"".join(hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in names)
    return torch.frombuffer(bytearray(digests), dtype=torch.int64)
