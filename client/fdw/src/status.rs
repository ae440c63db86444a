//! The rows of the SQL view `timecrypt.status`.

use crate::error::{self, OrRaise};
use crate::remote::Remote;
use crate::{pg, sql};
use pgrx::JsonB;
use pgrx::prelude::*;
use serde_json::json;
use timecrypt::{Monitor, Problem, TableStatus, Timestamp};

fn text(time: Option<Timestamp>) -> Option<String> {
    time.map(|time| time.to_string())
}

fn sentences(problems: &[Problem]) -> Vec<String> {
    problems.iter().map(Problem::to_string).collect()
}

/// A row for the store, and one for each table that the caller's identity can read.
#[pg_extern(sql = false)]
fn status(server: &str) -> JsonB {
    let server = sql::query::<pg_sys::Oid>("SELECT timecrypt._server($1)", &[server.into()])[0];
    let remote = Remote::of(server, pg::current_user());
    let status = Monitor::new(remote.client.clone()).status(error::log_failure).or_raise();
    check_for_interrupts!();
    let of_table = |table: &TableStatus| {
        json!({
            "table_name": table.name,
            "reachable": status.is_reachable,
            "newest_row": text(table.newest_row),
            "waiting_rows": table.waiting.map(|waiting| waiting.rows),
            "waiting_records": table.waiting.map(|waiting| waiting.records),
            "certificate_ends": text(table.certificates.first().map(|certificate| certificate.ends)),
            "last_audit": text(table.last_audit),
            "last_checkpoint": text(table.last_checkpoint),
            "failed_verifications": table.failed_verifications,
            "problems": sentences(&table.problems),
        })
    };
    let of_store = json!({
        "reachable": status.is_reachable,
        "failed_verifications": status.failed_verifications,
        "problems": sentences(&status.problems),
    });
    JsonB(std::iter::once(of_store).chain(status.tables.iter().map(of_table)).collect())
}
