//! `timecrypt writer`

use std::time::Duration;

use timecrypt::{Access, Client, Table};

use super::{AddRoles, RemoveRoles, explain_revocation, parse_key};
use crate::context::{Context, with_tables};
use crate::error::Result;
use crate::output::{Format, Line, Printer, Sort, text};
use crate::selection::Streams;
use crate::terminal::{counted, note, printable, say};

#[derive(clap::Subcommand)]
pub enum Writer {
    /// Let another identity write, read and delete some or all streams of a table
    Add {
        /// The table
        table: String,
        /// What `timecrypt whoami` prints on the device
        public_key: String,
        #[command(flatten)]
        streams: Streams,
        /// How long its certificate lasts after each renewal [default: 30d]
        #[arg(long, value_name = "LENGTH", value_parser = timecrypt::parse_duration)]
        lifetime: Option<Duration>,
        #[command(flatten)]
        roles: AddRoles,
    },
    /// Renew all certificates now; `timecrypt maintain` renews those that are half spent
    Renew {
        /// The table [default: all that this identity owns]
        table: Option<String>,
    },
    /// End a writer's certificate
    Revoke {
        /// The table
        table: String,
        /// The writer, as `timecrypt writer list` prints it
        public_key: String,
        #[command(flatten)]
        roles: RemoveRoles,
    },
    /// List the writers that this identity has authorised, and its own certificates
    List {
        /// The table [default: all]
        table: Option<String>,
        /// How to print the list
        #[arg(long, default_value = "table")]
        format: Format,
    },
}

fn with_chosen(client: &Client, table: Option<&str>, work: impl FnOnce(&[Table]) -> Result<()>) -> Result<()> {
    match table {
        Some(name) => work(&[client.table(name)?]),
        None => with_tables(client, work),
    }
}

impl Writer {
    pub fn run(self, context: &Context) -> Result<()> {
        let client = context.client()?;
        match self {
            Self::Add { table, public_key, streams, lifetime, roles } => {
                let (key, table) = (parse_key(&public_key)?, client.table(&table)?);
                table.add_writer(key, &streams.filter(&table)?, lifetime.unwrap_or(timecrypt::Writer::LIFETIME))?;
                for writer in table.writers()?.iter().filter(|writer| writer.key == key) {
                    note(format!(
                        "it can write, read and delete {} ({}) until {}; `timecrypt maintain` renews that",
                        counted(writer.streams, "stream"),
                        writer.filter,
                        text::time(writer.expires.micros() / 1_000_000 * 1_000_000)
                    ));
                }
                crate::commands::erasure::explain_key(&table, "copy into the folder erasure of its home");
                roles.apply(&table, Access::Append)
            }
            Self::Renew { table: name } => with_chosen(&client, name.as_deref(), |tables| {
                for table in tables {
                    let count = table.writers()?.len() as u64;
                    if name.is_some() || (table.is_own() && count > 0) {
                        table.renew_writers()?;
                        say(format_args!("{}: renewed {}", printable(table.name()), counted(count, "certificate")));
                    }
                }
                Ok(())
            }),
            Self::Revoke { table, public_key, roles } => {
                let (key, table) = (parse_key(&public_key)?, client.table(&table)?);
                table.revoke_writer(key)?;
                explain_revocation("with this certificate, the writer", table.name());
                if roles.roles.is_empty() {
                    note(
                        "its role on the store can still destroy rows, until `timecrypt store access` takes that away",
                    );
                }
                roles.apply(&table)
            }
            Self::List { table, format } => with_chosen(&client, table.as_deref(), |tables| list(tables, format)),
        }
    }
}

fn list(tables: &[Table], format: Format) -> Result<()> {
    let names = ["table", "where", "streams", "expires", "lifetime", "writer"];
    let (mut printer, mut line) = (Printer::new(format, names.map(String::from).into(), false), Line::default());
    for table in tables {
        for writer in table.writers()? {
            line.push(Sort::Text, table.name());
            line.push(Sort::Text, &writer.filter.to_string());
            line.push(Sort::Number, &writer.streams.to_string());
            line.push_time(writer.expires.micros(), None, Some(0));
            line.push(Sort::Text, &text::length(writer.lifetime.as_secs()));
            line.push(Sort::Text, &writer.key.to_string());
            printer.row(&mut line)?;
        }
    }
    printer.finish()
}
