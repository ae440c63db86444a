//! `timecrypt keygen`, `passphrase`, `identity`, `whoami` and `trust`

use std::path::{Path, PathBuf};

use timecrypt::{Home, Lock, Zeroizing};

use super::succession::{Recover, Rotate};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::output::print;
use crate::passphrase;
use crate::terminal::{note, warn};

#[derive(clap::Args, Default)]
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

#[derive(clap::Args, Default)]
pub struct Keygen {
    /// Seal the identity under a passphrase, from TIMECRYPT_PASSPHRASE_FILE or else the terminal
    #[arg(long, conflicts_with = "lock")]
    passphrase: bool,
    #[command(flatten)]
    locking: Locking,
    /// Write the recovery key there, in the clear [default: into the home, guarded like the identity]
    #[arg(long, value_name = "FILE", conflicts_with = "no_recovery_key")]
    recovery_file: Option<PathBuf>,
    /// Make no recovery key
    #[arg(long)]
    no_recovery_key: bool,
}

fn add_recovery_key(
    home: &Home,
    file: Option<&Path>,
    ask: impl FnMut() -> timecrypt::Result<Zeroizing<String>>,
) -> Result<()> {
    home.add_recovery_key(file, ask)?;
    note(format!(
        "move {} off this machine, to a safe or a USB stick: it restores a lost identity and overrules a thief, \
         and whoever has it can do both",
        file.unwrap_or(&home.recovery_file()).display()
    ));
    Ok(())
}

fn note_same_keys(home: &Home) {
    note("the keys are the same, so earlier copies of the identity file still open as they did");
    if home.recovery_file().exists() {
        warn(format!(
            "{} opens the identity too, and is guarded as before; move it off this machine",
            home.recovery_file().display()
        ));
    }
}

impl Keygen {
    pub fn run(self) -> Result<()> {
        let (folder, passphrase) = (Home::default_folder()?, self.passphrase.then(passphrase::first).transpose()?);
        if let Some(file) = self.recovery_file.as_ref().filter(|file| file.exists()) {
            return Err(Error::failed(format!("{} is there already", file.display())));
        }
        let mut ask = passphrase::once(passphrase.clone());
        let home = match self.locking.lock() {
            Some(lock) => Home::create_locked(&folder, &lock, &mut ask)?,
            None => Home::create_with(&folder, passphrase.as_ref().map(|text| text.as_str()))?,
        };
        note(format!("back up {}: without it, nobody can read its tables", folder.join("identity").display()));
        if !self.no_recovery_key {
            add_recovery_key(&home, self.recovery_file.as_deref(), ask).map_err(|error| {
                error.hint("The identity was made. `timecrypt identity recovery-key FILE` gives it its recovery key.")
            })?;
        }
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
        note_same_keys(&home);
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
    /// Replace the identity by a new one, and print its public key
    ///
    /// Tables keep their names, and readers, writers and gateways follow by themselves. The old file opens nothing that is
    /// written afterwards.
    Rotate(Rotate),
    /// Restore a lost or stolen identity from its recovery key, and print its new public key
    Recover(Recover),
    /// Give an identity that has no recovery key one
    RecoveryKey {
        /// Where to write it
        file: PathBuf,
    },
}

impl Identity {
    pub fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Lock(locking) => {
                let home = context.home()?;
                locking.lock().iter().try_for_each(|lock| home.set_lock(lock, passphrase::present))?;
                note_same_keys(&home);
                Ok(())
            }
            Self::Rotate(command) => command.run(context),
            Self::Recover(command) => command.run(context),
            Self::RecoveryKey { file } => {
                let mut ask = passphrase::once(None);
                add_recovery_key(&Home::open_with(Home::default_folder()?, &mut ask)?, Some(&file), ask)?;
                note("back the identity up again, and run `timecrypt maintain`, so that its tables learn of that key");
                Ok(())
            }
        }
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
