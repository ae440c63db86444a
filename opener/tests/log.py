"""The hashes of the log, which the opener does not need in order to read a table."""

from opener.keys import derive
from opener.wire import little


def merkle_root(leaves: list[bytes]) -> bytes:
    if len(leaves) == 1:
        return leaves[0]
    half = 1 << (len(leaves) - 1).bit_length() - 1
    return derive(None, "merkle node", merkle_root(leaves[:half]), merkle_root(leaves[half:]))


def row_leaf(label: str, stream: bytes, link: bytes, *lists: dict[int, bytes]) -> bytes:
    columns = b"".join(little(column, 2) for cells in lists for column in cells)
    return derive(None, label, *(cell for cells in lists for cell in cells.values()), link + columns, stream)


def piece_leaf(rows: list[bytes]) -> bytes:
    return derive(None, "piece", little(len(rows), 8), merkle_root(rows))
