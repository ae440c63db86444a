//! The commands that share tables, and the flags that they have in common.

pub mod cohort;
pub mod group;
pub mod owner;
pub mod rewrite;
pub mod view;
pub mod writer;

use timecrypt::{Access, Grantee, Leaks, PublicKey, Table};

use crate::error::{Error, Result};
use crate::terminal::{note, quoted, shell_word};

#[derive(clap::Args)]
pub struct Confirm {
    /// Go ahead even though this reveals more than it says; without it, the error explains what
    #[arg(long)]
    confirm: bool,
}

impl Confirm {
    pub fn leaks(&self) -> Leaks {
        if self.confirm { Leaks::Accept } else { Leaks::Refuse }
    }
}

#[derive(clap::Args)]
pub struct Whom {
    /// What `timecrypt whoami` prints for the reader. Get it from them, never from the store
    #[arg(required_unless_present = "group", conflicts_with = "group")]
    public_key: Option<String>,
    /// One of this identity's groups, in place of a key
    #[arg(long, value_name = "GROUP")]
    group: Option<String>,
}

impl Whom {
    pub fn grantee(self) -> Result<Grantee> {
        match self.group {
            Some(name) => Ok(Grantee::Group(name)),
            None => parse_key(&self.public_key.unwrap_or_default()).map(Grantee::Key),
        }
    }
}

#[derive(clap::Args)]
pub struct AddRoles {
    /// Also give this role of the store the access to the ciphertext that it needs
    #[arg(long = "role", value_name = "ROLE")]
    roles: Vec<String>,
}

impl AddRoles {
    fn apply(&self, table: &Table, access: Access) -> Result<()> {
        self.roles.iter().try_for_each(|role| {
            table.add_access(role, access).map_err(|error| {
                Error::from(error)
                    .detail(format!("The keys were given, but the role {} got no access.", quoted(role)))
                    .hint("Run the command again with another --role, or use `timecrypt store access`.")
            })
        })
    }
}

#[derive(clap::Args)]
pub struct RemoveRoles {
    /// Also take all access to the table's ciphertext from this role of the store
    #[arg(long = "role", value_name = "ROLE")]
    roles: Vec<String>,
}

impl RemoveRoles {
    fn apply(&self, table: &Table) -> Result<()> {
        self.roles.iter().try_for_each(|role| {
            table.set_access(role, Access::None).map_err(|error| {
                Error::from(error)
                    .detail(format!("The keys were revoked, but the role {} keeps its access.", quoted(role)))
            })
        })
    }
}

fn parse_key(text: &str) -> Result<PublicKey> {
    Ok(text.parse()?)
}

/// Says what revoking does not do.
fn explain_revocation(who: &str, table: &str) {
    note(format!("{who} cannot open what is written to {} from now on", quoted(table)));
    note(format!("{who} may still hold the keys of what was written before, and any copy of it"));
    note(format!(
        "`timecrypt rekey {}` rewrites the old rows under new keys; it cannot take back a copy, \
         nor ciphertext that the store has kept",
        shell_word(table)
    ));
}
