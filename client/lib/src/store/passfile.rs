//! Finds a password in `~/.pgpass`, as libpq does.

use super::conninfo::{Server, StoreAddress, socket_folder};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

fn path(address: &StoreAddress) -> Option<PathBuf> {
    address.get("passfile").map(PathBuf::from).or(address.in_home(".pgpass"))
}

/// The file that would be read, if others have access to it. It is not used then.
pub fn exposed(address: &StoreAddress) -> Option<PathBuf> {
    let is_exposed = |file: &PathBuf| file.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o077 != 0);
    path(address).filter(|file| address.get("password").is_none() && is_exposed(file))
}

/// The password for `server`.
pub fn password(address: &StoreAddress, server: &Server) -> Option<String> {
    if let Some(password) = address.get("password") {
        return Some(password.to_owned());
    }
    let bytes = std::fs::read(path(address).filter(|file| file.is_file() && exposed(address).is_none())?).ok()?;
    // Only the usual socket counts as this machine. Another folder may be anyone's.
    let host = if server.host == socket_folder() { "localhost" } else { &server.host };
    let wanted = [host, &server.port.to_string(), address.database(), address.user()];
    let password_in = |line: &str| {
        let after = |rest, wanted: &&str| match split_field(rest) {
            (field, Some(after)) if rest.starts_with("*:") || field == *wanted => Some(after),
            _ => None,
        };
        wanted.iter().try_fold(line, after).map(|rest| split_field(rest).0)
    };
    String::from_utf8_lossy(&bytes).lines().filter(|line| !line.starts_with('#')).find_map(password_in)
}

/// The first field without its escapes, and what follows its colon.
fn split_field(text: &str) -> (String, Option<&str>) {
    let (mut field, mut characters) = (String::new(), text.chars());
    while let Some(c) = characters.next() {
        match c {
            '\\' => field.push(characters.next().unwrap_or(c)),
            ':' => return (field, Some(characters.as_str())),
            _ => field.push(c),
        }
    }
    (field, None)
}
