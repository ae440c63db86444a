//! TSBS's DevOps queries through the gateway, in the same SQL as a hypertable with TSBS's indexes.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};
use timecrypt::WriteOptions;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::devops::{self, FIELDS, HOSTS, STEPS_PER_HOUR};
use crate::grid::{Grid, after};
use crate::peers::{Encrypted, in_turn, in_turn_with};
use crate::report::Row;
use crate::servers::{Plain, settle};

const HOURS: usize = 13;
/// How many cases are drawn of a query of some hosts, and of one that takes its peer seconds.
const MANY: usize = 200;
const FEW: usize = 3;
const FED_STEPS: usize = 60;

const LASTPOINT: &str = "SELECT DISTINCT ON (hostname) * FROM cpu ORDER BY hostname, time DESC";
/// What TSBS asks where the hosts have a table of their own. It needs no skip scan.
const LASTPOINT_BY_JOIN: &str = "SELECT cpu.* FROM hosts, LATERAL (
    SELECT * FROM cpu WHERE hostname = hosts.name ORDER BY time DESC LIMIT 1) AS cpu ORDER BY hosts.name";

/// Draws the hosts and times of queries, as TSBS does.
struct Dice<'a> {
    grid: &'a Grid,
    random: StdRng,
}

impl Dice<'_> {
    fn hosts(&mut self, count: usize) -> String {
        let hosts: Vec<_> = self.grid.streams.choose_multiple(&mut self.random, count).cloned().collect();
        format!("hostname IN ('{}')", hosts.join("', '"))
    }

    /// A stretch that starts at any second.
    fn stretch(&mut self, hours: i64) -> [timecrypt::Timestamp; 2] {
        let start = self.random.random_range(0..self.grid.seconds() - hours * 3600);
        [after(start), after(start + hours * 3600)]
    }

    fn times(&mut self, hours: i64) -> String {
        let [from, to] = self.stretch(hours);
        format!("time >= '{from}' AND time < '{to}'")
    }

    fn maxima(&mut self, fields: usize, hosts: usize, hours: i64, seconds: u32) -> String {
        format!(
            "SELECT time_bucket('{seconds} seconds', time), max({}) FROM cpu WHERE {} AND {} GROUP BY 1 ORDER BY 1",
            FIELDS[..fields].join("), max("),
            self.hosts(hosts),
            self.times(hours)
        )
    }

    fn averages(&mut self, fields: usize) -> String {
        format!(
            "SELECT time_bucket('3600 seconds', time), hostname, avg({}) FROM cpu WHERE {} GROUP BY 1, 2 ORDER BY 1, 2",
            FIELDS[..fields].join("), avg("),
            self.times(12)
        )
    }

    fn busy(&mut self) -> String {
        format!("SELECT * FROM cpu WHERE usage_user > 90.0 AND {}", self.times(12))
    }

    /// Of a host that is busy in every stretch of 12 hours, so that there is an answer to compare.
    fn busy_host(&mut self) -> String {
        let Grid { streams, values, .. } = self.grid;
        let is_busy = |host: &usize| {
            let gauge = values.iter().skip(host * FIELDS.len()).step_by(streams.len() * FIELDS.len());
            gauge.take(12 * STEPS_PER_HOUR).skip(STEPS_PER_HOUR).any(|&usage| usage > 90.0)
        };
        let first = self.random.random_range(0..streams.len());
        let host = (first..streams.len()).chain(0..first).find(is_busy).unwrap_or(first);
        format!("{} AND hostname = '{}'", self.busy(), streams[host])
    }

    fn rack(&mut self) -> String {
        format!(
            "SELECT time_bucket('3600 seconds', time), avg(usage_user) FROM cpu JOIN racks ON name = hostname
             WHERE rack = {} AND {} GROUP BY 1 ORDER BY 1",
            self.random.random_range(0..self.grid.streams.len().div_ceil(10)),
            self.times(12)
        )
    }

    fn changes(&mut self) -> String {
        format!(
            "SELECT max(usage_user - (SELECT usage_user FROM cpu WHERE hostname = o.hostname AND time < o.time ORDER BY time DESC LIMIT 1))
             FROM cpu o WHERE {}",
            self.hosts(1)
        )
    }

    fn last_minutes(&mut self) -> String {
        format!(
            "SELECT time_bucket('60 seconds', time) AS minute, max(usage_user) FROM cpu WHERE time < '{}'
             GROUP BY minute ORDER BY minute DESC LIMIT 5",
            self.stretch(1)[1]
        )
    }
}

type Draw = fn(&mut Dice<'_>) -> String;

/// By TSBS's names, whose numbers are those of fields, hosts and hours.
const QUERIES: [(&str, usize, Draw); 11] = [
    ("single-groupby-1-1-1", MANY, |dice| dice.maxima(1, 1, 1, 60)),
    ("single-groupby-1-1-12", MANY, |dice| dice.maxima(1, 1, 12, 60)),
    ("single-groupby-5-8-1", MANY, |dice| dice.maxima(5, 8, 1, 60)),
    ("cpu-max-all-1", MANY, |dice| dice.maxima(10, 1, 8, 3600)),
    ("cpu-max-all-8", MANY / 4, |dice| dice.maxima(10, 8, 8, 3600)),
    ("double-groupby-1", FEW, |dice| dice.averages(1)),
    ("double-groupby-all", FEW, |dice| dice.averages(10)),
    ("high-cpu-1", MANY, |dice| dice.busy_host()),
    ("high-cpu-all", FEW, |dice| dice.busy()),
    ("groupby-orderby-limit", MANY / 4, |dice| dice.last_minutes()),
    ("lastpoint", FEW, |_| LASTPOINT.into()),
];

/// Those of all hosts, which a dashboard asks again and again.
const REPEATED: [&str; 3] = ["high-cpu-all", "groupby-orderby-limit", "lastpoint"];

/// Not TSBS's. Each comes with its target.
const JOINS: [(&str, Draw, f64); 2] = [
    ("an aggregate joined to 10 hosts in a table of racks", |dice| dice.rack(), 1.0),
    ("each row's previous row, by a correlated subquery", |dice| dice.changes(), 3.0),
];

/// Each query's name, and the cases that are drawn of it.
pub fn cases(bench: &Bench, grid: &Grid) -> Vec<(&'static str, Vec<String>)> {
    let mut dice = Dice { grid, random: StdRng::seed_from_u64(6) };
    QUERIES.map(|(name, count, draw)| (name, (0..=bench.scaled(count)).map(|_| draw(&mut dice)).collect())).into()
}

pub fn grid(bench: &Bench) -> Grid {
    devops::grid(bench.scaled(HOSTS).max(8), HOURS * STEPS_PER_HOUR)
}

pub fn run(bench: &mut Bench) -> Result {
    let grid = grid(bench);
    let (mut encrypted, mut plain) = (Encrypted::of(&grid)?, Plain::of(&grid)?);
    plain.execute(
        "CREATE INDEX ON cpu (hostname, time DESC); CREATE INDEX ON cpu (time DESC);
         CREATE TABLE hosts AS SELECT hostname AS name FROM cpu WHERE time = (SELECT min(time) FROM cpu)",
    )?;
    settle(&plain.database)?;

    for (name, cases) in cases(bench, &grid) {
        if REPEATED.contains(&name) {
            let cases: Vec<_> = cases.iter().map(|sql| [&sql[..]; 2]).collect();
            bench.report_both(&format!("DevOps: {name}"), encrypted.cold_and_warm(&mut plain, &cases)?, [1.0; 2]);
            continue;
        }
        let tidy = if cases[0].contains("ORDER BY") { |answer| answer } else { Answer::sorted };
        let times = in_turn_with(tidy, &cases, |sql| encrypted.answer(sql), |sql| plain.answer(sql))?;
        bench.report(Row::within(&format!("DevOps: {name}"), times, 1.0));
    }
    let cases = vec![(); 1 + bench.scaled(MANY / 10)];
    let times = in_turn(&cases, |()| encrypted.answer(LASTPOINT), |()| plain.answer(LASTPOINT_BY_JOIN))?;
    bench.report(Row::within("DevOps: lastpoint, against a lateral join from a table of hosts", times, None));

    let racks = format!(
        "CREATE TABLE racks (name text PRIMARY KEY, rack int);
         INSERT INTO racks SELECT name, (at - 1) / 10 FROM unnest('{{{}}}'::text[]) WITH ORDINALITY AS hosts (name, at); ANALYZE racks",
        grid.streams.join(",")
    );
    plain.execute(&racks)?;
    encrypted.gateway.sql().batch_execute(&racks)?;
    let (mut dice, count) = (Dice { grid: &grid, random: StdRng::seed_from_u64(7) }, 1 + bench.scaled(MANY / 10));
    for (name, draw, target) in JOINS {
        let cases: Vec<_> = (0..count).map(|_| draw(&mut dice)).collect();
        let times = in_turn(&cases, |sql| encrypted.answer(sql), |sql| plain.answer(sql))?;
        bench.report(Row::within(&format!("DevOps: {name}"), times, target));
    }
    while_fed(bench, &grid, (&mut encrypted, &mut plain))
}

/// The queries of all hosts up to the latest row, as a feed adds half as many slabs as make it ripe. A warm one
/// was last asked before the latest commit.
fn while_fed(bench: &mut Bench, stored: &Grid, (encrypted, plain): (&mut Encrypted, &mut Plain)) -> Result {
    let (start, commits) = (stored.steps().end, bench.scaled(FED_STEPS).max(2));
    let grid = devops::grid(stored.streams.len(), start + commits + REPEATED.len() * (FEW + 2));
    let mut steps = start..grid.steps().end;
    let mut commit = |encrypted: &Encrypted, plain: &mut Plain| -> Result {
        let step = steps.next().ok_or("the feed has ended")?;
        grid.write_with(&encrypted.table, step..step + 1, &WriteOptions::new().tail())?;
        plain.copy("FORMAT binary", &grid.binary(step..step + 1)[..])
    };
    (0..commits).try_for_each(|_| commit(encrypted, plain))?;
    let queries = [
        format!("SELECT * FROM cpu WHERE usage_user > 90.0 AND time >= '{}'", after(2 * 3600)),
        "SELECT time_bucket('60 seconds', time) AS minute, max(usage_user) FROM cpu GROUP BY minute ORDER BY minute DESC LIMIT 5".into(),
        LASTPOINT.into(),
    ];
    for (name, sql) in REPEATED.into_iter().zip(queries) {
        let times = encrypted.cold_and_warm_with(plain, &[[&sql[..]; 2]; FEW + 1], &mut commit)?;
        bench.report_both(&format!("DevOps: {name}, while a feed runs"), times, [1.0; 2]);
    }
    Ok(())
}
