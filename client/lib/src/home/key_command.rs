//! Gets the secret of a locked identity from an outside command.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{self, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use timecrypt_seal::data::buckets::{describe_seconds, parse_duration};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use zeroize::Zeroizing;

const PATIENCE: Duration = Duration::from_secs(60);
const MOST_BYTES: usize = 16 << 10;

fn failed(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Local, format!("its key command {what}"))
}

/// Its status and its output; `None` at the deadline. What it leaves running may keep the pipe open, so this
/// does not wait for that to close.
fn output(child: &mut Child, deadline: Instant) -> io::Result<Option<(ExitStatus, Zeroizing<Vec<u8>>)>> {
    let (mut pipe, mut bytes, mut length) = (child.stdout.take(), Zeroizing::new(vec![0; MOST_BYTES]), 0);
    while Instant::now() < deadline {
        let status = child.try_wait()?;
        let mut waiting = Vec::from_iter(pipe.as_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        let pause = Timespec { tv_sec: 0, tv_nsec: if status.is_some() { 0 } else { 5_000_000 } };
        match (poll(&mut waiting, Some(&pause)), &mut pipe, status) {
            (Err(rustix::io::Errno::INTR), ..) => {}
            (Err(error), ..) => return Err(error.into()),
            (Ok(1..), Some(open), _) => match open.read(&mut bytes[length..])? {
                0 => pipe = None,
                read if length + read == MOST_BYTES => return Err(io::Error::other("it prints more than any secret")),
                read => length += read,
            },
            (_, _, Some(status)) => {
                bytes.truncate(length);
                return Ok(Some((status, bytes)));
            }
            _ => {}
        }
    }
    Ok(None)
}

/// The first line that `command` prints. It gets no input, which may be a file that is being imported, and
/// shares standard error. No message quotes its output.
pub fn secret(command: &str) -> Result<Zeroizing<String>> {
    let patience = std::env::var("TIMECRYPT_KEY_TIMEOUT").map_or(Ok(PATIENCE), |text| parse_duration(&text))?;
    let started = Command::new("/bin/sh").args(["-c", command]).stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = started.map_err(|cause| failed(format_args!("did not start: {cause}")))?;
    let ended = output(&mut child, Instant::now() + patience.min(Duration::from_secs(86_400)));
    let _ = child.kill().and_then(|()| child.wait());
    let late = || {
        failed(format_args!("did not end within {}", describe_seconds(patience.as_secs().max(1))))
            .with_hint("If it needs longer, set TIMECRYPT_KEY_TIMEOUT, such as to 5m.")
    };
    let (status, bytes) = ended.map_err(|cause| failed(format_args!("failed: {cause}")))?.ok_or_else(late)?;
    if !status.success() {
        return Err(failed(format_args!("failed with {status}")));
    }
    let text = str::from_utf8(&bytes)
        .map_err(|_| failed("printed what is not text").with_hint("Pipe it through `base64 -w0`."))?;
    let line = text
        .lines()
        .next()
        .filter(|line| !line.is_empty())
        .ok_or_else(|| failed("printed no secret on its first line"))?;
    Ok(Zeroizing::new(line.to_owned()))
}
