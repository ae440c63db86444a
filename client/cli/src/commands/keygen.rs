//! `timecrypt keygen`

use timecrypt::Home;

use crate::error::Result;
use crate::output::print;
use crate::terminal::note;

pub fn run() -> Result<()> {
    let folder = Home::default_folder()?;
    let home = Home::create(&folder)?;
    note(format!("back up {}: without it, nobody can read its tables", folder.join("identity").display()));
    print(home.public_key())
}
