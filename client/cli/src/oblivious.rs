//! The flags that name a second store and make a command oblivious.

use timecrypt::limits::BATCH_PAGES;
use timecrypt::{Client, StoreAddress};

use crate::context::Context;
use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct SecondStore {
    /// The second store, which someone else runs; of the PG* variables it takes only PGPASSFILE and PGSSL*
    #[arg(
        long,
        value_name = "URL",
        env = "TIMECRYPT_SECOND_STORE",
        hide_env_values = true,
        help_heading = "Connection"
    )]
    second_store: Option<String>,
}

impl SecondStore {
    pub fn address(&self) -> Result<StoreAddress> {
        let url = self.second_store.as_deref().filter(|url| !url.is_empty()).ok_or_else(|| {
            Error::usage("no second store is named").hint("Give its URL with --second-store or TIMECRYPT_SECOND_STORE.")
        })?;
        // The rest are meant for the first store, and its password must not reach the second.
        let is_for_both = |name: &str| {
            !name.starts_with("PG") && !name.starts_with("TIMECRYPT_")
                || name == "PGPASSFILE"
                || name.starts_with("PGSSL")
        };
        Ok(StoreAddress::parse_with(url, |name| std::env::var(name).ok().filter(|_| is_for_both(name)))?)
    }
}

#[derive(clap::Args)]
pub struct Oblivious {
    /// Hide from the store which streams, fields and times are asked about; this takes a second store
    #[arg(long, help_heading = "Oblivious queries")]
    oblivious: bool,
    /// Make every oblivious batch this large: 16, 64, 256, 1024 or 4096 [default: the least that will do]
    #[arg(long, value_name = "PAGES", value_parser = batch_pages, requires = "oblivious", help_heading = "Oblivious queries")]
    pub batch_pages: Option<usize>,
    #[command(flatten)]
    second: SecondStore,
}

fn batch_pages(text: &str) -> std::result::Result<usize, String> {
    text.parse()
        .ok()
        .filter(|pages| BATCH_PAGES.contains(pages))
        .ok_or_else(|| format!("expected one of {BATCH_PAGES:?}"))
}

impl Oblivious {
    /// The second store, if it is to be used.
    pub fn second(&self) -> Result<Option<StoreAddress>> {
        self.oblivious.then(|| self.second.address()).transpose()
    }

    pub fn client(&self, context: &Context) -> Result<Client> {
        match self.second()? {
            None => context.client(),
            #[cfg(feature = "oblivious")]
            Some(second) => Ok(context.client()?.oblivious(second, self.batch_pages)?),
            #[cfg(not(feature = "oblivious"))]
            Some(_) => Err(Error::usage("this timecrypt was built without the feature \"oblivious\"")),
        }
    }
}
