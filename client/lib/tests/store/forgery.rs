//! A chunk or a link is forged with its own key, as a reader together with the store could. The key is
//! derived here by the documented construction, and not by the library.

use crate::scene::{kind, minute, row, rows, spec, totals};
use crate::twin::Twin;
use openssl::pkey::PKey;
use openssl::symm::{Cipher, encrypt_aead};
use timecrypt::*;
use timecrypt_core::link::Link;
use timecrypt_testkit::tape::{Served, Tape};

/// A label and inputs, each after its length.
pub fn message(label: &str, inputs: &[&[u8]]) -> Vec<u8> {
    [&[label.as_bytes()], inputs].concat().iter().flat_map(|input| [&[input.len() as u8], *input].concat()).collect()
}

fn prf(key: [u8; 32], label: &str, inputs: &[&[u8]]) -> [u8; 32] {
    blake3::keyed_hash(&key, &message(label, inputs)).into()
}

fn stream_key(twin: &Twin) -> [u8; 32] {
    let file = std::fs::read_to_string(twin.store.owner.home().join("identity")).unwrap();
    let secret = |(at, _)| PKey::private_key_from_pem(&file.as_bytes()[at..]).unwrap().raw_private_key().unwrap();
    let secrets: Vec<_> = file.match_indices("-----BEGIN").map(secret).collect();
    let owner = blake3::hash(&message("1 owner secret", &[&secrets[0], &secrets[1]])).into();
    let root = prf(owner, "1 root", &[&twin.table.id(), &[0; 4], &[0; 16]]);
    prf(root, "1 stream key", &[&twin.table.streams()[0].id().0])
}

fn chunk_key(twin: &Twin, column: u16, link: &Link) -> [u8; 32] {
    let tree = prf(stream_key(twin), "1 tree", &[&column.to_le_bytes(), &[0]]);
    let index = link.node.window.0 + (1 << 39);
    let leaf = (0..40).rev().fold(tree, |node, bit| crate::rogue::child(node, index >> bit));
    prf(leaf, "1 cell", &[&link.node.to_bytes(), &column.to_le_bytes()])
}

#[test]
fn a_rewrite_does_not_sign_a_forged_chunk() {
    let mut twin = Twin::new(spec());
    twin.write_to_tail(&[row("a", 5, 1)]);
    let link = hex::decode(twin.store_says("SELECT encode(link, 'hex') FROM $.chunks")).unwrap();
    let key = chunk_key(&twin, 3, &Link::decode(&link).unwrap());
    // One row, no NULLs, a constant stride from 7.
    let (plain, mut tag) = ([1, 0, 0, 14, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], [0; 16]);
    let forged = encrypt_aead(Cipher::aes_256_gcm(), &key, Some(&[0; 12]), &link, &plain, &mut tag).unwrap();
    twin.save("genuine");
    twin.store_does(&format!("UPDATE $.chunks SET bytes = '\\x01{}{}'", hex::encode(forged), hex::encode(tag)));
    assert_eq!(twin.table.query(&totals().query()).unwrap().rows[0].values[1].to_string(), "7");

    // Replacing a row of the same window would write the forged one again too.
    let replace = WriteOptions::new().existing(Existing::Replace);
    for hide_log in ["", "DELETE FROM $.pieces", "DELETE FROM $.batches"] {
        twin.store_does(hide_log);
        assert_eq!(kind(twin.table.compact(Due::All)), Some(ErrorKind::Unverified));
        assert_eq!(kind(twin.table.delete(&Filter::all(), minute(1)..minute(9))), Some(ErrorKind::Unverified));
        let shown = twin.scan(&twin.table, &Selection::all(), Order::Any).unwrap();
        assert_eq!(kind(twin.edit(&shown, &shown, &mut twin.spool(&[]))), Some(ErrorKind::Unverified));
        assert_eq!(
            kind(twin.table.write_with(&mut twin.spool(&[row("a", 9, 2)]), &replace)),
            Some(ErrorKind::Unverified)
        );
    }
    assert_eq!(twin.store_says("SELECT version FROM $.heads"), "1");

    twin.restore("genuine");
    assert_eq!(twin.table.compact(Due::All).unwrap().rows, 1);
    assert_eq!(twin.scan(&twin.table, &Selection::all().from(minute(0)), Order::Any).unwrap(), [row("a", 5, 1)]);
}

#[test]
fn a_forged_link_does_not_make_a_scan_skip_records() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", (0..60).map(|hour| hour * 60)));
    let key = prf(stream_key(&twin), "1 link key", &[]);
    let links = twin.store_says("SELECT string_agg(encode(link, 'hex'), ' ' ORDER BY seq) FROM $.chunks");
    // The record that follows the first page is said to be 20 hours later than it is.
    let genuine = Link::decode(&hex::decode(links.split(' ').nth(1).unwrap()).unwrap()).unwrap();
    let mut forged = genuine;
    forged.node.window = forged.node.window.plus(20);
    let inputs: [&[u8]; 3] = [&forged.node.to_bytes(), &forged.previous.to_bytes(), &[forged.starts_run.into()]];
    forged.mac.copy_from_slice(&prf(key, "1 link", &inputs)[..16]);
    let [genuine, forged] = [genuine, forged].map(|link| [&[3, 0], &link.encode()[1..]].concat());

    let tape = Tape::of(&twin.store.owner.url);
    let table = Client::new(Home::open(twin.store.owner.home()).unwrap(), tape.address()).table("t").unwrap();
    assert_eq!(twin.scan(&table, &Selection::all(), Order::Ascending).unwrap().len(), 60);
    tape.play(move |reply| {
        let mut bytes = reply.bytes();
        let at = bytes.windows(genuine.len()).position(|piece| piece == genuine)?;
        bytes[at..at + forged.len()].copy_from_slice(&forged);
        Some(Served::Bytes(bytes))
    });
    let error = twin.scan(&table, &Selection::all(), Order::Ascending).map(|rows| rows.len()).unwrap_err();
    assert!(error.kind() == ErrorKind::Unverified && error.to_string().contains("does not follow"), "{error}");
}
