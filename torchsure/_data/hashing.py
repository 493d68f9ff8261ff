"""Keys for rows, from their content, and checksums of weights.

Content is the one identity that survives shuffling, workers, ranks and resuming. All sums are taken on the
host, so a key is the same whichever device the data lie on.
"""

import hashlib
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsure._signs import position_keys

_WORD_TYPES = {1: torch.uint8, 2: torch.int16}


class RowHasher:
    """Hashes each row as a sum of its 32-bit words times random odd numbers, modulo 2⁶⁴."""

    def __init__(self) -> None:
        self._multipliers = lru_cache(maxsize=64)(_multipliers)

    def __call__(self, columns: list[Any], rows: int) -> NDArray[np.uint64]:
        """A column is a tensor whose first axis is the rows, or a list of names."""
        total = np.zeros(rows, dtype=np.int64)
        for salt, column in enumerate(columns):
            column_words = words(column if isinstance(column, Tensor) else _hash_names(column), rows)
            total += column_words.reshape(rows, -1) @ self._multipliers(column_words.shape[1:], salt)
        return total.view(np.uint64)


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """A checksum that tells one set of weights from another."""
    checksum = 0
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel():
            checksum = zlib.crc32(words(tensor, 1).data, checksum)
    return checksum


def words(column: Tensor, rows: int) -> NDArray[Any]:
    """The column's bits as integers, with one entry of the first axis for each row."""
    column = column.as_subclass(Tensor).detach().cpu().resolve_conj()
    if column.ndim < 2 or len(column) != rows:
        column = column.reshape(rows, -1)
    if column.element_size() >= 4:
        return np.ascontiguousarray(column.numpy()).view(np.int32)
    return np.ascontiguousarray(column.view(_WORD_TYPES[column.element_size()]).numpy())


def _multipliers(shape: tuple[int, ...], salt: int) -> NDArray[np.int64]:
    return (position_keys(shape, salt) | np.uint64(1)).view(np.int64)


def _hash_names(names: Any) -> Tensor:
    digests = b"".join(hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in names)
    return torch.frombuffer(bytearray(digests), dtype=torch.int64)
