//! A position in a chain is sealed once, whatever happens to the journal and the store.

use crate::rogue::framed;
use crate::scene::{rows, spec};
use crate::twin::Twin;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use timecrypt_testkit::variable;

fn journal_files(twin: &Twin) -> [PathBuf; 2] {
    let home = twin.store.owner.home().canonicalize().unwrap();
    let name = blake3::hash(&framed("1 checksum", &[home.as_os_str().as_encoded_bytes()]));
    let folder = format!("{}/timecrypt-{}", variable("XDG_RUNTIME_DIR"), home.metadata().unwrap().uid());
    ["", ".lock"].map(|ending| format!("{folder}/{}{ending}", &name.to_hex()[..24]).into())
}

#[test]
fn no_position_is_sealed_twice_after_the_store_goes_back() {
    let mut twin = Twin::new(spec());
    twin.store_does("CREATE TEMP TABLE ever AS SELECT chain, seq, link FROM $.chunks");
    let (files, mut hours) = (journal_files(&twin), (0..).map(|hour| 60 * hour));
    for (fate, chains) in [("kept", 2), ("restored", 3), ("lost", 4)] {
        twin.write(&rows("a", hours.next()));
        twin.save(fate);
        let backup = files.clone().map(|file| std::fs::read(file).expect("the journal is on tmpfs"));

        // Another process of the home carries the chain on. The store keeps that and goes back.
        twin.store.owner.client().table("t").unwrap().write(&mut twin.spool(&rows("a", hours.next()))).unwrap();
        twin.store_does("INSERT INTO ever SELECT chain, seq, link FROM $.chunks");
        twin.restore(fate);
        twin.store.owner.client().forget_table("t").unwrap();
        // A file's time of change has the grain of the kernel's tick.
        std::thread::sleep(std::time::Duration::from_millis(20));
        for (file, bytes) in files.iter().zip(backup) {
            match fate {
                "restored" => std::fs::write(file, bytes).unwrap(),
                "lost" => std::fs::remove_file(file).unwrap(),
                _ => {}
            }
        }

        twin.write(&rows("a", hours.next()));
        twin.store_does("INSERT INTO ever SELECT chain, seq, link FROM $.chunks");
        let counts =
            "SELECT count(DISTINCT link) - count(DISTINCT (chain, seq)) || ' ' || count(DISTINCT chain) FROM ever";
        assert_eq!(twin.store_says(counts), format!("0 {chains}"), "{fate}");
        twin.check_all();
    }
}
