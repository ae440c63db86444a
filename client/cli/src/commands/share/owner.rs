//! `timecrypt owner`

use super::{explain_revocation, parse_key};
use crate::commands::erasure::explain_key;
use crate::context::Context;
use crate::error::Result;
use crate::output::print;
use crate::terminal::{note, shell_word};

#[derive(clap::Subcommand)]
pub enum Owner {
    /// Give another identity all keys of a table, and the right to share, maintain and erase it
    Add {
        /// The table
        table: String,
        /// What `timecrypt whoami` prints for them. Get it from them, never from the store
        public_key: String,
    },
    /// Remove another owner
    Remove {
        /// The table
        table: String,
        /// The owner, as `timecrypt owner list` prints it
        public_key: String,
    },
    /// Print a table's owners, one on each line
    List {
        /// The table
        table: String,
    },
}

impl Owner {
    pub fn run(self, context: &Context) -> Result<()> {
        let client = context.client()?;
        match self {
            Self::Add { table: name, public_key } => {
                let (key, table) = (parse_key(&public_key)?, client.table(&name)?);
                table.add_owner(key)?;
                note(format!("they run `timecrypt trust {} --write {}`", table.owner(), shell_word(&name)));
                note("they connect in the role that owns the table on the store, or in a member of it");
                explain_key(&table, "copy into the folder erasure of their home");
            }
            Self::Remove { table, public_key } => {
                client.table(&table)?.remove_owner(parse_key(&public_key)?)?;
                explain_revocation("that owner", &table);
            }
            Self::List { table } => client.table(&table)?.owners().iter().try_for_each(print)?,
        }
        Ok(())
    }
}
