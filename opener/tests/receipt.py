"""Erasure receipts, which the opener does not need in order to read a table."""

import re

from opener.keys import derive, verify
from opener.wire import require

RECEIPT = r"(timecrypt erasure receipt, format 1\n((?:.+\n)*)signer (\w+)\n)signature ([0-9a-f]{128})\n"


def public_key(text: str) -> bytes:
    require(re.fullmatch("timecrypt1[0-9a-f]{136}", text), "not a public key")
    data = bytes.fromhex(text.removeprefix("timecrypt1"))
    require(derive(None, "checksum", data[:64], size=4) == data[64:], "a public key's checksum is wrong")
    return data[:64]


def verify_receipt(text: str) -> tuple[bytes, list[str]]:
    """The signer, and the lines between the first and the signer's."""
    require(match := re.fullmatch(RECEIPT, text), "not a receipt")
    signer = public_key(match[3])
    verify([signer], "receipt", match[1].encode() + bytes.fromhex(match[4]), version=2)
    return signer, match[2].splitlines()
