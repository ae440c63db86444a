//! Copies and compares a table in slices. A hypertable has one for each interval of its chunks.
//!
//! The gateway notes a summary of each slice as it was copied. One that no longer has it is not replaced.

use std::collections::BTreeMap;

use serde_json::Value;

use super::psql::{Server, literal};
use crate::error::{Error, Result};

/// The number of rows and a sum of their hashes, by the condition that selects the slice.
type Summaries = BTreeMap<String, String>;

fn summaries(server: &Server, script: &str) -> Result<Summaries> {
    serde_json::from_str(&server.run(script)?)
        .map_err(|cause| Error::failed(format!("cannot read the summaries: {cause}")))
}

pub struct Table<'a> {
    pub name: &'a str,
    columns: &'a str,
    plan: &'a Value,
    /// The gateway's table of summaries.
    ledger: &'a str,
}

#[derive(Default)]
pub struct Comparison {
    pub rows: u64,
    /// The slices that differ and can be replaced, each with its summary on the gateway.
    pub behind: Vec<(String, Option<String>)>,
    /// Those that differ, and that something else has changed on the gateway.
    pub changed: Vec<String>,
}

impl<'a> Table<'a> {
    /// `None` for a relation without rows of its own.
    pub fn of(plan: &'a Value, ledger: &'a str) -> Option<Self> {
        plan.get("source")?;
        Some(Self { name: plan["name"].as_str()?, columns: plan["columns"].as_str()?, plan, ledger })
    }

    fn part(&self, key: &str, otherwise: &'a str) -> &'a str {
        self.plan[key].as_str().unwrap_or(otherwise)
    }

    /// Rows are compared as text, since not every type has an equality.
    fn summary(&self) -> String {
        let hash = format!("encode(sha256(convert_to(ROW({})::text, 'UTF8')), 'hex')", self.columns);
        format!("count(*) || ' ' || sum(('x' || left({hash}, 16))::bit(64)::bigint)")
    }

    fn all_summaries(&self, relation: &str) -> String {
        format!(
            "SELECT coalesce(jsonb_object_agg({}, summary), '{{}}') FROM (SELECT {}, {} FROM {relation} GROUP BY 1) AS slices(slice, summary);",
            self.part("condition", "'true'"),
            self.part("slice", "0"),
            self.summary(),
        )
    }

    /// Sets psql's variable `target` to the gateway's table with the rows.
    fn target(&self) -> String {
        format!("SELECT coalesce(timecrypt._rows_of({0}), {0}) AS target \\gset\n", literal(self.name))
    }

    pub fn compare(&self, source: &Server, gateway: &Server) -> Result<Comparison> {
        let wanted = summaries(source, &self.all_summaries(self.part("source", "")))?;
        let found = summaries(gateway, &(self.target() + &self.all_summaries("ONLY :target")))?;
        let noted = format!(
            "SELECT coalesce(jsonb_object_agg(slice, summary), '{{}}') FROM {} WHERE name = {};",
            self.ledger,
            literal(self.name)
        );
        let noted = summaries(gateway, &noted)?;
        let rows = wanted.values().filter_map(|summary| summary.split(' ').next()?.parse::<u64>().ok()).sum();
        let mut comparison = Comparison { rows, ..Comparison::default() };
        for slice in wanted.keys().chain(found.keys().filter(|slice| !wanted.contains_key(*slice))) {
            match found.get(slice) {
                summary if summary == wanted.get(slice) => {}
                summary if summary.is_none() || summary == noted.get(slice) => {
                    comparison.behind.push((slice.clone(), summary.cloned()))
                }
                _ => comparison.changed.push(slice.clone()),
            }
        }
        Ok(comparison)
    }

    /// Replaces a slice in one transaction, if it still has the summary `found`. Like a restore, it fires no trigger.
    pub fn copy(&self, source: &Server, gateway: &Server, (slice, found): &(String, Option<String>)) -> Result<()> {
        let Self { columns, ledger, .. } = self;
        let (key, summary) = (format!("{}, {}", literal(self.name), literal(slice)), self.summary());
        let before = format!(
            "{}BEGIN; LOCK ONLY :target IN EXCLUSIVE MODE;
             SELECT set_config('session_replication_role', 'replica', true) FROM pg_class WHERE oid = :'target'::regclass AND (relhastriggers OR relhasrules);
             SELECT 'DO $$ BEGIN RAISE ''another client is writing to the table''; END $$' FROM ONLY :target WHERE {slice}
             HAVING {summary} IS DISTINCT FROM {} \\gexec
             {}
             COPY :target ({columns}) FROM STDIN;\n",
            self.target(),
            found.as_deref().map_or("NULL".into(), literal),
            if found.is_some() { format!("DELETE FROM ONLY :target WHERE {slice};") } else { String::new() },
        );
        let after = format!(
            "DELETE FROM {ledger} WHERE (name, slice) = ({key});
             INSERT INTO {ledger} SELECT {key}, {summary} FROM ONLY :target WHERE {slice} HAVING count(*) > 0; COMMIT;\n"
        );
        gateway.copy(
            (&before, &after),
            source,
            &format!("COPY (SELECT {columns} FROM {} WHERE {slice}) TO STDOUT;", self.part("source", "")),
        )
    }
}
