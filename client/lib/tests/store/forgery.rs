//! Rows of the store are forged under their own keys, as a reader together with the store could.

use crate::scene::{kind, minute, row, rows, spec, totals};
use crate::sharing::{UNVERIFIED, hour};
use crate::twin::Twin;
use std::time::Duration;
use timecrypt::*;

#[test]
fn nothing_reads_a_forged_chunk_or_signs_it_again() {
    for is_in_tail in [true, false] {
        let mut twin = Twin::new(spec());
        if is_in_tail {
            twin.write_to_tail(&[row("a", 5, 1)])
        } else {
            twin.write(&[row("a", 5, 1)])
        }
        let reader = twin.reader("v", "");
        twin.table.revoke("v", &reader.key.into()).unwrap();
        twin.save("genuine");
        twin.forge_chunk("true");

        // Replacing a row of the same window would write the forged one again too.
        let replace = WriteOptions::new().existing(Existing::Replace);
        assert_eq!(kind(twin.scan(&twin.table, &Selection::all(), Order::Any)), UNVERIFIED);
        assert_eq!(kind(twin.table.compact(Due::All)), UNVERIFIED.filter(|_| is_in_tail));
        assert_eq!(kind(twin.table.rekey()), UNVERIFIED);
        assert_eq!(kind(twin.table.delete(&Filter::all(), minute(1)..minute(9))), UNVERIFIED);
        assert_eq!(kind(twin.table.write_with(&mut twin.spool(&[row("a", 9, 2)]), &replace)), UNVERIFIED);
        assert_eq!(twin.store_says("SELECT version FROM $.heads"), "2");

        twin.restore("genuine");
        assert_eq!(twin.table.rekey().unwrap().rows, 1);
        twin.check_all();
    }
}

#[test]
fn no_forged_sum_goes_into_a_node_an_envelope_or_a_downsampled_record() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", [0, 60, 120]));
    twin.save("genuine");
    twin.forge_sum("$.digests", &twin.place("a", 2));
    twin.store_does("UPDATE $.nodes SET digests = NULL");
    assert_eq!(kind(twin.table.query(&totals().query())), UNVERIFIED);
    assert_eq!(kind(twin.table.write(&mut twin.spool(&rows("a", [180])))), UNVERIFIED);
    twin.view("v", r#""resolution": "1h""#);
    assert_eq!(kind(twin.table.seal_envelopes(&Filter::all(), Closing::Idle)), UNVERIFIED);
    assert_eq!(kind(twin.table.roll_up(hour(0)..hour(6), Some(Duration::from_secs(6 * 3600)))), UNVERIFIED);
    twin.restore("genuine");
    twin.store.owner.client().forget_table("t").unwrap();
    twin.table = twin.store.owner.client().table("t").unwrap();
    twin.write(&rows("a", [180]));
    twin.check_all();
}
