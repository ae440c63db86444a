"""The sealed cells of records and nodes: chunks and extremes."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import lz4.block
from pcodec import standalone

from .definition import FLOATS, TEXTS, Kind, Value
from .keys import derive
from .links import Name
from .wire import Reader, Refused, little, require, utf8


def cell_key(leaf: bytes, name: Name, column: int) -> bytes:
    return derive(leaf, "cell", bytes(name), little(column, 2))


def summary_key(range_key: bytes, salt: bytes) -> bytes:
    return derive(range_key, "summary", salt, version=2)


def read_double(r: Reader) -> float:
    return float(struct.unpack("<d", r.take(8))[0])


def _pco(r: Reader, count: int, dtype: str) -> list[Any]:
    try:
        array = standalone.simple_decompress(r.blob())
    except RuntimeError as error:
        raise Refused("pco does not decompress") from error
    require(array is not None and array.dtype == dtype and len(array) == count, "pco has other numbers")
    return list(array.tolist())


def _integers(r: Reader, count: int) -> list[int]:
    encoding = r.byte(below=4)
    if encoding == 2:
        return _pco(r, count, "int64")
    first = r.s()
    if encoding == 0:
        steps = [r.s()] * (count - 1)
    elif encoding == 1:
        steps = [r.s() for _ in range(count - 1)]
    else:
        least, width = r.s(), r.byte(below=33)
        steps = [least + step for step in read_bits(r, count - 1, width)]
    return [(value + 2**63) % 2**64 - 2**63 for value in accumulate(steps, initial=first)]


def read_bits(r: Reader, count: int, width: int) -> list[int]:
    bits = "".join(f"{byte:08b}"[::-1] for byte in r.take(-(-count * width // 8)))
    require("1" not in bits[count * width :], "spare bits are set")
    return [int("0" + bits[i * width : (i + 1) * width][::-1], 2) for i in range(count)]


def _floats(r: Reader, count: int) -> list[float]:
    places = r.byte()
    if places == 0xFF:
        return _pco(r, count, "float64")
    if places == 0xFE:
        return [read_double(r) for _ in range(count)]
    require(places <= 9, "too many places")
    return [value / 10.0**places for value in _integers(r, count)]


def _texts(r: Reader, count: int) -> list[str]:
    lengths, block = _integers(r, count), r.blob()
    # LZ4 cannot shrink anything by a factor of more than 255.
    require(min(lengths) >= 0 and sum(lengths) <= 255 * len(block), "texts have impossible lengths")
    try:
        data = lz4.block.decompress(block, uncompressed_size=sum(lengths))
    except lz4.block.LZ4BlockError as error:
        raise Refused("LZ4 does not decompress") from error
    require(len(data) == sum(lengths), "texts have other lengths")
    return [utf8(data[start:end]) for start, end in pairwise(accumulate(lengths, initial=0))]


def read_chunk(r: Reader, kind: Kind) -> list[Value]:
    """Times are microseconds, booleans 0 or 1, and `numeric` and JSON their text."""
    rows, form = r.u(), r.byte(below=3)
    require(1 <= rows <= 65536, "a chunk has too few or too many rows")
    nulls = read_bits(r, rows, 1) if form == 2 else [form] * rows
    require(form < 2 or 0 < sum(nulls) < rows, "a bitmap is needless")
    read = _floats if kind in FLOATS else _texts if kind in TEXTS else _integers
    present: Sequence[Value] = [] if form == 1 else read(r, rows - sum(nulls))
    values = iter(present)
    return [None if null else next(values) for null in nulls]


@dataclass(frozen=True)
class Extremes:
    first_time: int
    last_time: int
    values: list[Value]
    """The minimum, maximum, first and last. The time column has none."""
    course: tuple[float, float, int, float, int, int] | None = None
    """Both areas, the number and the sum of resets, and the times of a tangle."""


def read_extremes(r: Reader, kind: Kind, has_course: bool = False) -> Extremes | None:
    first_time, last_time = r.fixed(8, signed=True), r.fixed(8, signed=True)
    count = 0 if kind == Kind.TIME else 4
    if first_time == -(2**63):
        require(not last_time and not any(r.take(8 * count + 48 * has_course)), "extremes without a time have values")
        return None
    value = r.text if kind == Kind.NUMERIC else lambda: read_double(r) if kind in FLOATS else r.fixed(8, signed=True)
    values: list[Value] = [value() for _ in range(count)]
    return Extremes(first_time, last_time, values, struct.unpack("<ddQdqq", r.take(48)) if has_course else None)
