"""Only an owner's present key signs, and only the lineage's own keys replace it."""

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from dump import bytea
from opener.heads import verify_head
from opener.identity import HPKE, Identity, read_pairs
from opener.keyring import Keyring, roots_of
from opener.keys import derive
from opener.owners import Lineage, Owners
from opener.wire import Refused, decode
from signing import ORIGIN, RECOVERY, SECOND, STRANGER, THIRD, adds, becomes, blob, deeds, owners, removes, sign, step
from signing import signature as signed_by
from store import dumped, folder, owner, table, written_only
from vectors import OWNER, ROOT, STREAM, TABLE, directory, good

ROTATED = step(ORIGIN, SECOND, OWNER)
NAMED = step(ORIGIN, OWNER, OWNER, RECOVERY, b"escrow")
STOLEN = step(NAMED, STRANGER, OWNER, escrow=b"escrow")
RECOVERED = step(NAMED, SECOND, RECOVERY, escrow=b"escrow", recovers=True)
ROTATES, ADDS = (becomes(0, ROTATED), SECOND), (adds(0, THIRD), OWNER)


def lineage(data):
    return decode(data, Lineage.read, version=1)


def test_these_tests_sign_as_the_code_does():
    assert [[ROTATED], [deeds((adds(0, SECOND), OWNER))]] == [good("lineage"), good("owners")]


@pytest.mark.parametrize(
    ("forged", "why"),
    [
        (step(ORIGIN, SECOND, STRANGER), "signature of a lineage"),
        (ROTATED[:-64] + signed_by(OWNER, "lineage", ROTATED[:-128]), "signature of a lineage"),
        (step(ROTATED, STRANGER, OWNER), "signature of a lineage"),
        (step(NAMED, STRANGER, OWNER, escrow=b"escrow", recovers=True), "signature of a lineage"),
        (step(ORIGIN, SECOND, OWNER, recovers=True), "no recovery key"),
        (step(NAMED, SECOND, OWNER, STRANGER, b"escrow"), "only a recovery"),
        (step(ROTATED, OWNER, SECOND), "not new"),
        (step(ORIGIN, OWNER, OWNER), "not new"),
        (step(NAMED, SECOND, OWNER), "escrow"),
        (step(ORIGIN, SECOND, OWNER, escrow=b"escrow"), "escrow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_forged_step(forged, why):
    with pytest.raises(Refused, match=why):
        lineage(forged)


def test_only_a_recovery_replaces_steps():
    assert lineage(RECOVERED).follows(lineage(STOLEN))
    assert not lineage(STOLEN).follows(lineage(RECOVERED))
    assert not lineage(step(NAMED, SECOND, OWNER, escrow=b"escrow")).follows(lineage(STOLEN))
    usurped = step(step(ORIGIN, OWNER, OWNER, STRANGER, b"escrow"), THIRD, STRANGER, escrow=b"escrow", recovers=True)
    assert not any(lineage(usurped).follows(lineage(other)) for other in (NAMED, ROTATED))


@pytest.mark.parametrize(
    ("forged", "why"),
    [
        ([(adds(0, STRANGER), STRANGER)], "signature of a deed"),
        ([(becomes(0, ROTATED), OWNER)], "signature of a deed"),
        ([ROTATES, (adds(0, STRANGER), OWNER)], "signature of a deed"),
        ([(becomes(0, step(ORIGIN, STRANGER, STRANGER)), STRANGER)], "signature of a lineage"),
        ([(becomes(0, b"\1" + STRANGER.public), STRANGER)], "does not follow"),
        ([ROTATES, (becomes(0, ORIGIN), OWNER)], "does not follow"),
        ([ADDS, (becomes(1, b"\1" + STRANGER.public), STRANGER)], "does not follow"),
        ([(adds(1, STRANGER), STRANGER)], "no such owner"),
        ([ROTATES, (adds(0, OWNER), SECOND)], "is an owner's"),
        ([(removes(0, 0), OWNER)], "no such other owner"),
        ([ADDS, (removes(0, 1), OWNER), (removes(1, 0), THIRD)], "a removed owner"),
        ([ADDS, (removes(1, 0), THIRD), ROTATES], "a removed owner"),
    ],
)
def test_a_forged_deed(forged, why):
    with pytest.raises(Refused, match=why):
        sign(directory(), owners(*forged), forged[-1][1])


def test_deeds_of_another_table():
    with pytest.raises(Refused, match="signature of a deed"):
        Owners.verify(good("owners")[0], bytes(32), OWNER.public)


@pytest.mark.parametrize(
    ("done", "present"),
    [
        ([ADDS, (becomes(1, step(b"\1" + SECOND.public, THIRD, SECOND)), THIRD)], [OWNER, THIRD]),
        ([ADDS, (removes(1, 0), THIRD)], [THIRD]),
        ([ADDS, (removes(1, 0), THIRD), (becomes(0, RECOVERED), SECOND)], [SECOND, THIRD]),
    ],
)
def test_who_signs_after_deeds(done, present):
    signed = directory()
    sign(signed, owners(*done), present[0])
    assert signed.signers(0, signed.length) == [pair.public for pair in present]


def test_an_entry_signed_by_a_replaced_key():
    with pytest.raises(Refused, match="signature of a directory entry"):
        sign(directory(), owners(ROTATES), OWNER)
    signed = directory()
    sign(signed, owners(ROTATES), SECOND)
    with pytest.raises(Refused, match="signature of a directory entry"):
        sign(signed, b"", OWNER)
    with pytest.raises(Refused, match="deeds do not follow"):
        sign(signed, owners(), OWNER)
    sign(signed, b"", SECOND)
    assert verify_head(good("signed-head")[0], signed).stream == STREAM  # It names the entry before the rotation.


def test_a_recovery_replaces_deeds():
    signed, reset = directory(), b"\x0b\x80\x80\x80\x80\x10"
    sign(signed, owners((becomes(0, STOLEN), STRANGER)), STRANGER)
    with pytest.raises(Refused, match="more recoveries"):
        sign(signed, reset, STRANGER)
    sign(signed, owners((becomes(0, RECOVERED), SECOND)) + reset, SECOND)
    with pytest.raises(Refused, match="deeds do not follow"):
        sign(signed, owners((becomes(0, STOLEN), STRANGER)), STRANGER)


def test_an_added_owner_opens_what_came_before():
    signed, info = directory(), derive(None, "grant", THIRD.public, TABLE + bytes(20))
    grant = HPKE.encrypt(bytes(4) + ROOT, X25519PublicKey.from_public_bytes(THIRD.public[32:]), info)
    sign(signed, owners(ADDS) + b"\x0a\0" + THIRD.public + blob(grant))
    third = Identity(Lineage.of(THIRD.public), {THIRD.public: THIRD})
    assert Keyring(signed, roots_of(third, signed)).tags == {STREAM: {"host": "a"}}


def test_an_identity_with_another_lineage():
    with pytest.raises(Refused, match="of other keys"):
        Identity.parse(good("identity")[0].decode().replace(ORIGIN.hex(), ROTATED.hex()))


def test_the_stored_lineages_and_deeds():
    """The owner named a recovery key, rotated and recovered. `former` was an owner of `clinic` for a while."""
    written_only("lineages")
    own, directory = owner("clinic").lineage, table("clinic").directory
    assert (len(set(own.keys)), own.recoveries) == (3, 1)
    assert all(own.follows(lineage(bytea(row["lineage"]))) for row in dumped()["timecrypt.lineages"])
    found = directory.owners[directory.length]
    assert (found.present, found.lineages[1].keys[0]) == ([own], owner("former").lineage.keys[0])
    assert not roots_of(owner("former"), directory)


def test_the_recovery_key_opens_every_pair():
    written_only("recovery keys")
    (recovery,), identity = read_pairs((folder() / "clients/owner/recovery-key").read_text()), owner("heart")
    assert recovery.public == identity.lineage.recovery
    pairs = [identity.pairs[key] for key in identity.lineage.keys[1:]]
    assert [recovery.open(escrow, b"escrow") for escrow in identity.lineage.escrows] == [p.ed + p.x for p in pairs]
