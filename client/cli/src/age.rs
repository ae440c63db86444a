//! How recent an answer is, and must be.

use timecrypt::{ReadCounts, Selection};

use crate::error::{Error, Result};
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Age {
    /// Fail if a stream was last signed longer ago than this, such as 15m
    #[arg(long, value_name = "LENGTH")]
    max_age: Option<String>,
}

impl Age {
    pub fn limit<'a>(&self, selection: Selection<'a>) -> Result<Selection<'a>> {
        let max_age = self.max_age.as_deref().map(timecrypt::parse_duration).transpose();
        Ok(max_age.map_err(|error| Error::from(error).at("--max-age"))?.into_iter().fold(selection, Selection::max_age))
    }
}

pub fn tell(read: &ReadCounts) {
    read.as_of.iter().for_each(|time| note(format!("verified as of {time}")));
}
