//! Rows of the store are changed by SQL. A reader gets the right answer or none.

use crate::scene::{minute, refusals};
use crate::twin::Twin;
use timecrypt_testkit::is_stock;

/// Whether some read must fail. Otherwise the store may also pass over the damage.
#[derive(PartialEq)]
enum Is {
    Fatal,
    Survivable,
}

use Is::*;

fn flip(column: &str, at: &str) -> String {
    format!("set_byte({column}::bytea, {at}, get_byte({column}::bytea, {at}) # 1)")
}

/// Exchanges a column between the one row that `a` selects and the one that `b` does.
fn swap(relation: &str, column: &str, a: &str, b: &str) -> String {
    format!(
        "UPDATE {relation} SET {column} = CASE WHEN {a} THEN (SELECT {column} FROM {relation} WHERE {b}) \
         ELSE (SELECT {column} FROM {relation} WHERE {a}) END WHERE ({a}) OR ({b})"
    )
}

/// Puts a changed copy of some rows in, and with `moves` takes them out.
fn copy(relation: &str, rows: &str, change: &str, moves: bool) -> String {
    format!(
        "CREATE TEMP TABLE copied AS SELECT * FROM {relation} WHERE {rows}; UPDATE copied SET {change}; \
         DELETE FROM {relation} WHERE {moves} AND {rows}; INSERT INTO {relation} TABLE copied; DROP TABLE copied"
    )
}

fn place(twin: &Twin, host: &str, hour: i64) -> String {
    format!("stream = {} AND time = '{}'", twin.stream(host), minute(60 * hour))
}

/// What can be done to any relation with a row for each stream and time.
fn row_changes(twin: &Twin, relation: &str, hours: [i64; 2], lost: fn() -> Is) -> Vec<(String, Is)> {
    let (here, later, other) = (place(twin, "a", hours[0]), place(twin, "a", hours[1]), place(twin, "b", hours[0]));
    vec![
        (format!("DELETE FROM {relation} WHERE {here}"), lost()),
        (format!("DELETE FROM {relation} WHERE stream = {}", twin.stream("b")), lost()),
        (format!("UPDATE {relation} SET load = NULL WHERE {here}"), Survivable),
        (format!("UPDATE {relation} SET load = bytes, bytes = load WHERE {here}"), Fatal),
        (swap(relation, "load", &here, &other), Survivable),
        (swap(relation, "load", &here, &later), Survivable),
        (copy(relation, &here, "chain = chain", false), Survivable),
        (copy(relation, &here, "time = time + interval '2 days'", false), Survivable),
        (copy(relation, &here, "time = time + interval '2 days'", true), Survivable),
        (copy(relation, &here, "time = time + interval '2 years'", true), lost()),
        (copy(relation, &here, &format!("stream = {}", twin.stream("b")), true), lost()),
    ]
}

/// Changes a count, a sum, a tag, a square, the squares' tag, a link's MAC and each wrap.
fn digest_changes(relation: &str, place: &str) -> Vec<(String, Is)> {
    let change = |at| (format!("UPDATE {relation} SET load = {} WHERE {place}", flip("load", at)), Fatal);
    ["24", "40", "72", "88", "136", "185", "length(load::bytea) - 17", "length(load::bytea) - 1"].map(change).into()
}

fn try_each(mut twin: Twin, changes: Vec<(String, Is)>) {
    let truth = twin.truth();
    let client = twin.store.owner.client();
    client.set_cache_size(0);
    let cold = client.table("t").unwrap();
    twin.save("good");
    for (sql, is) in changes {
        assert_eq!(refusals("nothing", twin.read(&twin.table), &truth), 0);
        twin.store_does(&sql);
        // A warm reader need not notice what it does not fetch.
        refusals(&sql, twin.read(&twin.table), &truth);
        let mut refused = refusals(&sql, twin.read(&cold), &truth);
        let new_machine = twin.store.owner.on_new_machine();
        let on_new_machine = match new_machine.client().table("t") {
            Ok(table) => refusals(&sql, twin.read(&table), &truth),
            Err(error) => refusals(&sql, vec![Err(error)], &truth),
        };
        if sql.contains("directory") {
            // An open table does not fetch the entries that it has. A new process does.
            refused += twin.store.owner.client().table("t").err().map_or(0, |e| refusals(&sql, vec![Err(e)], &truth));
        }
        assert!(is == Survivable || refused.min(on_new_machine) > 0, "not noticed: {sql}");
        twin.restore("good");
    }
    assert_eq!(refusals("nothing", twin.read(&twin.table), &truth), 0);
}

#[test]
fn changed_digests_and_extremes() {
    let twin = Twin::eventful();
    let (here, later) = (place(&twin, "a", 12), place(&twin, "a", 13));
    let mut changes = row_changes(&twin, "$.digests", [12, 13], || Fatal);
    changes.extend(digest_changes("$.digests", &here));
    let set = |change: &str| (format!("UPDATE $.digests SET {change} WHERE {here}"), Fatal);
    changes.extend([
        set(&format!("extremes[3] = {}", flip("extremes[3]", "5"))),
        set("extremes[3] = extremes[4]"),
        set("extremes[3] = NULL"),
        set("extremes = NULL"),
        set("load = rows"),
        (swap("$.digests", "extremes", &here, &later), Fatal),
        (swap("$.digests", "digests_proof", &here, &later), Fatal),
        (swap("$.digests", "extremes_proof", &here, &later), Fatal),
        (format!("DELETE FROM $.digests WHERE {later}"), Fatal),
    ]);
    let sums = [format!(", generate_series(1, 2) WHERE {here}"), format!(" WHERE ({here}) OR ({later})")];
    let sums = sums.iter().filter(|_| !is_stock());
    changes.extend(sums.map(|rows| set(&format!("load = (SELECT timecrypt.sum(load) FROM $.digests{rows})"))));
    try_each(twin, changes);
}

#[test]
fn changed_chunks_and_links() {
    let twin = Twin::eventful();
    let mut changes = row_changes(&twin, "$.chunks", [10, 11], || Fatal);
    // A ragged edge, and the last record of the tail.
    for here in [place(&twin, "a", 10), place(&twin, "a", 98)] {
        let set = |change: String| (format!("UPDATE $.chunks SET {change} WHERE {here}"), Fatal);
        let flips = [("load", "0"), ("load", "3"), ("load", "length(load) - 1"), ("rows", "3")];
        let links = ["0", "1", "9", "10", "14", "25", "26", "length(link) - 1"].map(|at| ("link", at));
        changes.extend(flips.into_iter().chain(links).map(|(c, at)| set(format!("{c} = {}", flip(c, at)))));
        changes.extend(["load = ''", "load = substr(load, 1, 20)", "link = ''"].map(|change| set(change.into())));
        changes.push((swap("$.chunks", "link", &here, &place(&twin, "a", 11)), Fatal));
        changes.push((format!("DELETE FROM $.chunks WHERE {here}"), Fatal));
    }
    try_each(twin, changes);
}

#[test]
#[ignore = "a stock store has no rollups"]
fn changed_rollups_needs_extension() {
    let mut twin = Twin::eventful();
    let [daily, coarse]: [String; 2] = twin.rollup_tables().try_into().unwrap();
    let mut changes = row_changes(&twin, &daily, [0, 24], || Survivable);
    changes.extend(digest_changes(&daily, &place(&twin, "a", 0)));
    changes.extend(digest_changes(&coarse, "true").into_iter().map(|(sql, _)| (sql, Survivable)));
    changes.push((format!("UPDATE {coarse} SET load = (SELECT timecrypt.sum(load) FROM {coarse})"), Survivable));
    changes.push((format!("UPDATE {daily} SET bytes = NULL"), Fatal));
    try_each(twin, changes);
}

#[test]
fn changed_nodes() {
    let twin = Twin::eventful();
    let of_a =
        |first: u32, last: u32| format!("stream = {} AND (first_seq, last_seq) = ({first}, {last})", twin.stream("a"));
    let (root, day, next) = (of_a(1, 96), of_a(1, 24), of_a(25, 48));
    let set = |change: String, place: &str| format!("UPDATE $.nodes SET {change} WHERE {place}");
    let mut changes = vec![
        format!("DELETE FROM $.nodes WHERE {root}"),
        format!("DELETE FROM $.nodes WHERE {day}"),
        set(format!("digests[3] = {}", flip("digests[3]", "40")), &root),
        set(format!("extremes[3] = {}", flip("extremes[3]", "5")), &next),
        set("extremes = NULL".into(), &next),
        set("level = level + 1".into(), &day),
    ];
    // The rollups have the proof of a closed node's digests.
    changes.push(set(format!("digests_proof = {}", flip("digests_proof", "9")), &root));
    for column in ["children", "extremes_proof"] {
        changes.push(swap("$.nodes", column, &day, &next));
        let flipped = |share| format!("{column} = {}", flip(column, &format!("(length({column}) - 1) * {share} / 4")));
        changes.extend((0..=4).map(|share| set(flipped(share), &next)));
    }
    if is_stock() {
        changes.extend([
            set(format!("digests[3] = {}", flip("digests[3]", "40")), &next),
            set("digests = NULL".into(), &day),
        ]);
        changes.extend(
            ["runs = '{}'", "runs[1] = 5", "runs[4] = 9", "last_window = 0"].map(|change| set(change.into(), &day)),
        );
        changes.extend(
            ["'{}'", "spans[13:]", "spans || spans"].map(|spans| format!("UPDATE $.heads SET spans = {spans}")),
        );
    }
    try_each(twin, changes.into_iter().map(|sql| (sql, Fatal)).collect());
}

#[test]
fn changed_heads_and_directory_entries() {
    let twin = Twin::eventful();
    let [a, b] = ["a", "b"].map(|host| format!("stream = {}", twin.stream(host)));
    let mut changes = vec![
        format!("DELETE FROM $.heads WHERE {a}"),
        "DELETE FROM $.heads".into(),
        format!("UPDATE $.heads SET head = '' WHERE {a}"),
        format!("UPDATE $.heads SET head = head || '\\x00' WHERE {a}"),
        swap("$.heads", "head", &a, &b),
        "DELETE FROM $.directory".into(),
        "DELETE FROM $.directory WHERE position = 0".into(),
        "UPDATE $.directory SET position = 5 WHERE position = 1".into(),
        "INSERT INTO $.directory SELECT 2, entry FROM $.directory WHERE position = 1".into(),
        swap("$.directory", "entry", "position = 0", "position = 1"),
    ];
    for share in 0..=12 {
        let at = |column: &str| flip(column, &format!("(length({column}) - 1) * {share} / 12"));
        changes.push(format!("UPDATE $.heads SET head = {} WHERE {a}", at("head")));
        changes.push(format!("UPDATE $.directory SET entry = {} WHERE position = {}", at("entry"), share % 2));
    }
    try_each(twin, changes.into_iter().map(|sql| (sql, Fatal)).collect());
}
