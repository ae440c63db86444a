//! Gets this gateway the turn for its transactions that change definitions. `ddl/turn.rs` of the extension asks.
//!
//! With the turn, it takes in the other gateways' changes, lets those transactions go ahead, and saves what they have
//! changed before it gives the turn back.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::cluster::Cluster;
use super::folder::{Folder, file_error};
use super::saved::{Saver, reason};
use super::settings::Settings;
use super::site::Site;
use crate::error::{Error, Result};

const SOCKET: &str = "keeper.socket";
const TICK: Duration = Duration::from_millis(25);
/// The statements of a script share one turn.
const LINGER: Duration = Duration::from_millis(250);

/// A socket's path has about 100 bytes at most, so `open` names it from within its folder. No other thread may need
/// the working directory meanwhile.
fn in_data<T>(folder: &Folder, open: impl FnOnce() -> io::Result<T>) -> Result<T> {
    let (outer, data) = (std::env::current_dir().unwrap_or("/".into()), folder.join("data"));
    let opened = std::env::set_current_dir(&data).and_then(|()| open());
    let _ = std::env::set_current_dir(outer);
    opened.map_err(|cause| file_error(&data.join(SOCKET), cause))
}

/// For a command. The gateway keeps the turn until the result is dropped. `None` if it has no keeper to ask.
pub fn ask(folder: &Folder) -> Result<Option<UnixStream>> {
    let Ok(stream) = in_data(folder, || UnixStream::connect(SOCKET)) else { return Ok(None) };
    match BufReader::new(&stream).lines().next() {
        Some(Ok(reason)) if !reason.is_empty() => {
            Err(Error::failed(format!("it is not this gateway's turn to change definitions: {reason}"))
                .hint("Try again."))
        }
        _ => Ok(Some(stream)),
    }
}

/// Answers in the background, until `stop` is set.
pub fn serve(cluster: Arc<Cluster>, site: Site, stop: Arc<AtomicBool>) -> Result<JoinHandle<()>> {
    let listener = in_data(&site.folder, || {
        let _ = std::fs::remove_file(SOCKET);
        UnixListener::bind(SOCKET)
    })?;
    let (sender, askers) = channel();
    std::thread::spawn(move || listener.incoming().flatten().try_for_each(|asker| sender.send(asker)));
    Ok(std::thread::spawn(move || {
        let mut known = None::<(Settings, Saver<'_>)>;
        while !stop.load(Relaxed) {
            let Ok(first) = askers.recv_timeout(LINGER) else { continue };
            let now = site.current();
            let saver = known.take().filter(|(settings, _)| *settings == now.settings).map(|(_, saver)| saver);
            let saver = saver.map_or_else(|| Saver::new(&cluster, &now), Ok);
            let held = saver.and_then(|saver| hold(&mut known.insert((now.settings, saver)).1, &first, &askers, &stop));
            if let Err(error) = held {
                let line = reason(&error).replace('\n', " ");
                askers.try_iter().chain([first]).for_each(|mut asker| _ = writeln!(asker, "{line}"));
            }
        }
        let _ = std::fs::remove_file(site.folder.join("data").join(SOCKET));
    }))
}

fn admit(mut asker: &UnixStream) -> Option<UnixStream> {
    writeln!(asker).and_then(|()| asker.set_nonblocking(true)).and_then(|()| asker.try_clone()).ok()
}

fn is_at_work(mut asker: &UnixStream) -> bool {
    asker.read(&mut [0]).is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock)
}

/// One turn. It fails only before it has let anyone in.
fn hold(saver: &mut Saver<'_>, first: &UnixStream, askers: &Receiver<UnixStream>, stop: &AtomicBool) -> Result<()> {
    let turn = saver.take_turn()?;
    let (mut admitted, goes_on) = (Vec::from_iter(admit(first)), || !turn.is_lost() && !stop.load(Relaxed));
    loop {
        let mut busy = Instant::now();
        while busy.elapsed() < LINGER && goes_on() {
            admitted.extend(askers.recv_timeout(TICK).ok().as_ref().and_then(admit));
            busy = if admitted.is_empty() { busy } else { Instant::now() };
            admitted.retain(is_at_work);
        }
        // After any other failure, the keeper's next round tries again, and tells.
        if !(saver.exchange().is_ok_and(|ledger| ledger.held_up().next().is_some()) && goes_on()) {
            return Ok(());
        }
    }
}
