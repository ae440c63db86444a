"""Erasure keys, and the peppers that they have for each subject."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .keys import Tree, derive
from .wire import Reader, ascending, decode, require


class Subject(NamedTuple):
    id: bytes
    era: int

    @classmethod
    def read(cls, r: Reader) -> "Subject":
        return cls(r.take(16), r.u())


THE_TABLE = Subject(bytes(16), 0)


@dataclass(frozen=True)
class Peppers:
    name: bytes
    tree: Tree


@dataclass(frozen=True)
class ErasureKey:
    era: int
    seed: bytes = field(repr=False)
    kept: dict[Subject, Peppers] = field(repr=False)

    @classmethod
    def read(cls, r: Reader) -> "ErasureKey":
        era, seed, kept = r.u(), r.take(32), r.each(lambda: (Subject.read(r), Peppers(r.take(32), Tree.read(r))))
        require(ascending(subject for subject, _ in kept), "subjects are out of order")
        return cls(era, seed, dict(kept))

    @classmethod
    def parse(cls, file: bytes) -> "ErasureKey":
        require(derive(None, "checksum", file[:-8], size=8) == file[-8:], "an erasure key's checksum is wrong")
        return decode(file[:-8], cls.read, version=1)

    def check(self, era: int) -> bytes:
        return derive(self._seed(era), "era check", version=2)

    def peppers(self, subject: Subject) -> Peppers:
        if subject in self.kept:
            return self.kept[subject]
        seed = self._seed(subject.era)
        name, root = (derive(seed, label, subject.id, version=2) for label in ("name pepper", "time pepper"))
        return Peppers(name, Tree.of(root))

    def _seed(self, era: int) -> bytes:
        require(era >= self.era, "the seed of that era is erased")
        seed = self.seed
        for _ in range(self.era, era):
            seed = derive(seed, "next era", version=2)
        return seed
