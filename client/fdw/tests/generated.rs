//! Random queries. `TIMECRYPT_SEEDS=from..to` runs other seeds.

use crate::twin::{Reads, Twin};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// A part of a query, and whether it can be pushed down.
type Part = (String, bool);

struct Generator(StdRng);

impl Generator {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices.choose(&mut self.0).unwrap()
    }

    fn time(&mut self) -> String {
        let day = self.pick(&["03-19", "03-27", "03-30", "03-31", "04-05", "06-01", "10-26", "10-27", "10-28"]);
        let (hour, minute) = (self.0.random_range(0..24), self.pick(&["00:00", "11:00", "33:01", "47:12.5"]));
        format!("'2024-{day} {hour}:{minute}Z'")
    }

    fn bucket(&mut self) -> Part {
        let width = self.pick(&["7 min", "1 hour", "90 min", "6 hours", "1 day", "3 days", "1 week"]);
        let zone = self.pick(&["UTC", "Europe/Berlin", "Asia/Kathmandu", "America/Santiago", "CET", "UTC+3"]);
        let unit = self.pick(&["minute", "hour", "day", "week", "month", "year"]);
        let seconds = self.pick(&["600", "3600", "10800", "86400"]);
        let expression = match self.0.random_range(0..9) {
            0 => format!("time_bucket('{width}', time)"),
            1 => format!("time_bucket('{width}', time, '{zone}')"),
            2 => format!("time_bucket('{width}', time, timestamptz {})", self.time()),
            3 => format!("time_bucket('2 months', time, '{zone}')"),
            4 => format!("date_bin('{width}', time, {})", self.time()),
            5 => format!("date_trunc('{unit}', time)"),
            6 => format!("date_trunc('{unit}', time, '{zone}')"),
            7 => format!("floor(extract(epoch from time)/{seconds})*{seconds}"),
            _ => return ("to_char(time, 'DD')".into(), false),
        };
        (expression, true)
    }

    fn aggregate(&mut self) -> Part {
        let field = self.pick(&["usage", "tiny", "bytes", "procs", "price"]);
        match self.0.random_range(0..20) {
            0 => (format!("sum({field} / 2)"), false),
            1 | 2 => ("count(*)".into(), true),
            _ => (format!("{}({field})", self.pick(&["count", "sum", "avg", "min", "max", "stddev", "var_pop"])), true),
        }
    }

    fn condition(&mut self) -> Part {
        match self.0.random_range(0..12) {
            0 => (self.pick(&["usage > 50", "up", "note IS NULL", "procs <= 3"]).into(), false),
            1..5 => (
                self.pick(&[
                    "host = 'host_3'",
                    "host <> 'host_0'",
                    "region IN ('eu')",
                    "coalesce(host, '') < 'host_2'",
                ])
                .into(),
                true,
            ),
            _ => (format!("time {} {}", self.pick(&["<", "<=", ">", ">="]), self.time()), true),
        }
    }

    fn some(&mut self, counts: std::ops::Range<usize>, part: fn(&mut Self) -> Part) -> Vec<Part> {
        (0..self.0.random_range(counts)).map(|_| part(self)).collect()
    }

    fn query(&mut self) -> Part {
        let mut keys = self.some(0..2, Self::bucket);
        keys.extend(["host", "region"].into_iter().filter(|_| self.0.random_bool(0.3)).map(|tag| (tag.into(), true)));
        let (aggregates, conditions) = (self.some(1..4, Self::aggregate), self.some(0..4, Self::condition));
        let join =
            |parts: &[Part], between: &str| parts.iter().map(|(sql, _)| sql.as_str()).collect::<Vec<_>>().join(between);
        let mut sql = format!("SELECT {} FROM cpu", join(&[keys.clone(), aggregates.clone()].concat(), ", "));
        if !conditions.is_empty() {
            sql += &format!(" WHERE {}", join(&conditions, " AND "));
        }
        if !keys.is_empty() {
            sql += &format!(" GROUP BY {}", join(&keys, ", "));
        }
        if self.0.random_bool(0.15) {
            sql += " HAVING count(price) > 2";
        }
        (sql, [keys, aggregates, conditions].iter().flatten().all(|(_, pushes)| *pushes))
    }
}

#[test]
fn random_queries_agree_with_the_plaintext_twin() {
    let seeds = std::env::var("TIMECRYPT_SEEDS").unwrap_or_else(|_| "0..300".into());
    let (from, to) = seeds.split_once("..").unwrap();
    let (mut twin, mut rows) = (Twin::with_metrics(), 0);
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        let mut generator = Generator(StdRng::seed_from_u64(seed));
        let (zone, (sql, pushes)) = (generator.pick(&["UTC", "Europe/Berlin", "Asia/Kathmandu"]), generator.query());
        println!("seed {seed}, in {zone}");
        twin.run(&format!("SET timezone = '{zone}'"));
        rows += twin.agree(&sql);
        assert_eq!(twin.reads(&sql), Some(if pushes { Reads::Statistics } else { Reads::Rows }), "{sql}");
    }
    assert!(rows > 0);
}
