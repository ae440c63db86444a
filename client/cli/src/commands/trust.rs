//! `timecrypt trust`

use crate::context::Context;
use crate::error::Result;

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
