//! Passphrases of identity files: from a file, or typed on the terminal.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use timecrypt::{Error, ErrorKind, Result, Zeroizing, read_passphrase};

const VARIABLE: &str = "TIMECRYPT_PASSPHRASE_FILE";

/// The file that `TIMECRYPT_PASSPHRASE_FILE` names.
pub fn file() -> Option<PathBuf> {
    std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Asks on the terminal itself, since standard input may be a file that is being imported.
fn read_hidden(prompt: &str) -> io::Result<Zeroizing<String>> {
    let terminal = File::options().read(true).write(true).open("/dev/tty")?;
    let usual = tcgetattr(&terminal)?;
    let mut hidden = usual.clone();
    hidden.local_modes.remove(LocalModes::ECHO);
    hidden.local_modes.insert(LocalModes::ECHONL);
    tcsetattr(&terminal, OptionalActions::Now, &hidden)?;
    // With room for a terminal's longest line, and a buffer of one byte, no copy is left behind.
    let mut line = Zeroizing::new(String::with_capacity(4096));
    let read =
        write!(&terminal, "{prompt}: ").and_then(|()| BufReader::with_capacity(1, &terminal).read_line(&mut line));
    tcsetattr(&terminal, OptionalActions::Now, &usual)?;
    let length = line.trim_end_matches(['\r', '\n']).len();
    line.truncate(length);
    read.map(|_| line)
}

fn ask(prompt: &str, instead: &str) -> Result<Zeroizing<String>> {
    read_hidden(prompt).map_err(|_| {
        Error::new(ErrorKind::Usage, "a passphrase is needed, and there is no terminal to ask for it")
            .with_hint(format!("Put it in a file, and name that with {instead}."))
    })
}

/// The one that the identity has.
pub fn present() -> Result<Zeroizing<String>> {
    file().map_or_else(|| ask("Passphrase", VARIABLE), read_passphrase)
}

/// Like [`present`], and asks at most once.
pub fn once(mut known: Option<Zeroizing<String>>) -> impl FnMut() -> Result<Zeroizing<String>> {
    move || known.clone().map_or_else(present, Ok).inspect(|passphrase| known = Some(passphrase.clone()))
}

/// A new one, from `file` or else typed twice. `instead` says how the user names a file.
pub fn new(file: Option<&Path>, instead: &str) -> Result<Zeroizing<String>> {
    let passphrase = file.map_or_else(|| ask("New passphrase", instead), read_passphrase)?;
    if passphrase.is_empty() {
        Err(Error::new(ErrorKind::Usage, "the new passphrase is empty"))
    } else if file.is_none() && ask("The same again", instead)? != passphrase {
        Err(Error::new(ErrorKind::Usage, "the two passphrases differ"))
    } else {
        Ok(passphrase)
    }
}

/// The one for a new identity.
pub fn first() -> Result<Zeroizing<String>> {
    new(file().as_deref(), VARIABLE)
}
