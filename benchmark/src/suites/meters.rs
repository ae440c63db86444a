//! Totals of many smart meters through the gateway, against their daily totals in plaintext.

use crate::Result;
use crate::bench::Bench;
use crate::meters::{self, METERS};
use crate::peers::Encrypted;
use crate::servers::Plain;

pub const DAYS: usize = 30;
pub const RUNS: usize = 30;
const DAILY: &str = "SELECT time_bucket('1 day', time) AS day, meter, sum(kwh) AS kwh FROM energy GROUP BY 1, 2";

/// Each one's name, its SQL and the peer's.
pub fn queries() -> [(&'static str, String, &'static str); 3] {
    [
        (
            "each meter's total of a month",
            "SELECT meter, sum(kwh) FROM energy GROUP BY 1 ORDER BY 1".into(),
            "SELECT meter, sum(kwh) FROM daily GROUP BY 1 ORDER BY 1",
        ),
        ("each meter's daily totals", format!("{DAILY} ORDER BY 1, 2"), "SELECT * FROM daily ORDER BY 1, 2"),
        (
            "daily totals of all together",
            "SELECT time_bucket('1 day', time), sum(kwh) FROM energy GROUP BY 1 ORDER BY 1".into(),
            "SELECT day, sum(kwh) FROM daily GROUP BY 1 ORDER BY 1",
        ),
    ]
}

pub fn run(bench: &mut Bench) -> Result {
    let grid = meters::grid(bench.scaled(METERS), DAYS);
    let (mut encrypted, mut plain) = (Encrypted::of(&grid)?, Plain::of(&grid)?);
    plain.sum_up("daily", DAILY, "day, meter")?;
    for (what, ours, theirs) in queries() {
        let times = encrypted.cold_and_warm(&mut plain, &vec![[&ours[..], theirs]; 1 + bench.scaled(RUNS)])?;
        bench.report_both(&format!("Meters: {what}, against daily sums"), times, [3.0, 1.0]);
    }
    Ok(())
}
