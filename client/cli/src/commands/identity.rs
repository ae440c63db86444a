//! `timecrypt keygen`, `passphrase`, `whoami` and `trust`

use std::path::PathBuf;

use timecrypt::Home;

use crate::context::Context;
use crate::error::Result;
use crate::output::print;
use crate::passphrase;
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Keygen {
    /// Seal the identity under a passphrase, from TIMECRYPT_PASSPHRASE_FILE or else the terminal
    #[arg(long)]
    passphrase: bool,
}

impl Keygen {
    pub fn run(self) -> Result<()> {
        let (folder, passphrase) = (Home::default_folder()?, self.passphrase.then(passphrase::first).transpose()?);
        let home = Home::create_with(&folder, passphrase.as_ref().map(|text| text.as_str()))?;
        note(format!("back up {}: without it, nobody can read its tables", folder.join("identity").display()));
        print(home.public_key())
    }
}

#[derive(clap::Args)]
pub struct Passphrase {
    /// Take the new passphrase from the first line of FILE instead of the terminal
    #[arg(long, value_name = "FILE")]
    new_file: Option<PathBuf>,
    /// Store the identity without a passphrase
    #[arg(long, conflicts_with = "new_file")]
    remove: bool,
}

impl Passphrase {
    pub fn run(self, context: &Context) -> Result<()> {
        let home = context.home()?;
        let new = (!self.remove).then(|| passphrase::new(self.new_file.as_deref(), "--new-file")).transpose()?;
        home.set_passphrase(new.as_ref().map(|text| text.as_str()))?;
        note("the keys are the same, so earlier copies of the identity file still open as they did");
        Ok(())
    }
}

pub fn whoami(context: &Context) -> Result<()> {
    print(context.home()?.public_key())
}

#[derive(clap::Args)]
pub struct Trust {
    /// What `timecrypt whoami` prints for the owner. Get it from them, never from the store
    public_key: String,
    /// Also agree to write to this table of theirs, which they can then read; repeat it for more
    #[arg(long, value_name = "TABLE")]
    write: Vec<String>,
}

impl Trust {
    pub fn run(self, context: &Context) -> Result<()> {
        let (owner, home) = (self.public_key.parse()?, context.home()?);
        home.trust(owner)?;
        Ok(self.write.iter().try_for_each(|table| home.accept_writing(owner, table))?)
    }
}
