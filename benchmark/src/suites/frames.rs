//! The health workload from a DataFrame of pandas and back, against psycopg's COPY and `read_sql`.

use std::process::{Command, Stdio};

use timecrypt_testkit::{Store, variable};

use crate::Result;
use crate::bench::Bench;
use crate::health::{self, COLUMNS, TABLE};
use crate::report::Row;
use crate::samples::Unit;
use crate::servers::{Plain, timed_load};

pub fn run(bench: &mut Bench) -> Result {
    let (mut plain, rows) = (Plain::new(TABLE, COLUMNS)?, bench.scaled(health::POINTS).to_string());
    let [write, copy, read, read_sql] = bench.loads([Unit::Seconds; 4], || {
        let (store, mut python) = (Store::new(), Command::new(variable("TIMECRYPT_TEST_PYTHON")));
        plain.empty()?;
        timed_load(|| Ok(()))?;
        python.args(["-c", include_str!("frames.py"), &plain.database.admin_url(), &rows]).stderr(Stdio::inherit());
        let output =
            python.env("TIMECRYPT_HOME", store.owner.home()).env("TIMECRYPT_STORE", &store.owner.url).output()?;
        assert!(output.status.success());
        let seconds =
            String::from_utf8(output.stdout)?.lines().map(str::parse).collect::<std::result::Result<Vec<f64>, _>>()?;
        Ok(seconds[..].try_into()?)
    })?;
    bench.report(Row::faster("Python: writing a DataFrame, against psycopg's COPY", [write, copy], 10.0));
    bench.report(Row::faster("Python: reading it, against `read_sql`", [read, read_sql], 3.0));
    Ok(())
}
