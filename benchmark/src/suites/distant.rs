//! A stock store 20 ms away, against plaintext over the same link. The gateway is beside its application.

use std::time::Duration;

use timecrypt::{Client, Home, WriteOptions};
use timecrypt_testkit::connect;
use timecrypt_testkit::proxy::Proxy;

use super::devops::cases;
use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::devops::{self, STEPS_PER_HOUR};
use crate::peers::{Encrypted, in_turn_with};
use crate::report::Row;
use crate::samples::{Samples, Unit, timed};
use crate::servers::{Plain, copy, stock_store};

const DELAY: Duration = Duration::from_millis(20);
const HOSTS: usize = 100;
const RUNS: usize = 30;

pub fn run(bench: &mut Bench) -> Result {
    let grid = devops::grid(bench.scaled(HOSTS).max(8), 13 * STEPS_PER_HOUR);
    let (mut encrypted, plain) = (Encrypted::within(stock_store(), &grid)?, Plain::of(&grid)?);
    plain.execute("CREATE INDEX ON cpu (hostname, time DESC); CREATE INDEX ON cpu (time DESC); ANALYZE")?;
    let owner = encrypted.gateway.store.owner.on_new_machine();
    let links = [Proxy::to(&owner.url), Proxy::to(&plain.database.admin_url())];
    let port = links[0].server().replace("127.0.0.1:", "");
    encrypted.gateway.database.admin().batch_execute(&format!("ALTER SERVER store OPTIONS (SET port '{port}')"))?;
    let (table, mut peer) =
        (Client::new(Home::open(owner.home())?, links[0].address()).table(grid.table)?, connect(links[1].url()));
    links.iter().for_each(|link| link.delay(DELAY));

    let runs = 1 + bench.scaled(RUNS);
    for (name, cases) in cases(bench, &grid) {
        let cases = &cases[..cases.len().min(runs)];
        let times =
            in_turn_with(Answer::sorted, cases, |sql| encrypted.answer(sql), |sql| Answer::of_sql(&mut peer, sql))?;
        bench.report(Row::within(&format!("20 ms away: {name}"), times, None));
    }

    let (mut commits, mut row) = ([Unit::Seconds; 2].map(Samples::new), [Unit::Seconds; 2].map(Samples::new));
    for step in 0..runs {
        let binary = grid.binary(step..step + 1);
        commits[0].add(timed(|| grid.write_with(&table, step..step + 1, &WriteOptions::new().tail()))?.0);
        commits[1].add(timed(|| copy(&mut peer, "COPY cpu FROM STDIN (FORMAT binary)", &binary[..]))?.0);
        let insert = "INSERT INTO cpu (time, hostname, usage_user) VALUES (now(), 'host_0', 1) RETURNING usage_user";
        row[0].add(timed(|| encrypted.answer(insert))?.0);
        row[1].add(timed(|| Answer::of_sql(&mut peer, insert))?.0);
    }
    bench.report(Row::within("20 ms away: a commit of one row for each host, against COPY", commits, None));
    bench.report(Row::within("20 ms away: an INSERT of one row through the gateway", row, None));
    let binary = grid.binary(grid.steps());
    let times = bench.loads([Unit::Seconds; 2], || {
        let ours = timed(|| grid.write(&table, grid.steps()))?.0;
        Ok([ours, timed(|| copy(&mut peer, "COPY cpu FROM STDIN (FORMAT binary)", &binary[..]))?.0])
    })?;
    bench.report(Row::faster("20 ms away: bulk ingest through the library, against binary COPY", times, None));
    let total = "SELECT count(*), sum(usage_user) FROM cpu";
    encrypted.answer(total)?.assert_agrees(&Answer::of_sql(&mut peer, total)?);
    Ok(())
}
