"""An adapter's factors, kept as the bytes of their file.

There are hundreds, and making a tensor of each takes far longer than reading them. The tasks of a
base nearly always have the same names and shapes, so all that follows from those is found once.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple, Self

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from leftmod.utils.digest import describe, hashed


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    span: slice  # Of the bytes.
    start: int  # In `Factors.flat`.
    description: bytes


@dataclass(frozen=True, eq=False)
class Table:
    """What a safetensors header says of its tensors."""

    entries: dict[str, Entry]  # In the order of their names.
    runs: list[tuple[torch.dtype, slice]]  # The stretches of bytes that have one type.


@lru_cache(16)
def _table(header: bytes, size: int) -> Table:
    # The library checks the header against as many zeros as the file has bytes.
    tensors = safetensors.torch.load(len(header).to_bytes(8, "little") + header + bytes(size))
    spans = {key: slice(*each["data_offsets"]) for key, each in msgspec.json.decode(header).items()}
    entries, start, runs = {}, 0, []
    for key in sorted(spans, key=lambda key: spans[key].start):
        tensor = tensors[key]
        entries[key] = Entry(tensor.dtype, tensor.shape, spans[key], start, describe(tensor))
        start += tensor.numel()
    for dtype, (*run,) in groupby(entries.values(), lambda entry: entry.dtype):
        runs.append((dtype, slice(run[0].span.start, run[-1].span.stop)))
    return Table(dict(sorted(entries.items())), runs)


class Factors(Mapping[str, Tensor]):
    def __init__(self, content: bytes) -> None:
        """Take the content of a safetensors file."""
        end = 8 + int.from_bytes(content[:8], "little")
        header = msgspec.json.decode(content[8:end], type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        self.data = memoryview(content)[end:]
        self.table = _table(msgspec.json.encode(header), len(self.data))

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        copies = {key: x.cpu().contiguous().clone() for key, x in tensors.items()}  # None is tied.
        return cls(safetensors.torch.save(copies))

    def checksum(self, activation: str) -> str:
        """Cover all that decides what the adapter computes."""
        entries, data = self.table.entries, self.data
        parts = [part for each in entries.values() for part in (each.description, data[each.span])]
        return hashed([b"".join(parts)], label=" ".join([activation, *entries]))

    def flat(self) -> Tensor:
        """Return all the numbers and then a one, in float32 or wider."""
        runs = [self._read(dtype, span) for dtype, span in self.table.runs]
        return torch.cat([*runs, torch.ones(1, dtype=torch.float32, device="cpu")])

    def __getitem__(self, key: str) -> Tensor:
        entry = self.table.entries[key]
        return self._read(entry.dtype, entry.span).view(entry.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self.table.entries)

    def __len__(self) -> int:
        return len(self.table.entries)

    def _read(self, dtype: torch.dtype, span: slice) -> Tensor:
        return torch.frombuffer(bytearray(self.data[span]), dtype=dtype)
