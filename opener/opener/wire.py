"""The notation of the formats: numbers, strings, lists and options."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, TypeVar

T = TypeVar("T")


class Refused(Exception):
    """The bytes are malformed, or do not verify."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refused(otherwise)


def ascending(items: Iterable[Any]) -> bool:
    return all(a < b for a, b in pairwise(items))


def little(number: int, size: int) -> bytes:
    return number.to_bytes(size, "little", signed=number < 0)


def leb128(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + leb128(number >> 7)


def utf8(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise Refused("text is not UTF-8") from error


class Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def left(self) -> int:
        return len(self.data) - self.at

    def take(self, size: int) -> bytes:
        require(0 <= size <= self.left(), "cut short")
        self.at += size
        return self.data[self.at - size : self.at]

    def fixed(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def byte(self, below: int = 256) -> int:
        value = self.fixed(1)
        require(value < below, "a byte is out of range")
        return value

    def version(self, known: int = 1) -> None:
        require(self.byte() == known, "unknown version")

    def skip(self, byte: int) -> bool:
        """Takes the next byte if it is this one."""
        found = self.data.startswith(bytes([byte]), self.at)
        self.at += found
        return found

    def flag(self) -> bool:
        return self.byte(below=2) == 1

    def u(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.byte()
            value |= (byte & 127) << shift
            if byte < 128:
                require(byte or not shift, "a number is not in its shortest form")
                break
        require(byte < 128 and value < 2**64, "a number has more than 64 bits")
        return value

    def s(self) -> int:
        value = self.u()
        return (value >> 1) ^ -(value & 1)

    def blob(self) -> bytes:
        return self.take(self.u())

    def text(self) -> str:
        return utf8(self.blob())

    def each(self, item: Callable[[], T]) -> list[T]:
        return [item() for _ in range(self.u())]

    def rest(self, item: Callable[[], T]) -> list[T]:
        items = []
        while self.left():
            items.append(item())
        return items

    def option(self, item: Callable[[], T]) -> T | None:
        return item() if self.flag() else None

    def ranges(self) -> list[range]:
        return self.each(lambda: range(self.s(), self.s()))


def decode(data: bytes, item: Callable[[Reader], T], version: int = 0) -> T:
    """Reads one item that fills `data`, but for the version before it, if it has one."""
    r = Reader(data)
    if version:
        r.version(version)
    value = item(r)
    require(not r.left(), "trailing bytes")
    return value
