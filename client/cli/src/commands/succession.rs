//! `timecrypt identity rotate` and `recover`

use std::path::PathBuf;

use timecrypt::{Client, Home, RecoverOptions, Succeeded, Table};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::output::print;
use crate::passphrase;
use crate::terminal::{note, printable, quoted, say, warn};

#[derive(clap::Args)]
pub struct Afterwards {
    /// Also write all rows and tags again, so that earlier keys open nothing that the store still has
    #[arg(long)]
    rekey: bool,
    /// Make no new identity: finish one that was cut short, or bring another store up to it
    #[arg(long)]
    resume: bool,
}

#[derive(clap::Args)]
pub struct Rotate {
    #[command(flatten)]
    afterwards: Afterwards,
}

#[derive(clap::Args)]
pub struct Recover {
    /// The file that `timecrypt keygen` said to keep offline
    recovery_file: PathBuf,
    #[command(flatten)]
    afterwards: Afterwards,
    /// Keep the access that was given after a rotation which this home does not know of
    #[arg(long)]
    keep_grants: bool,
    /// Revoke all readers, writers and other owners, since a thief can have let some in before rotating
    #[arg(long, conflicts_with = "keep_grants")]
    revoke_grants: bool,
    /// Replace the recovery key too, by one that is written there
    #[arg(long, value_name = "FILE", conflicts_with = "resume")]
    new_recovery_file: Option<PathBuf>,
}

impl Rotate {
    pub fn run(self, context: &Context) -> Result<()> {
        let (folder, mut ask) = (Home::default_folder()?, passphrase::once(None));
        let client = context.client_of(Home::open_with(&folder, &mut ask)?)?;
        let succeeded =
            if self.afterwards.resume { client.resume_rotation() } else { client.rotate_identity(&mut ask) };
        let succeeded = succeeded.map_err(|error| match Home::open_with(&folder, ask) {
            Ok(home) if home.public_key() != client.home().public_key() => {
                Error::from(error).hint("The new identity is made. `timecrypt identity rotate --resume` does the rest.")
            }
            _ => error.into(),
        })?;
        if succeeded.client.home().recovery_file().exists() {
            warn(
                "the recovery key is still in the home; if a thief has it too, recover with --new-recovery-file at once",
            );
        }
        self.afterwards.finish(succeeded)
    }
}

impl Recover {
    pub fn run(self, context: &Context) -> Result<()> {
        let options = self.new_recovery_file.iter().fold(RecoverOptions::new(), RecoverOptions::new_recovery_key);
        let options = if self.keep_grants { options.keep_grants() } else { options };
        let options = if self.revoke_grants { options.revoke_grants() } else { options };
        let options = if self.afterwards.resume { options.resume() } else { options };
        let (folder, address) = (Home::default_folder()?, context.address()?);
        let succeeded =
            Client::recover_identity(folder, address, &self.recovery_file, &options, passphrase::once(None))?;
        for key in &succeeded.revoked {
            note(format!("revoked {key}, which a thief may have let in; grant or add it again if you know it"));
        }
        self.afterwards.finish(succeeded)
    }
}

/// Whoever had the old file may have let someone in.
fn list_access(table: &Table, me: timecrypt::PublicKey) -> Result<()> {
    say(format_args!("{}: is under the new key", printable(table.name())));
    table.owners().iter().filter(|owner| **owner != me).for_each(|owner| say(format_args!("  owner {owner}")));
    table.writers()?.iter().for_each(|writer| say(format_args!("  writer {}", writer.key)));
    for view in table.known_views()? {
        for grant in view.grants.iter().filter(|grant| !grant.is_revoked) {
            say(format_args!("  reader {} of {}", grant.reader, printable(&quoted(&view.name))));
        }
    }
    Ok(())
}

impl Afterwards {
    fn finish(&self, Succeeded { client, tables, column_keys, .. }: Succeeded) -> Result<()> {
        let (me, has_tables) = (client.home().public_key(), !tables.is_empty());
        print(me)?;
        let finish = |table: timecrypt::Result<Table>| {
            let table = table.map_err(|error| {
                let error = Error::from(error);
                error.detail("It is still under the earlier key. Once that is mended, repeat this with --resume.")
            })?;
            list_access(&table, me)?;
            if self.rekey {
                table.shed_old_keys()?.iter().for_each(note);
            }
            Ok(())
        };
        let outcomes: Vec<_> = tables.into_iter().map(finish).collect();
        if has_tables {
            note("revoke anyone above whom you do not know; `timecrypt audit` lists all that the old key has signed");
        }
        if has_tables && !self.rekey {
            note(
                "the old file still opens what was written before, until `timecrypt identity rotate --resume --rekey`",
            );
        }
        for name in column_keys {
            note(format!("the column key {} has a new generation: give its writers the new public key", quoted(&name)));
        }
        for membership in client.memberships()? {
            note(format!(
                "the cohort {} goes on under the old key, until it is made anew",
                quoted(membership.cohort.name())
            ));
        }
        note("what others have granted this identity moves to the new key at their next `timecrypt maintain`");
        note("back up the new identity file, and change the password of its role on the store");
        Error::gravest(outcomes.into_iter())
    }
}
