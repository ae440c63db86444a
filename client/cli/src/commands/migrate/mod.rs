//! `timecrypt migrate`

mod psql;
mod rows;
mod schema;

use serde_json::Value;
use timecrypt::StoreAddress;

use crate::error::{Error, Result};
use crate::output::print;
use crate::terminal::{counted, note, printable, progress, warn};
use psql::{Server, literal};
use rows::{Comparison, Table};

#[derive(clap::Args)]
pub struct Migrate {
    /// The TimescaleDB database, as a URL or connection string; it is only read
    #[arg(value_name = "SOURCE_URL")]
    source: String,
    /// The gateway's database [default: that of `timecrypt gateway`]
    #[arg(long, value_name = "URL", env = "TIMECRYPT_GATEWAY", hide_env_values = true)]
    gateway: Option<String>,
    /// Move only the schemas that match, as in pg_dump
    #[arg(long, value_name = "PATTERN")]
    schema: Vec<String>,
    /// Leave out the tables that match, as in pg_dump
    #[arg(long, value_name = "PATTERN")]
    exclude_table: Vec<String>,
    /// The source is still being written to: copy what it has, and leave the comparison and the policies to a later run
    #[arg(long)]
    live: bool,
    /// Go on although the source's schema has changed, since the gateway's has been changed alike
    #[arg(long)]
    confirm: bool,
}

impl Migrate {
    pub fn run(self) -> Result<()> {
        let url = self.gateway.map_or_else(super::gateway::default_url, Ok)?;
        let (source, gateway) =
            (Server::Source(self.source), Server::Gateway(StoreAddress::parse_with(&url, |_| None)?));
        if source.run("SELECT extname FROM pg_extension WHERE extname = 'timescaledb';")?.is_empty() {
            return Err(
                Error::failed("the source has no TimescaleDB").hint("Move a plain PostgreSQL database with pg_dump.")
            );
        }
        let schemas = self.schema.iter().map(|pattern| format!("--schema={pattern}"));
        let dump = schema::Dump::of(
            &source,
            schemas.chain(self.exclude_table.iter().map(|pattern| format!("--exclude-table={pattern}"))),
        )?;
        let plan = dump.plan(&source)?;

        // The ledger comes with the schema, so no second source can go into the same tables.
        let (ledger, script) =
            (format!("timecrypt_migration.{}", plan["database"].as_str().unwrap_or_default()), dump.script(&plan)?);
        let (name, fingerprint) = (literal(&ledger), schema::fingerprint(&script));
        let note_schema = format!("COMMENT ON TABLE {ledger} IS '{fingerprint}';");
        if gateway.run(&format!("SELECT to_regclass({name});"))?.trim().is_empty() {
            let own = format!(
                "CREATE SCHEMA IF NOT EXISTS timecrypt_migration; CREATE TABLE {ledger} (name text, slice text, summary text);"
            );
            let hint =
                "Nothing was made. Create the extensions and roles that the source uses first, or leave tables out.";
            gateway.run(&format!("BEGIN; {own} {note_schema}\n{script}COMMIT;")).map_err(|error| error.hint(hint))?;
        } else if self.confirm {
            gateway.run(&note_schema)?;
        } else if gateway.run(&format!("SELECT obj_description({name}::regclass, 'pg_class');"))?.trim() != fingerprint
        {
            return Err(Error::failed("the source's schema has changed since it was moved")
                .hint("Make the same changes on the gateway, and run this again with --confirm."));
        }

        let relations = dump.relations(&plan);
        let mut tables: Vec<_> = relations.iter().filter_map(|relation| Table::of(relation, &ledger)).collect();
        tables.sort_by_key(|table| table.name);
        for table in &tables {
            copy(table, &source, &gateway).map_err(|error| error.at(printable(table.name)))?;
        }
        if self.live {
            note("stop the source's writers, and run this again without --live");
            return Ok(());
        }
        Error::gravest(tables.iter().map(|table| confirm(table, table.compare(&source, &gateway)?)))?;

        // Sequences may have moved on during the copy. Without its notes, a later run replaces no rows.
        let latest = dump.plan(&source)?;
        let last: String = dump.relations(&latest).iter().filter_map(|relation| relation["finish"].as_str()).collect();
        gateway.run(&format!("BEGIN; {}{last} TRUNCATE {ledger}; COMMIT;", schema::PATH))?;
        plan["left"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .for_each(|left| warn(format!("not moved: {left}")));
        Ok(())
    }
}

fn copy(table: &Table<'_>, source: &Server, gateway: &Server) -> Result<()> {
    let behind = table.compare(source, gateway)?.behind;
    let bar = progress("copying", behind.len() as u64);
    for slice in &behind {
        table
            .copy(source, gateway, slice)
            .map_err(|error| error.hint("What was copied stays. Run this again to go on."))?;
        bar.inc(1);
    }
    bar.finish_and_clear();
    if !behind.is_empty() {
        note(format!("copied {} of {}", counted(behind.len() as u64, "slice"), table.name));
    }
    Ok(())
}

fn confirm(table: &Table<'_>, Comparison { rows, behind, changed }: Comparison) -> Result<()> {
    let name = printable(table.name);
    let (slice, hint) = match (changed.first(), behind.first()) {
        (Some(slice), _) => (
            slice,
            "Those rows were changed on the gateway, and are kept. To copy the source's, delete them and run this again.",
        ),
        (None, Some((slice, _))) => (slice, "Stop the source's writers, and run this again."),
        (None, None) => return print(format!("{name}: {} on both sides", counted(rows, "row"))),
    };
    let slices = counted((changed.len() + behind.len()) as u64, "slice");
    Err(Error::failed(format!("{name} differs from the source in {slices}"))
        .detail(format!("The first is WHERE {slice}."))
        .hint(hint))
}
