//! The table that an import goes to, which may not exist yet.

use std::time::Duration;

use timecrypt::{Client, Column, Declaration, Role, Table, TableSpec};

use super::Import;
use crate::calendar::Calendar;
use crate::commands::tables::declarations;
use crate::context::{self, Context};
use crate::error::{Error, Result};
use crate::input::infer::extent::Extent;
use crate::input::infer::plan::{self, Plan, Stored};
use crate::output::text;
use crate::terminal::note;

const WINDOWS: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(366 * 86_400);

pub struct Target<'a> {
    pub import: &'a Import,
    context: &'a Context,
    client: Option<Client>,
    statistics: Vec<Declaration>,
    pub table: Option<Table>,
}

/// The time, the tags and the fields, as the library takes them.
pub fn columns(plan: &Plan) -> Vec<Column> {
    let column = |planned: &plan::Column, role: Role| {
        let mut column = Column::new(&planned.name, planned.kind, role);
        column.sql_type = planned.calendar.map(|calendar| calendar.sql_type().into());
        column
    };
    let tags = plan.tags.iter().map(|tag| column(tag, Role::Tag));
    let fields = plan.fields.iter().map(|field| column(field, Role::Field));
    [Column::time(&plan.time_name)].into_iter().chain(tags).chain(fields).collect()
}

impl<'a> Target<'a> {
    /// Looks the table up, and refuses flags that cannot hold before any file is read.
    pub fn find(import: &'a Import, context: &'a Context) -> Result<Self> {
        if import.window.is_some_and(|window| !WINDOWS.contains(&window) || window.subsec_nanos() > 0) {
            return Err(Error::usage("--window must be a whole number of seconds, from 1s to 366d"));
        }
        let unit = import.window.unwrap_or(*WINDOWS.start());
        if import.epoch.is_some_and(|epoch| !epoch.as_micros().is_multiple_of(unit.as_micros())) {
            return Err(Error::usage("--epoch must be a multiple of the window"));
        }
        let statistics = declarations(&import.statistics)?;
        if import.dry_run && !context.names_store() {
            note("no store is named, so the table is taken to be new");
            return Ok(Self { import, context, client: None, statistics, table: None });
        }
        let client = context.client()?;
        let table = client.table_if_exists(&import.table)?;
        let length = |length: Duration| text::length(length.as_secs());
        let settings = |window: Option<Duration>, epoch: Option<Duration>, bytes: Option<u32>| {
            [window.map(length), epoch.map(length), bytes.map(|bytes| bytes.to_string())]
        };
        let wanted = ["window", "epoch", "chunk-bytes"].into_iter().zip(settings(
            import.window,
            import.epoch,
            import.chunk_bytes,
        ));
        let stored = table.iter().flat_map(|table| settings(Some(table.window()), table.epoch(), table.chunk_bytes()));
        for ((what, wanted), stored) in wanted.zip(stored) {
            if wanted.is_some() && wanted != stored {
                let stored = stored.unwrap_or("none".into());
                return Err(Error::failed(format!("the table's {what} is {stored}, and cannot change"))
                    .hint(format!("Leave out --{what}, or import into a new table.")));
            }
        }
        if import.compact_chunks && table.as_ref().is_some_and(|table| !table.has_compact_chunks()) {
            return Err(Error::failed("the table's chunks are padded, and that cannot change")
                .hint("Leave out --compact-chunks, or import into a new table."));
        }
        if import.erasable && table.as_ref().is_some_and(|table| table.erasure_key_file().is_none()) {
            return Err(
                Error::failed("the table is not erasable").hint("`timecrypt erasable` changes that from now on.")
            );
        }
        Ok(Self { import, context, client: Some(client), statistics, table })
    }

    pub fn stored(&self) -> Stored {
        let Some(table) = &self.table else { return Stored::default() };
        let of = |role| context::columns(table, role).into_iter().map(|column| (column.name, column.kind)).collect();
        let calendar = |column: Column| Calendar::of(&column).map(|calendar| (column.name, calendar));
        let calendars = table.columns().into_iter().filter_map(calendar).collect();
        Stored { time: Some(context::time_name(table)), tags: of(Role::Tag), fields: of(Role::Field), calendars }
    }

    /// The window that the table has or will have.
    pub fn window(&self, extent: &Extent) -> Duration {
        self.table.as_ref().map(Table::window).or(self.import.window).unwrap_or_else(|| {
            // It has to divide the epoch.
            let (mut window, mut rest) =
                (u64::from(extent.window()), self.import.epoch.map_or(0, |epoch| epoch.as_secs()));
            while rest > 0 {
                (window, rest) = (rest, window % rest);
            }
            Duration::from_secs(window)
        })
    }

    /// Refuses a statistic that does not suit the columns, before the rows are read.
    pub fn check_statistics(&self, plan: &Plan) -> Result<()> {
        if self.statistics.is_empty() {
            return Ok(());
        }
        let mut all = columns(plan);
        let stored = self.table.iter().flat_map(Table::columns);
        all.extend(stored.filter(|stored| !all.iter().any(|column| column.name == stored.name)).collect::<Vec<_>>());
        let spec = self.statistics.iter().cloned().fold(TableSpec::new(&self.import.table, all), TableSpec::statistic);
        Ok(spec.check()?)
    }

    /// Creates the table, or adds the columns and statistics that it lacks.
    pub fn prepare(&mut self, plan: &Plan, window: Duration) -> Result<Table> {
        let columns = columns(plan);
        if let Some(table) = &self.table {
            table.add_columns(&columns[1..])?;
            if !self.statistics.is_empty() {
                table.add_statistics(&self.statistics)?;
            }
            return Ok(table.clone());
        }
        let spec = TableSpec::new(&self.import.table, columns).window(window);
        let spec = self.import.epoch.into_iter().fold(spec, TableSpec::epoch);
        let spec = self.import.chunk_bytes.into_iter().fold(spec, TableSpec::chunk_bytes);
        let spec = if self.import.compact_chunks { spec.compact_chunks() } else { spec };
        let spec = if self.import.erasable { spec.erasable() } else { spec };
        let spec = self.statistics.iter().cloned().fold(spec, TableSpec::statistic);
        let client = self.client.clone().map_or_else(|| self.context.client(), Ok)?;
        let table = self.table.insert(client.create_table(&spec)?);
        crate::commands::erasure::explain_key(table, "back up");
        Ok(table.clone())
    }
}
