//! `timecrypt passphrase`

use std::path::PathBuf;

use crate::context::Context;
use crate::error::Result;
use crate::passphrase;
use crate::terminal::note;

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
