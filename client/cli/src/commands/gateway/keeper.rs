//! The process that looks after a running gateway: it saves and follows its users and schema, gets it its turns, renews its certificate
//! for TLS, and serves its metrics. The tables are left to the server's own worker.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use timecrypt::Health;

use super::cluster::Cluster;
use super::folder::{Folder, KEEPER, Server, file_error};
use super::metrics::{self, Endpoint};
use super::saved::Saver;
use super::settings::Settings;
use super::site::Site;
use super::survey::Surveyor;
use super::{tls, turns};
use crate::error::{Error, Result};
use crate::terminal::{say, warn};

/// Set for the copy of this program that `--detach` leaves behind.
const DETACHED: &str = "TIMECRYPT_KEEPER";
const READY: &str = "ready";
const TICK: Duration = Duration::from_millis(50);
const LONGEST_REST: Duration = Duration::from_secs(60);
/// How long a gateway that stops waits for its last changes to be saved.
const GRACE: Duration = Duration::from_secs(15);

pub fn is_detached() -> bool {
    std::env::var_os(DETACHED).is_some()
}

/// Runs this program again in the background, and returns once that looks after the server. It takes all from the
/// folder, so that no password stays in the list of processes.
pub fn detach(cluster: &Cluster) -> Result<()> {
    let log = File::options().append(true).create(true).open(cluster.log());
    let log = log.map_err(|cause| file_error(&cluster.log(), cause))?;
    let mut words = crate::PROGRAM.get().into_iter().flatten();
    let mut command = Command::new(words.next().cloned().unwrap_or_default());
    command.args(words).args(["gateway", "--folder"]).arg(cluster.folder.path()).env(DETACHED, "1");
    command.env_remove("TIMECRYPT_STORE").process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
    let child = command.spawn().map_err(|cause| Error::failed(format!("cannot run in the background: {cause}")))?;
    let answer = child.stdout.and_then(|answer| BufReader::new(answer).lines().next()?.ok());
    if answer.as_deref() == Some(READY) { Ok(()) } else { Err(cluster.failure("the gateway did not start")) }
}

/// Has the keeper save what is left and stop the server, if there is one.
pub fn dismiss(folder: &Folder) {
    let began = Instant::now();
    if folder.keeper().is_some_and(|keeper| kill_process(keeper, Signal::TERM).is_ok()) {
        while folder.keeper().is_some() && began.elapsed() < 2 * GRACE {
            std::thread::sleep(TICK);
        }
    }
}

fn alarm(error: &timecrypt::Error) {
    let (message, hint) = error.alarm();
    say(Error::failed(message).hint(hint));
}

/// Calls `work` until `stop` is set, with a rest of the interval or of four times what it took. `begin` makes what it
/// works with, at first and whenever the settings have changed. Each failure is told once.
fn repeat<T>(
    (site, stop): (&Site, &AtomicBool),
    what: &str,
    begin: impl Fn(&Site) -> Result<T>,
    mut work: impl FnMut(&mut T) -> Result<()>,
) -> Option<T> {
    let (mut told, mut state) = (None, None::<(Settings, T)>);
    while !stop.load(Relaxed) {
        let (began, now) = (Instant::now(), site.current());
        let known = state.take().filter(|(settings, _)| *settings == now.settings).map(|(_, known)| known);
        let outcome =
            known.map_or_else(|| begin(&now), Ok).and_then(|of| work(&mut state.insert((now.settings, of)).1));
        match &outcome {
            Err(error) if let Some(error) = &error.unverified => {
                Health::in_home(&site.home).note_failure(error).unwrap_or(true).then(|| alarm(error));
            }
            Err(error) if told.as_ref() != Some(&error.message) && !stop.load(Relaxed) => {
                warn(format!("cannot {what}: {} {}", error.message, error.details.join(" ")));
            }
            _ => {}
        }
        told = outcome.err().map(|error| error.message.clone());
        let until = Instant::now() + site.settings.interval().max((began.elapsed() * 4).min(LONGEST_REST));
        while Instant::now() < until && !stop.load(Relaxed) {
            std::thread::sleep(TICK);
        }
    }
    state.map(|(_, state)| state)
}

pub struct Keeper {
    _lock: File,
    stop: Arc<AtomicBool>,
    endpoint: Option<Endpoint>,
}

impl Keeper {
    /// Fails if the gateway has one.
    pub fn new(site: &Site) -> Result<Self> {
        let (mut lock, stop) = (site.folder.lock_file(KEEPER)?, Arc::new(AtomicBool::new(false)));
        // A status holds the lock for a moment.
        if (0..10).all(|_| lock.try_lock().inspect_err(|_| std::thread::sleep(TICK)).is_err()) {
            return Err(running_already());
        }
        let noted = lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id()));
        noted.map_err(|cause| file_error(&site.folder.join(KEEPER), cause))?;
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, stop.clone())
                .map_err(|cause| Error::failed(format!("cannot handle signals: {cause}")))?;
        }
        Ok(Self { _lock: lock, stop, endpoint: site.settings.metrics.map(Endpoint::open).transpose()? })
    }

    /// Returns when a signal comes, or when the server has been stopped from elsewhere.
    pub fn keep(mut self, cluster: &Arc<Cluster>, site: &Site) -> Result<()> {
        let turns = turns::serve(cluster.clone(), site.clone(), self.stop.clone())?;
        if is_detached() {
            let _ = std::env::set_current_dir("/");
            crate::output::print(READY)?;
        }
        if let Some(endpoint) = self.endpoint.take() {
            let (site, stop) = (site.clone(), self.stop.clone());
            std::thread::spawn(move || {
                let begin = |site: &Site| Ok(Surveyor::new(site.client(&site.home)?, Some(site.clone())));
                repeat((&site, &stop), "take the metrics", begin, |surveyor| {
                    let text = surveyor.survey(alarm).and_then(|survey| metrics::text(&survey));
                    endpoint.show(text.as_ref().ok().cloned());
                    text.map(drop)
                })
            });
        }
        let (own, of, stop) = (cluster.clone(), site.clone(), self.stop.clone());
        let workers = [turns, std::thread::spawn(move || tend(&own, &of, &stop))];
        let running = || workers.iter().filter(|worker| !worker.is_finished()).count();

        let mut server = site.folder.server();
        for tick in (0..10).cycle().take_while(|_| !self.stop.load(Relaxed) && running() == workers.len()) {
            server = if tick == 0 { site.folder.server() } else { server };
            if !matches!(server, Server::Running(_)) {
                break;
            }
            std::thread::sleep(TICK);
        }
        self.stop.store(true, Relaxed);
        let began = Instant::now();
        while matches!(server, Server::Running(_)) && running() > 0 && began.elapsed() < GRACE {
            std::thread::sleep(TICK);
        }
        // A server that is shutting down has closed its port, and still has its file.
        let stopped = cluster.stop();
        match site.folder.server() {
            Server::Died => Err(cluster.failure("the gateway's server has died")),
            _ if workers.into_iter().any(|worker| worker.is_finished() && worker.join().is_err()) => {
                Err(Error::failed("the gateway has failed"))
            }
            _ => stopped,
        }
    }
}

fn tend(cluster: &Cluster, site: &Site, stop: &AtomicBool) {
    let (folder, settings) = (&site.folder, &site.settings);
    let files = || tls::files(folder, settings).into_iter().chain(settings.client_ca.clone());
    let contents =
        || Vec::from_iter(files().map(|file| std::fs::read(file).ok().map(|bytes| openssl::sha::sha256(&bytes))));
    let (mut loaded, begin) = (contents(), |site: &Site| Saver::new(cluster, site));
    let saver = repeat((site, stop), "save the gateway in the store, or renew its certificate", begin, |saver| {
        let saved = saver.exchange().map(drop);
        if settings.listen.is_some() {
            tls::renew(folder, settings)?;
            if std::mem::replace(&mut loaded, contents()) != loaded {
                cluster.reload()?;
            }
        }
        saved
    });
    if matches!(folder.server(), Server::Running(_)) {
        let saved = saver.map_or_else(|| begin(&site.current()), Ok).and_then(|mut saver| saver.exchange().map(drop));
        saved.unwrap_or_else(|error| warn(format!("the gateway's last changes are not saved yet: {}", error.message)));
    }
}

pub fn running_already() -> Error {
    Error::failed("the gateway is running already").hint("Stop it with `timecrypt gateway --stop`.")
}
