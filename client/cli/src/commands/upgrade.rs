//! `timecrypt upgrade`

use timecrypt::Client;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::terminal::{counted, note, printable, quoted, say};

#[derive(clap::Args)]
pub struct Upgrade {
    /// The tables [default: all that this identity owns]
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// Go on without the records that are missing, and delete those that are not what their writers signed
    #[arg(long, requires = "tables")]
    drop_damaged: bool,
}

impl Upgrade {
    /// One table's failure does not keep the others from their turn.
    pub fn run(self, context: &Context) -> Result<()> {
        let client = context.client()?;
        let mut tables = self.tables.clone();
        if tables.is_empty() {
            let own = client.tables()?.into_iter().filter(|listing| listing.owner == client.home().first_key());
            tables = own.map(|listing| listing.name).collect();
        }
        if tables.is_empty() {
            note("this identity owns no table");
        }
        let upgrade = |name: &String| {
            self.upgrade(&client, name).map_err(|error| error.at(format_args!("table {}", quoted(name))))
        };
        Error::gravest(tables.iter().map(upgrade))
    }

    fn upgrade(&self, client: &Client, name: &str) -> Result<()> {
        let (table, name) = (client.table(name)?, printable(name));
        let upgraded = if self.drop_damaged { table.upgrade_dropping_damaged() } else { table.upgrade() }?;
        if !upgraded.has_changed {
            say(format_args!("{name}: is up to date"));
            return Ok(());
        }
        super::refresh_rollups(&table);
        say(format_args!("{name}: upgraded, after checking {}", counted(upgraded.records, "record")));
        if upgraded.dropped > 0 {
            say(format_args!("{name}: gave up {}", counted(upgraded.dropped, "damaged record")));
        }
        for view in table.known_views()?.iter().filter(|view| view.fields.is_some() && view.tags.is_none()) {
            note(format!(
                "view {} still shows every tag; to show fewer, drop it and create it again",
                quoted(&view.name)
            ));
        }
        Ok(())
    }
}
