//! `timecrypt gateway`

mod cluster;
mod setup;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use timecrypt::Home;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::oblivious::Oblivious;
use crate::output::print;
use crate::terminal::{note, warn};
pub use cluster::with_tail;
use cluster::{Cluster, Login};

const FOLDER: &str = "gateway";

#[derive(clap::Args)]
pub struct Gateway {
    /// Where the gateway keeps its files [default: "gateway" in the identity's folder]
    #[arg(long, value_name = "FOLDER")]
    folder: Option<PathBuf>,
    /// The port on 127.0.0.1, or 0 for any that is free [default: the last one, at first 7432]
    #[arg(long)]
    port: Option<u16>,
    /// The folder of PostgreSQL's programs [default: that of an installation with timecrypt_fdw]
    #[arg(long, value_name = "FOLDER")]
    bindir: Option<PathBuf>,
    /// Leave it running in the background; if it runs already, import the tables that are new
    #[arg(long)]
    detach: bool,
    /// Stop the gateway that is running
    #[arg(long, conflicts_with_all = ["detach", "port"])]
    stop: bool,
    /// Only print the URL of a role, which is gateway unless one is named
    #[arg(long, value_name = "ROLE", num_args = 0..=1, default_missing_value = "gateway")]
    #[arg(conflicts_with_all = ["detach", "port", "stop"])]
    url: Option<Login>,
    #[command(flatten)]
    oblivious: Oblivious,
}

/// The URL of the role `gateway`, on the gateway in the default folder.
pub fn default_url() -> Result<String> {
    cluster::url(&Home::default_folder()?.join(FOLDER), Login::Gateway)
}

impl Gateway {
    pub fn run(self, context: &Context) -> Result<()> {
        let home = cluster::absolute(&Home::default_folder()?)?;
        let folder = cluster::absolute(&self.folder.clone().unwrap_or_else(|| home.join(FOLDER)))?;
        if !self.stop {
            setup::check_version(&folder)?;
        }
        if let Some(login) = self.url {
            return print(cluster::url(&folder, login)?);
        } else if rustix::process::geteuid().is_root() {
            return Err(Error::failed("the gateway cannot run as root, because PostgreSQL does not")
                .hint("Run it as an ordinary user that owns the identity's folder."));
        }
        let cluster = Cluster::at(folder, self.bindir.as_deref())?;
        if self.stop {
            if !cluster.is_running() {
                note("the gateway is not running");
            }
            return cluster.stop();
        }

        let was_running = cluster.is_running();
        if was_running && (!self.detach || self.port.is_some_and(|port| port != 0 && Some(port) != cluster.port())) {
            return Err(
                Error::failed("the gateway is running already").hint("Stop it with `timecrypt gateway --stop`.")
            );
        }
        // Its server cannot ask for a passphrase.
        Home::open(&home)?;
        // A gateway that has been set up keeps its store, and starts while that is out of reach.
        let is_new = !setup::is_done(&cluster);
        let second = self.oblivious.second()?.map(|second| (second, self.oblivious.batch_pages));
        if is_new || second.is_some() {
            self.oblivious.client(context)?.tables()?;
        }
        let store = (is_new || second.is_some() || context.names_store()).then(|| context.address()).transpose()?;

        let stop = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|_| !self.detach) {
            signal_hook::flag::register(signal, stop.clone())
                .map_err(|cause| Error::failed(format!("cannot handle signals: {cause}")))?;
        }
        if !was_running {
            cluster.create()?;
            cluster.start(self.port)?;
        }
        let updated = if is_new || was_running { Ok(()) } else { setup::update(&cluster) };
        let served = updated.and_then(|()| {
            store.map_or(Ok(()), |store| setup::run(&cluster, &home, &store, second))?;
            if let Err(error) = setup::import(&cluster) {
                warn(format!("the store's tables were not imported: {}", error.details.join(" ")));
            }
            print(cluster::url(cluster.folder(), Login::Gateway)?)?;
            if self.detach { Ok(()) } else { wait(&cluster, &stop) }
        });
        let stays = self.detach && (served.is_ok() || was_running);
        served.and(if stays { Ok(()) } else { cluster.stop() })
    }
}

/// Returns when a signal comes, or when the server has been stopped from elsewhere.
fn wait(cluster: &Cluster, stop: &AtomicBool) -> Result<()> {
    note(format!("the gateway is running, and logs to {}; Ctrl-C stops it", cluster.log().display()));
    for tick in (0..10).cycle().take_while(|_| !stop.load(Ordering::Relaxed)) {
        // Ctrl-C also ends the program that is asked.
        if tick == 0 && !cluster.is_running() && !stop.load(Ordering::Relaxed) {
            return if cluster.has_crashed() { Err(cluster.failure("the gateway's server has died")) } else { Ok(()) };
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}
