//! Two replicas 2 ms away, of a primary that is 20 ms away. Then the one in use is slowed tenfold.

use std::time::Duration;

use timecrypt::{Client, Home, Query, Selection, Statistic};
use timecrypt_testkit::Store;
use timecrypt_testkit::cluster::Cluster;
use timecrypt_testkit::proxy::Proxy;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::health;
use crate::report::Row;
use crate::samples::{Samples, Unit, timed};

const NEAR: Duration = Duration::from_millis(2);
const READS: usize = 1000;

pub fn run(bench: &mut Bench) -> Result {
    let mut primary = Cluster::stock("");
    let store = Store::stock(primary.database());
    let table = store.owner.client().create_table(&health::spec())?;
    health::write(&table, &health::points(bench.scaled(health::POINTS / 10)))?;
    let hourly = Query::new(Selection::all()).measure("bpm", Statistic::Avg).every("1h".parse()?);
    let (expected, replicas) = (Answer::of_query(&table, &hourly)?, [primary.replica(), primary.replica()]);
    let [home, links @ ..] = [&primary, &replicas[0], &replicas[1]].map(|server| {
        Proxy::to(&store.owner.url.replace(&format!(":{}/", primary.port()), &format!(":{}/", server.port())))
    });
    home.delay(10 * NEAR);
    links.iter().for_each(|link| link.delay(NEAR));
    let address = home.address().with("replicas", &links.each_ref().map(Proxy::server).join(","))?;
    let table = Client::new(Home::open(store.owner.home())?, address).table(health::TABLE)?;

    // The 95th percentile, from the first read on, and how many statements each replica got.
    let measure = || -> Result<(Samples, [u64; 2])> {
        let (before, mut times) = (links.each_ref().map(Proxy::statements), Vec::new());
        for _ in 0..bench.scaled(READS) {
            let (seconds, answer) = timed(|| Answer::of_query(&table, &hourly))?;
            answer.assert_agrees(&expected);
            times.push(seconds);
        }
        times.sort_by(f64::total_cmp);
        Ok((
            Samples::one(Unit::Seconds, times[times.len() * 95 / 100]),
            [0, 1].map(|at| links[at].statements() - before[at]),
        ))
    };
    let (healthy, statements) = measure()?;
    let slowed = usize::from(statements[1] > statements[0]);
    links[slowed].delay(10 * NEAR);
    let (times, statements) = measure()?;
    let share = Samples::one(Unit::Share, statements[slowed] as f64 / statements.iter().sum::<u64>().max(1) as f64);
    bench.report(Row::within(
        "Replicas: the 95th percentile with one slowed, against both healthy",
        [times, healthy],
        2.0,
    ));
    bench.report(Row::alone("Replicas: the reads that the slow one still gets", share));
    Ok(())
}
