//! The DevOps workload as it arrives: for an hour, a commit every 10 seconds with one row of each host.

use timecrypt::{Due, Query, Selection, Statistic, WriteOptions};
use timecrypt_testkit::Store;
use timecrypt_testkit::gateway::Gateway;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::devops::{self, FIELDS};
use crate::report::Row;
use crate::samples::{Samples, Unit, timed};
use crate::servers::{Plain, copy, stored_bytes};

/// The gateway's worker compacts what is ripe every 30 seconds.
const COMMITS_PER_ROUND: usize = 3;

pub fn run(bench: &mut Bench) -> Result {
    let grid = devops::grid(bench.scaled(devops::HOSTS), bench.scaled(devops::STEPS_PER_HOUR).max(3));
    let (store, mut plain) = (Store::new(), Plain::new(grid.table, &grid.columns())?);
    let client = store.owner.client();
    client.set_cache_size(64 << 20);
    let table = client.create_table(&grid.spec())?;
    let gateway = Gateway::new();
    let mut sql = gateway.sql();
    sql.batch_execute(&format!("CREATE TABLE cpu ({})", grid.columns()))?;
    let (of_gateway, mut through_gateway) =
        (gateway.store.owner.client().table(grid.table)?, Samples::new(Unit::Seconds));
    plain.empty()?;
    plain.execute("CREATE INDEX ON cpu (hostname, time DESC)")?;

    let ([mut commits, mut peer], mut totals) = ([Unit::Seconds; 2].map(Samples::new), [0.0; 2]);
    for step in grid.steps() {
        let (ours, ()) = timed(|| grid.write_with(&table, step..step + 1, &WriteOptions::new().tail()))?;
        let binary = grid.binary(step..step + 1);
        let (theirs, ()) = timed(|| plain.copy("FORMAT binary", &binary[..]))?;
        let is_last = step + 1 == grid.steps().end;
        let due = is_last.then_some(Due::All).or(((step + 1) % COMMITS_PER_ROUND == 0).then_some(Due::Ripe));
        let (compaction, _) = timed(|| Ok(due.map(|due| table.compact(due)).transpose()?))?;
        through_gateway.add(timed(|| copy(&mut sql, "COPY cpu FROM STDIN (FORMAT binary)", &binary[..]))?.0);
        due.filter(|_| (step + 1) % (10 * COMMITS_PER_ROUND) == 0).map(|due| of_gateway.compact(due)).transpose()?;
        commits.add(ours);
        peer.add(theirs);
        totals = [totals[0] + ours + compaction, totals[1] + theirs];
    }
    bench.report(Row::within("Live: a commit of one row for each of 1,000 hosts", [commits, peer.clone()], 1.5));
    bench.report(Row::within("Live: such a commit by COPY through the gateway", [through_gateway, peer], 1.5));
    let totals = totals.map(|seconds| Samples::one(Unit::Seconds, seconds));
    bench.report(Row::within("Live: an hour of such commits, with their compaction", totals, 2.0));

    table.refresh_rollups()?;
    let counts = Query::new(Selection::all()).by(grid.tag).measure(FIELDS[0], Statistic::Count);
    let sums = FIELDS.iter().fold(counts, |query, field| query.measure(field, Statistic::Sum));
    let sql = format!(
        r#"SELECT hostname, count(*), sum({}) FROM cpu GROUP BY 1 ORDER BY hostname COLLATE "C""#,
        FIELDS.join("), sum(")
    );
    for table in [&table, &of_gateway] {
        Answer::of_query(table, &sums)?.assert_agrees(&plain.answer(&sql)?);
    }

    // The pages of a compacted tail go to the next tail. An hour is too short for that to show.
    store.database.admin().batch_execute("VACUUM FULL")?;
    plain.execute("VACUUM FULL")?;
    let rows = (grid.steps().end * grid.streams.len()) as f64;
    let bytes =
        [stored_bytes(&store, grid.table)?, plain.bytes()?].map(|bytes| Samples::one(Unit::Bytes, bytes / rows));
    bench.report(Row::within("Live: a row's size once compacted", bytes, 1.0));
    Ok(())
}
