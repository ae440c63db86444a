//! What a write does about rows that are stored already.

use crate::scene::{row, rows, spec};
use crate::twin::{Row, Twin};
use timecrypt::*;

/// The rows that were added, skipped and deleted.
fn import(twin: &Twin, rows: &[Row], existing: Existing) -> Result<(u64, u64, u64)> {
    let written = twin.table.write_with(&mut twin.spool(rows), &WriteOptions::new().existing(existing))?;
    Ok((written.rows, written.skipped, written.deleted))
}

#[test]
fn a_repeated_or_grown_file_adds_only_what_is_new() {
    let mut twin = Twin::new(spec());
    let same_time = [1, 1, 2, 1, 3].map(|value| row("a", 300, value));
    let file = [rows("b", 0..100), rows("a", 0..300), same_time.to_vec(), rows("a", 301..400)].concat();
    // It first ends in the middle of the equal timestamps.
    assert_eq!(import(&twin, &file[..402], Existing::Skip).unwrap(), (402, 0, 0));
    assert_eq!(import(&twin, &file[..402], Existing::Skip).unwrap(), (0, 402, 0));
    assert_eq!(twin.store_says("SELECT count(*) FROM $.batches"), "1");
    assert_eq!(import(&twin, &file, Existing::Skip).unwrap(), (102, 402, 0));
    assert_eq!(import(&twin, &file, Existing::Append).unwrap(), (0, 504, 0));
    twin.insert_plain(&file);
    twin.check_all();

    assert_eq!(import(&twin, &file, Existing::Ignore).unwrap(), (504, 0, 0));
    twin.insert_plain(&file);
    twin.check_all();
}

#[test]
fn a_corrected_file_is_refused_kept_beside_or_swapped_in() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..300));
    let corrected = [rows("new", 0..10), rows("a", 90..150), vec![row("a", 150, -1)], rows("a", 151..200)].concat();

    let error = import(&twin, &corrected, Existing::Skip).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict);
    assert!(error.to_string().contains("2024-03-01T02:30:00Z for host=a"), "{error}");
    assert_eq!(twin.store_says("SELECT count(*) FROM $.heads"), "1");
    twin.check_all();

    assert_eq!(import(&twin, &corrected, Existing::Append).unwrap(), (11, 109, 0));
    twin.insert_plain(&[rows("new", 0..10), vec![row("a", 150, -1)]].concat());
    twin.check_all();

    assert_eq!(import(&twin, &corrected, Existing::Replace).unwrap(), (120, 0, 121));
    twin.clear_plain(&corrected);
    twin.insert_plain(&corrected);
    twin.check_all();
}
