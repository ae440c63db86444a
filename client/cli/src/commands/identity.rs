//! `timecrypt keygen`, `passphrase`, `identity`, `whoami` and `trust`

use std::path::PathBuf;

use timecrypt::{Home, Lock};

use crate::context::Context;
use crate::error::Result;
use crate::output::print;
use crate::passphrase;
use crate::terminal::note;

#[derive(clap::Args)]
#[group(id = "lock", multiple = false)]
pub struct Locking {
    /// Lock the identity with the secret that this shell command prints, each time that it is used
    #[arg(long, value_name = "COMMAND")]
    key_command: Option<String>,
    /// Lock it with an AES key on a token: 'pkcs11:token=LABEL;object=KEY?module-path=FILE&pin-source=FILE'
    #[arg(long, value_name = "URI")]
    pkcs11: Option<String>,
}

impl Locking {
    fn lock(self) -> Option<Lock> {
        self.key_command.map(Lock::KeyCommand).or(self.pkcs11.map(Lock::Pkcs11))
    }
}

const SAME_KEYS: &str = "the keys are the same, so earlier copies of the identity file still open as they did";

#[derive(clap::Args)]
pub struct Keygen {
    /// Seal the identity under a passphrase, from TIMECRYPT_PASSPHRASE_FILE or else the terminal
    #[arg(long, conflicts_with = "lock")]
    passphrase: bool,
    #[command(flatten)]
    locking: Locking,
}

impl Keygen {
    pub fn run(self) -> Result<()> {
        let (folder, passphrase) = (Home::default_folder()?, self.passphrase.then(passphrase::first).transpose()?);
        let home = match self.locking.lock() {
            Some(lock) => Home::create_locked(&folder, &lock, passphrase::present)?,
            None => Home::create_with(&folder, passphrase.as_ref().map(|text| text.as_str()))?,
        };
        note(format!("back up {}: without it, nobody can read its tables", folder.join("identity").display()));
        print(home.public_key())
    }
}

#[derive(clap::Args)]
pub struct Passphrase {
    /// Take the new passphrase from the first line of FILE instead of the terminal
    #[arg(long, value_name = "FILE")]
    new_file: Option<PathBuf>,
    /// Store the identity without a passphrase or a lock
    #[arg(long, conflicts_with = "new_file")]
    remove: bool,
}

impl Passphrase {
    pub fn run(self, context: &Context) -> Result<()> {
        let home = context.home()?;
        let new = (!self.remove).then(|| passphrase::new(self.new_file.as_deref(), "--new-file")).transpose()?;
        home.set_passphrase(new.as_ref().map(|text| text.as_str()))?;
        note(SAME_KEYS);
        Ok(())
    }
}

#[derive(clap::Subcommand)]
pub enum Identity {
    /// Keep the secret that opens the identity in a KMS, a password manager or a PKCS #11 token
    ///
    /// `timecrypt passphrase` takes the lock away again.
    #[command(mut_group("lock", |group| group.required(true)))]
    Lock(Locking),
}

impl Identity {
    pub fn run(self, context: &Context) -> Result<()> {
        let (Self::Lock(locking), home) = (self, context.home()?);
        locking.lock().iter().try_for_each(|lock| home.set_lock(lock, passphrase::present))?;
        note(SAME_KEYS);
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
