"""Digests: their layout, how they add and decrypt, and what their lanes mean."""

import re
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise

from .definition import FLOATS, Column, Kind
from .keys import FIRST_PART, StreamKey, derive
from .links import Name, Run
from .wire import Reader, ascending, decode, leb128, little, require

P = 2**127 - 1


def _elements(key: bytes, label: str, *inputs: bytes, count: int) -> list[int]:
    r = Reader(derive(key, label, *inputs, size=16 * count))
    return [r.fixed(16) % P for _ in range(count)]


@dataclass(frozen=True)
class Group:
    stream: bytes
    column: int
    generation: int
    schema: int
    parts: list[list[int]]
    """Each part's lanes, and then its tag."""
    runs: list[tuple[Run, list[bytes]]]

    @classmethod
    def read(cls, r: Reader) -> "Group":
        stream, column, generation, schema, shape = r.take(16), r.u(), r.u(), r.u(), r.blob()
        parts = [[r.fixed(16) for _ in range(lanes + 1)] for lanes in shape]
        runs = r.each(lambda: (Run.read(r), [r.take(16) for _ in shape]))
        require(shape and all(shape) and runs, "a list is empty")
        require(all(max(part) < P for part in parts), "a lane is out of range")
        return cls(stream, column, generation, schema, parts, runs)

    def __bytes__(self) -> bytes:
        numbers = self.column, self.generation, self.schema, len(self.parts)
        start = self.stream + b"".join(map(leb128, numbers)) + bytes(len(part) - 1 for part in self.parts)
        lanes = b"".join(little(lane, 16) for part in self.parts for lane in part)
        return start + lanes + leb128(len(self.runs)) + b"".join(bytes(run) + b"".join(w) for run, w in self.runs)

    def decrypt(self, key: StreamKey, width: int = 1) -> list[list[int]]:
        """Checks the tags, and returns each part's lanes. `width` is the number of windows in each record."""
        for (a, _), (b, _) in pairwise(self.runs):
            require((a.last.chain, a.last.seq) < (b.last.chain, b.first.name.seq), "runs are out of order")
        require(sum(run.last.seq - run.first.previous.seq for run, _ in self.runs) < 2**31, "too many records")
        return [self._decrypt_part(index, key, width) for index in range(len(self.parts))]

    def _decrypt_part(self, index: int, key: StreamKey, width: int) -> list[int]:
        *lanes, tag = self.parts[index]
        integrity = key.integrity(self.column, FIRST_PART + index)
        tag -= sum(z * c for z, c in zip(_elements(integrity, "weights", count=len(lanes)), lanes, strict=True))

        def secrets(name: Name) -> bytes:
            return derive(key.leaf(self.column, FIRST_PART + index, name.window, width), "seed", bytes(name))

        for run, wraps in self.runs:
            before = bytes(a ^ b for a, b in zip(wraps[index], secrets(run.first.name)[16:], strict=True))
            for sign, name, seed in (-1, run.first.previous, before), (1, run.last, secrets(run.last)[:16]):
                pads = _elements(seed + bytes(16), "pad", bytes(name), count=len(lanes))
                lanes = [lane + sign * pad for lane, pad in zip(lanes, pads, strict=True)]
                tag += sign * _elements(integrity, "mask", bytes(name), seed, count=1)[0]
        require(tag % P == 0, "a digest's tag is wrong")
        return [lane % P for lane in lanes]


def read_digest(r: Reader) -> list[Group]:
    groups = r.each(lambda: Group.read(r))
    require(groups and ascending((g.stream, g.column, g.generation, g.schema) for g in groups), "groups out of order")
    return groups


def add(digests: list[bytes]) -> bytes:
    """The sum of one column's digests of some records of a span, which are in order."""
    groups = [group for digest in digests for group in decode(digest, read_digest, version=1)]
    parts = zip(*(group.parts for group in groups), strict=True)
    sums = [[sum(lane) % P for lane in zip(*part, strict=True)] for part in parts]
    runs: list[tuple[Run, list[bytes]]] = []
    for run, wraps in (run for group in groups for run in group.runs):
        if runs and runs[-1][0].last == run.first.previous and not run.first.restarts:
            runs[-1] = Run(runs[-1][0].first, run.last), runs[-1][1]
        else:
            runs.append((run, wraps))
    return b"\1\1" + bytes(replace(groups[0], parts=sums, runs=runs))


def from_text(text: str) -> bytes:
    require(re.fullmatch("digest:([0-9a-f]{2})+", text), "not the text form of a digest")
    return bytes.fromhex(text.removeprefix("digest:"))


def shape(column: Column) -> list[int]:
    if column.statistic == "histogram":
        return [1 + (column.bins + 3) // 4]
    if column.statistic == "trend":
        return [12]
    if column.statistic == "sketch":
        return [255, 255]
    return [3, 3] if column.kind in FLOATS else {Kind.TIME: [1], Kind.NUMERIC: [7, 3]}.get(column.kind, [2, 2])


@dataclass(frozen=True)
class Totals:
    count: int
    rounded: int
    left_out: int
    sum: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)
    counters: list[int] = field(default_factory=list)
    """A histogram's bins, a sketch's classes and then its bins' lanes, or the scales of a `numeric`."""
    trend: tuple[int, int, Fraction] | None = None
    """Σt, Σt² and Σt·x."""


def totals(column: Column, lanes: list[int]) -> Totals:
    """Reads the decrypted lanes of all parts, one after the other."""
    require(len(lanes) == sum(shape(column)) and lanes[0] < 2**109, "these are not the lanes of that column")
    counts = lanes[0] % 2**47, (lanes[0] >> 47) % 2**31, lanes[0] >> 78
    unit = Fraction(1, 2**62 if column.kind in FLOATS else 10**16 if column.kind == Kind.NUMERIC else 1)

    def limbs(start: int, stop: int) -> int:
        return sum((lane - P if lane > P // 2 else lane) << 95 * i for i, lane in enumerate(lanes[start:stop]))

    def counters(start: int, stop: int) -> list[int]:
        return [(lane >> 31 * i) % 2**31 for lane in lanes[start:stop] for i in range(4)]

    if column.statistic == "histogram":
        return Totals(*counts, counters=counters(1, len(lanes))[: column.bins])
    if column.statistic == "sketch":
        return Totals(*counts, limbs(1, 3) * unit, counters=counters(3, 62) + lanes[62:])
    if column.statistic == "trend":
        trend = limbs(6, 7), limbs(7, 9), limbs(9, 12) * unit
        return Totals(*counts, limbs(1, 3) * unit, limbs(3, 6) * unit**2, trend=trend)
    first = shape(column)[0]
    return Totals(*counts, limbs(1, min(first, 3)) * unit, limbs(first, len(lanes)) * unit**2, counters(3, first))
