"""The tracks of feeds, and how far heads and the directory say that they have come."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .wire import Reader, ascending, require

TRACKS = 64
"""The number of tracks in a writer's feed."""
Progress = dict[int, int]
"""By index, the number of a slab on each track that has begun."""


@dataclass(frozen=True, order=True)
class Track:
    writer: int
    index: int

    @classmethod
    def read(cls, r: Reader) -> "Track":
        return cls(r.u(), r.byte(below=TRACKS))


class Tip(NamedTuple):
    number: int
    hash: bytes

    @classmethod
    def read(cls, r: Reader) -> "Tip":
        tip = cls(r.u(), r.take(32))
        require(tip.number or tip == START, "a tip has a hash and no slab")
        return tip


START = Tip(0, bytes(32))
"""The tip of a track before its first slab."""


def read_progress(r: Reader) -> Progress:
    numbers = r.each(r.u)
    require(len(numbers) <= TRACKS and numbers[-1:] != [0], "a progress is too long")
    return {index: number for index, number in enumerate(numbers) if number}


@dataclass(frozen=True)
class Subscription:
    writer: int
    absorbed: Progress
    hash: bytes
    reached: Progress


def read_subscriptions(r: Reader) -> list[Subscription]:
    found = r.each(lambda: Subscription(r.u(), read_progress(r), r.take(32), read_progress(r)))
    require(found, "a list of subscriptions is needless")
    require(ascending(each.writer for each in found), "subscriptions are out of order")
    return found


@dataclass(frozen=True)
class Fence:
    entries: int = 0
    """The directory's length with the fence's entry."""
    tips: dict[Track, Tip] = field(default_factory=dict)

    @classmethod
    def read(cls, r: Reader, entries: int) -> "Fence":
        tips = r.each(lambda: (Track.read(r), Tip.read(r)))
        require(ascending(track for track, _ in tips), "a fence's tracks are out of order")
        return cls(entries, dict(tips))
