"""What an owner's keys open of a verified directory: its roots, its definition, and its streams' tags and keys."""

from functools import partial

from .definition import Definition, Value
from .directory import Directory, Listing
from .erasure import THE_TABLE, ErasureKey, Peppers
from .identity import Identity
from .keys import StreamKey, declaration_key, entry_key, mix, unseal
from .wire import Reader, Refused, decode, little, require


def roots_of(owner: Identity, directory: Directory) -> dict[int, bytes]:
    """By generation, those that were sent to any of the owner's pairs, and those that format 1 derived."""
    roots = {}
    if first := owner.pairs.get(directory.creator):
        roots = {generation: first.root(directory.table, generation, salt) for generation, salt in directory.derived}
    for generation, recipient, grant in directory.grants:
        if pair := owner.pairs.get(recipient):
            opened = pair.open(grant, directory.table + bytes(16) + little(generation, 4))
            roots.update(decode(opened, _read_roots))
    return roots


def _read_roots(r: Reader) -> list[tuple[int, bytes]]:
    return r.rest(lambda: (r.fixed(4), r.take(32)))


class Keyring:
    def __init__(self, directory: Directory, roots: dict[int, bytes], erasure_key: ErasureKey | None = None) -> None:
        self.directory, self.roots, self.erasure_key = directory, roots, erasure_key
        if erasable := directory.erasable:
            require(self._erasure_key().check(erasable.era) == erasable.check, "the erasure key is another table's")
        declarations = {column: self._declaration(column) for column in directory.declarations}
        self.definition = decode(directory.definition, partial(Definition.read, declarations=declarations))
        self.tags: dict[bytes, dict[str, Value]] = {}
        for listing in directory.listings:
            self.tags |= self._tags(listing)

    def stream_key(self, stream: bytes, generation: int) -> StreamKey:
        source, resolution = self.directory.envelopes.get(stream, (stream, ""))
        erasable, peppers = self.directory.erasable, []
        if erasable and generation >= erasable.since:
            peppers = [self._erasure_key().peppers(THE_TABLE).tree, self.peppers(source).tree]
        key = StreamKey.of(self._root(generation), source, self.directory.salts, peppers)
        return key.envelopes(resolution) if resolution else key

    def peppers(self, stream: bytes) -> Peppers:
        return self._erasure_key().peppers(self.directory.subject(stream))

    def _erasure_key(self) -> ErasureKey:
        if not self.erasure_key:
            raise Refused("the table needs its erasure key")
        return self.erasure_key

    def _root(self, generation: int) -> bytes:
        require(generation in self.roots, "the identity has no root of that generation")
        return self.roots[generation]

    def _declaration(self, column: int) -> str:
        generation, sealed = self.directory.declarations[column]
        key = declaration_key(self._root(generation), self.directory.salts[column])
        return unseal(key, sealed, b"", Reader.text, lambda n: n + -n % 256)

    def _tags(self, listing: Listing) -> dict[bytes, dict[str, Value]]:
        key, read = entry_key(self._root(listing.generation), listing.salt), self.definition.read_tags

        def tags(r: Reader, stream: bytes) -> dict[str, Value]:
            if not self.directory.erasable:
                return read(r)
            return unseal(mix(key, self.peppers(stream).name), r.blob(), b"", read, size=lambda n: n)

        return unseal(key, listing.sealed, listing.previous, lambda r: {s: tags(r, s) for s in listing.streams})
