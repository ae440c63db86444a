//! `timecrypt trust`

use crate::context::Context;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Trust {
    /// What `timecrypt whoami` prints for the owner. Get it from them, never from the store
    public_key: String,
}

impl Trust {
    pub fn run(self, context: &Context) -> Result<()> {
        let owner = self.public_key.parse()?;
        Ok(context.home()?.trust(owner)?)
    }
}
