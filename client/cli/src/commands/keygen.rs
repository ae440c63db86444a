//! `timecrypt keygen`

use timecrypt::Home;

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
