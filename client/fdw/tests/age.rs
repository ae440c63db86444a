//! `timecrypt.max_age`, and as of when a read holds.

use crate::twin::Twin;
use timecrypt::Timestamp;

#[test]
fn a_read_says_its_age_and_fails_past_the_maximum() {
    let (mut twin, before) = (Twin::with_table(), Timestamp::now());
    twin.on_both("INSERT INTO t VALUES ('2025-02-01Z', 'a', 1)");
    twin.run("SELECT pg_sleep(1)");
    for sql in ["SELECT sum(n) FROM t", "SELECT * FROM t"] {
        twin.run("SET timecrypt.max_age = '1d'");
        assert_eq!(twin.agree(sql), 1);
        let plan = twin.explain("ANALYZE", sql);
        let as_of = plan.lines().find_map(|line| line.trim().strip_prefix("As Of: ")).expect(&plan);
        assert!((before..Timestamp::now()).contains(&as_of.parse().unwrap()));
        twin.run("SET timecrypt.max_age = '1s'");
        twin.refuses(sql, "TC004", "older than 1s");
    }
}
