//! Servers whose queries are oblivious. The options of their second store have a prefix, and it
//! inherits none from the first, so that neither is sent the other's password.

use crate::error::{self, report};
use crate::pg;
use crate::remote::Settings;
use crate::shape::Shape;
use timecrypt::limits::BATCH_PAGES;
use timecrypt::{Client, Result, StoreAddress};

const PREFIX: &str = "second_";

/// Whether an option of a server or a user mapping says how to reach the first store.
pub fn is_of_address(name: &str) -> bool {
    !name.starts_with(PREFIX)
        && !["identity", "passphrase_file", "read_only", "oblivious", "batch_pages"].contains(&name)
}

/// What an option of the second store is called for the first.
pub fn of_second(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX).filter(|name| is_of_address(name))
}

pub fn is_on(settings: &Settings) -> bool {
    pg::option(settings, "oblivious") == Some("true")
}

/// Checks a server's options together.
pub fn validate(options: &[(&str, &str)]) {
    let get = |name: &str| options.iter().find(|(key, _)| *key == name).map(|&(_, value)| value);
    let invalid = |message: &str| report(error::INVALID_PARAMETER, message);
    match get("oblivious") {
        Some("true") if get("second_host").or(get("second_hostaddr")).is_none() => {
            invalid("an oblivious server needs a second store").hint("Set the option \"second_host\".").raise()
        }
        Some("true" | "false") => {}
        Some(_) => invalid("\"oblivious\" must be true or false").raise(),
        None if options.iter().any(|(name, _)| name.starts_with(PREFIX) || *name == "batch_pages") => {
            invalid("the server has options for oblivious queries, and its queries would be open")
                .hint("Set the option \"oblivious\" to true, or to false if that is meant.")
                .raise()
        }
        None => {}
    }
    if get("batch_pages").is_some_and(|pages| !pages.parse().is_ok_and(|pages| BATCH_PAGES.contains(&pages))) {
        invalid("\"batch_pages\" must be 16, 64, 256, 1024 or 4096").raise()
    }
}

/// `client`, made oblivious if the settings say so. Calls nothing of PostgreSQL's.
pub fn client(client: Client, settings: &Settings) -> Result<Client> {
    if !is_on(settings) {
        return Ok(client);
    }
    let pairs = settings.iter().filter_map(|(key, value)| Some((of_second(key)?, value.as_str())));
    let second = StoreAddress::from_settings(std::iter::once(("application_name", "timecrypt_fdw")).chain(pairs))?;
    client.oblivious(second, pg::option(settings, "batch_pages").map(|pages| pages.parse().unwrap_or(0)))
}

/// A write names its streams to the store.
pub fn refuse_writes(shape: &Shape) {
    if shape.remote.client.is_oblivious() {
        report(error::NOT_SUPPORTED, format!("cannot change \"{}\" through an oblivious server", shape.table.name()))
            .hint("Write through another server, without the option \"oblivious\".")
            .raise()
    }
}

/// A second batch would show what the first one held.
pub fn refuse_second_try(shape: &Shape) {
    if shape.remote.client.is_oblivious() {
        report(error::NOT_SUPPORTED, "these buckets cannot be answered obliviously")
            .hint("Group by time_bucket with a fixed width.")
            .raise()
    }
}
