"""Signed heads, which say what records a stream has and which feeds it follows."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

from .directory import Directory, read_widths
from .keys import derive, verify
from .links import Name
from .tracks import Subscription, read_subscriptions
from .trees import Branch
from .wire import Reader, Refused, ascending, decode, require

TAIL = 1


@dataclass(frozen=True)
class Span:
    first_seq: int
    first_window: int
    last: Name
    generation: int
    schema: int
    form: int
    root: Branch | bytes = b""
    """For the tail, the hash of its last record's path."""

    @property
    def width(self) -> int:
        """The number of windows in each record."""
        return max(self.form - 1, 1)

    def holds(self, branch: Branch) -> bool:
        return self.first_seq <= branch.first_seq and branch.last.seq <= self.last.seq

    def meets(self, branch: Branch) -> bool:
        return self.first_seq <= branch.last.seq and branch.first_seq <= self.last.seq


def _root(r: Reader, span: Span, before: Span | None) -> Branch | bytes:
    if span.form == TAIL:
        return r.take(32)
    root = Branch.read(r, span.last.chain) if r.flag() else before and before.root
    if not isinstance(root, Branch) or root.last.chain != span.last.chain:
        raise Refused("a span has no root")
    require(root.first_seq <= span.first_seq and span.last.seq <= root.last.seq, "a root lacks a record")
    return root


@dataclass(frozen=True)
class Head:
    stream: bytes
    version: int
    spans: list[Span]
    widths: dict[int, int]
    pooled: int
    subscriptions: list[Subscription] = field(default_factory=list)

    @classmethod
    def read(cls, r: Reader) -> "Head":
        stream, _previous, counts = r.take(16), r.take(32), r.each(lambda: (r.u(), r.u()))
        spans = r.each(lambda: Span(r.u(), r.s(), Name.read(r), r.u(), r.u(), r.u()))
        require(all(1 <= s.first_seq <= s.last.seq and s.first_window <= s.last.window for s in spans), "an empty span")
        for a, b in pairwise(spans):
            require((a.last.chain, a.last.seq + 1) < (b.last.chain, b.first_seq), "spans touch or are out of order")
        for i, span in enumerate(spans):
            spans[i] = replace(span, root=_root(r, span, spans[i - 1] if i else None))
        times, widths, pooled = r.each(lambda: (r.u(), r.s())), read_widths(r), r.u()
        present = r.byte(below=8)
        _deleted = (r.u(), r.s()) if present & 1 else None
        subscriptions = read_subscriptions(r) if present & 2 else []
        _unfed = (r.s(), r.s()) if present & 4 else None
        require(ascending(writer for writer, _ in times), "times are out of order")
        if r.left():
            _closed = r.s(), r.ranges()
        return cls(stream, sum(count for _, count in counts), spans, widths, pooled, subscriptions)


def _batch_root(path: Reader, head: bytes) -> bytes:
    node = derive(None, "head", head)
    for is_left, sibling in path.each(lambda: (path.flag(), path.take(32))):
        node = derive(None, "merkle node", *((sibling, node) if is_left else (node, sibling)))
    return derive(None, "batch root", path.take(32), node)


def verify_head(signed: bytes, directory: Directory) -> Head:
    body, path, batch = decode(signed, lambda r: (r.blob(), r.blob(), r.blob()), version=1)
    head = decode(body, Head.read, version=2)
    entries, directory_hash, writer, _nonce, _time, root, _intent, _signature = decode(
        batch, lambda r: (r.u(), r.take(32), r.u(), r.take(12), r.s(), r.take(32), r.byte(4), r.take(64)), 1
    )
    require(directory.hashes.get(entries) == directory_hash, "a head is of another directory")
    source, _ = directory.envelopes.get(head.stream, (head.stream, ""))
    require(source in directory.streams or source in directory.pools, "a head is of no stream")
    require(directory.keyed[source] <= entries, "a head is older than its stream's keys")
    verify(directory.signers(writer, entries, source), "batch", batch)
    require(decode(path, lambda r: _batch_root(r, body)) == root, "a head is not in its batch")
    return head
