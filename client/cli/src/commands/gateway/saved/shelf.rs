//! The encrypted table in which gateways save their parts: a stream for each, whose latest row counts.
//!
//! So what is saved is sealed, verified, backed up and re-keyed as any table is.

use std::collections::BTreeMap;

use timecrypt::{
    Client, Column, ErrorKind, Existing, Filter, Kind, Order, Selection, Table, Timestamp, Value, WriteOptions,
};

use crate::error::{Error, Result};

/// The last word on a part.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// Counts the part's changes, in microseconds. So two that start from the same entry collide.
    time: Timestamp,
    /// `None` for a part that has been removed.
    pub body: Option<String>,
}

pub fn digest(body: Option<&str>) -> String {
    openssl::base64::encode_block(&openssl::sha::sha256(body.unwrap_or_default().as_bytes())[..12])
}

impl Entry {
    /// Tells it from the other entries of its part.
    pub fn version(&self) -> String {
        format!("{} {}", self.time, digest(self.body.as_deref()))
    }
}

pub struct Shelf {
    pub client: Client,
    table: Option<Table>,
}

impl Shelf {
    pub fn new(client: Client) -> Self {
        Self { client, table: None }
    }

    /// The entries of a group of gateways, by their parts' names.
    pub fn read(&mut self, group: &str) -> Result<BTreeMap<String, Entry>> {
        // After an error it is looked up again, in case it has been dropped or reset.
        let known = self.table.take().map_or_else(|| self.client.table_of_gateways(None), |table| Ok(Some(table)));
        let (Some(table), mut entries) = (known?, BTreeMap::<String, Entry>::new()) else { return Ok(BTreeMap::new()) };
        let mut rows = table.scan(&Selection::all().tag("group", [group]), &["body"], Order::Latest)?;
        while let Some(row) = rows.next_row()? {
            let body = if let Value::Text(body) = row.field(0) { Some(body.into()) } else { None };
            let (name, entry) = (row.stream().tag("part").to_string(), Entry { time: row.time(), body });
            if entries.get(&name).is_none_or(|known| *known < entry) {
                entries.insert(name, entry);
            }
        }
        self.table = Some(table);
        Ok(entries)
    }

    pub fn id(&self) -> Option<[u8; 32]> {
        self.table.as_ref().map(Table::id)
    }

    /// Makes the table if there is none. False if this role may not.
    pub fn make(&mut self) -> Result<bool> {
        let columns = vec![
            Column::time("time"),
            Column::tag("group", Kind::Text),
            Column::tag("part", Kind::Text),
            Column::field("body", Kind::Text),
        ];
        self.table = match self.client.table_of_gateways(Some(columns)) {
            Err(error) if error.kind() == ErrorKind::NotGranted => None,
            table => table?,
        };
        Ok(self.table.is_some())
    }

    /// Saves parts together in the table that has been made, and brings `entries` up to date. False, with nothing saved,
    /// if another gateway has saved one of them since `entries` were read.
    pub fn write(
        &mut self,
        group: &str,
        parts: Vec<(String, Option<String>)>,
        entries: &mut BTreeMap<String, Entry>,
    ) -> Result<bool> {
        let table = self.table.as_ref().ok_or_else(|| Error::failed("the store has no table for it"))?;
        let (mut spool, mut written) = (table.spool()?, Vec::new());
        let mut replaced = BTreeMap::<Timestamp, Vec<String>>::new();
        for (name, body) in parts {
            let earlier = entries.get(&name).map(|entry| entry.time);
            let time = Timestamp::from_micros(earlier.map_or(0, |time| time.micros() + 1));
            spool.push(
                time,
                &[group.into(), name.as_str().into()],
                &[body.as_deref().map_or(Value::Null, Value::from)],
            )?;
            earlier.inspect(|_| replaced.entry(time).or_default().push(name.clone()));
            written.push((name, Entry { time, body }));
        }
        match table.write_with(&mut spool, &WriteOptions::new().existing(Existing::Skip)) {
            Err(error) if error.kind() == ErrorKind::Conflict => return Ok(false),
            outcome => outcome?,
        };
        entries.extend(written);
        // What is left of earlier rows goes with their parts' next change.
        for (time, names) in replaced {
            let streams = Filter::all().tag("group", [group]).tag("part", names.iter().map(String::as_str));
            let _ = table.delete(&streams, Timestamp::STORABLE.start..time);
        }
        let _ = table.maintain();
        Ok(true)
    }
}
