//! The encrypted table in which gateways save their parts: a stream for each, whose latest row counts.
//!
//! So what is saved is sealed, verified, backed up and re-keyed as any table is.

use std::collections::BTreeMap;

use timecrypt::{Client, Column, ErrorKind, Filter, Kind, Order, Selection, Table, Timestamp, Value};

use crate::error::{Error, Result};

/// The last word on a part.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    time: Timestamp,
    /// `None` for a part that has been removed.
    pub body: Option<String>,
}

impl Entry {
    /// Tells it from the other entries of its part.
    pub fn version(&self) -> String {
        let hash = openssl::sha::sha256(self.body.as_deref().unwrap_or_default().as_bytes());
        format!("{} {}", self.time, openssl::base64::encode_block(&hash[..12]))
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

    /// Saves parts together in the table that has been made, and brings `entries` up to date.
    pub fn write(
        &mut self,
        group: &str,
        parts: Vec<(String, Option<String>)>,
        entries: &mut BTreeMap<String, Entry>,
    ) -> Result<()> {
        let table = self.table.as_ref().ok_or_else(|| Error::failed("the store has no table for it"))?;
        // Another gateway's clock may be ahead.
        let latest = entries.values().map(|entry| Timestamp::from_micros(entry.time.micros() + 1)).max();
        let (time, mut spool) = (latest.into_iter().fold(Timestamp::now(), Timestamp::max), table.spool()?);
        for (name, body) in &parts {
            spool.push(
                time,
                &[group.into(), name.as_str().into()],
                &[body.as_deref().map_or(Value::Null, Value::from)],
            )?;
        }
        table.write(&mut spool)?;
        let names: Vec<_> =
            parts.iter().map(|(name, _)| name.clone()).filter(|name| entries.contains_key(name)).collect();
        entries.extend(parts.into_iter().map(|(name, body)| (name, Entry { time, body })));
        // What is left of earlier rows goes with their parts' next change.
        if !names.is_empty() {
            let replaced = Filter::all().tag("group", [group]).tag("part", names.iter().map(String::as_str));
            let _ = table.delete(&replaced, Timestamp::STORABLE.start..time);
        }
        let _ = table.maintain();
        Ok(())
    }
}
