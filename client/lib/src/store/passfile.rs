//! Finds a password in `~/.pgpass`.

use super::conninfo::{Server, StoreAddress};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// The password for `server`. As in libpq, a file that others can read is not used.
pub fn password(address: &StoreAddress, server: &Server) -> Option<String> {
    if let Some(password) = address.get("password") {
        return Some(password.to_owned());
    }
    let file = address.get("passfile").map(PathBuf::from).or(address.in_home(".pgpass"))?;
    file.metadata().ok().filter(|metadata| metadata.permissions().mode() & 0o077 == 0)?;
    let text = std::fs::read_to_string(file).ok()?;
    let find = |host: &str| {
        let wanted = [host, &server.port.to_string(), address.database(), address.user()];
        text.lines().filter(|line| !line.starts_with('#')).map(fields).find_map(|mut fields| {
            let matches =
                fields.len() >= 5 && fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
            matches.then(|| fields.swap_remove(4))
        })
    };
    find(&server.host).or_else(|| find("localhost").filter(|_| server.host.starts_with('/')))
}

fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(c) = characters.next() {
        match c {
            '\\' => field.extend(characters.next()),
            ':' => fields.push(std::mem::take(&mut field)),
            _ => field.push(c),
        }
    }
    fields.push(field);
    fields
}
