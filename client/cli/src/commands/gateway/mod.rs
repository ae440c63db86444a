//! `timecrypt gateway`

mod accounts;
mod cluster;
mod folder;
mod keeper;
mod metrics;
mod programs;
mod saved;
mod settings;
mod setup;
mod site;
mod status;
mod survey;
mod tls;
mod turns;
mod users;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::oblivious::Oblivious;
use crate::output::print;
use crate::terminal::{note, warn};
use cluster::Cluster;
use folder::{Folder, Login, Server};
use keeper::Keeper;
pub use programs::with_tail;
use saved::Saver;
use saved::ledger::Ledger;
use settings::SettingsFile;
use site::Site;
pub use status::StatusCommand;

const AFTER_HELP: &str = "\
It remembers its store and these flags in gateway.toml in its folder, which has further settings.
It saves its users and its schema in the store, and a new gateway of the same identity starts with them.";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Gateway {
    #[command(subcommand)]
    command: Option<Command>,
    /// Where the gateway keeps its files [default: "gateway" in the identity's folder]
    #[arg(long, value_name = "FOLDER", global = true)]
    folder: Option<PathBuf>,
    /// Serve other machines, only over TLS, on this address with or without a port; * is all [default: 127.0.0.1, without TLS]
    #[arg(long, value_name = "ADDRESS", value_parser = listen)]
    listen: Option<(String, Option<u16>)>,
    /// The port, or 0 for any that is free [default: the last one, at first 7432]
    #[arg(long)]
    port: Option<u16>,
    /// A name that clients know it by, for the certificate that it makes
    #[arg(long = "name", value_name = "HOST")]
    names: Vec<String>,
    /// Its certificate, in PEM [default: make one]
    #[arg(long, value_name = "FILE", requires = "key")]
    certificate: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "certificate")]
    key: Option<PathBuf>,
    /// Who signs the certificates of clients
    #[arg(long, value_name = "FILE")]
    client_ca: Option<PathBuf>,
    /// Serve /metrics for Prometheus on this address and port
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    /// Have the users and the schema of the gateways with this name [default: default]
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// The folder of PostgreSQL's programs [default: that of an installation with timecrypt_fdw]
    #[arg(long, value_name = "FOLDER")]
    bindir: Option<PathBuf>,
    /// Leave it running in the background; if it runs already, import the tables that are new
    #[arg(long)]
    detach: bool,
    /// Log to standard error and print no password, as under systemd or in a container
    #[arg(long, conflicts_with = "detach")]
    service: bool,
    /// Stop the gateway that is running
    #[arg(long, conflicts_with_all = ["detach", "service", "port", "listen"])]
    stop: bool,
    /// Only print the URL of a role, which is gateway unless one is named
    #[arg(long, value_name = "ROLE", num_args = 0..=1, default_missing_value = "gateway")]
    #[arg(conflicts_with_all = ["detach", "service", "port", "listen", "stop"])]
    url: Option<Login>,
    #[command(flatten)]
    oblivious: Oblivious,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Give applications and people roles of their own
    #[command(subcommand)]
    User(users::User),
}

fn listen(text: &str) -> std::result::Result<(String, Option<u16>), String> {
    let bare = |host: &str| if host.is_empty() { "*".into() } else { host.trim_matches(['[', ']']).to_owned() };
    match text.rsplit_once(':').filter(|_| bare(text).parse::<IpAddr>().is_err()) {
        Some((host, port)) => Ok((bare(host), Some(port.parse().map_err(|_| "expected HOST or HOST:PORT")?))),
        None => Ok((bare(text), None)),
    }
}

/// The URL of the role `gateway`, on the gateway in the default folder.
pub fn default_url() -> Result<String> {
    let folder = Folder::at(None)?;
    Site::new(folder.clone(), SettingsFile::read(&folder)?.settings()?)?.url(Login::Gateway)
}

impl Gateway {
    fn port(&self) -> Option<u16> {
        self.port.or(self.listen.as_ref().and_then(|(_, port)| *port))
    }

    /// Puts what the flags and the environment say into the settings.
    fn amend(&self, file: &mut SettingsFile, context: &Context, is_new: bool) -> Result<()> {
        if context.names_store() || (is_new && !file.has("store")) {
            file.set_store("store", &context.address()?)?;
        }
        if context.names_store() || (is_new && !file.has("identity")) {
            file.set_home(&timecrypt::Home::default_folder()?)?;
        }
        self.oblivious.second()?.map(|second| file.set_store("second_store", &second)).transpose()?;
        file.set("batch_pages", self.oblivious.batch_pages.map(|pages| pages as i64));
        file.set("listen", self.listen.as_ref().map(|(host, _)| host));
        file.set("port", self.port().filter(|&port| port != 0).map(i64::from));
        file.set("names", Some(toml_edit::Array::from_iter(&self.names)).filter(|names| !names.is_empty()));
        file.set("metrics", self.metrics.map(|address| address.to_string()));
        file.set("group", self.group.as_ref());
        file.set_path("passphrase_file", crate::passphrase::file().as_deref())?;
        let paths = [
            ("certificate", &self.certificate),
            ("key", &self.key),
            ("client_ca", &self.client_ca),
            ("bindir", &self.bindir),
        ];
        paths.into_iter().try_for_each(|(key, path)| file.set_path(key, path.as_deref()))
    }

    pub fn run(mut self, context: &Context) -> Result<()> {
        let folder = Folder::at(self.folder.as_deref())?;
        if !self.stop {
            setup::check_version(&folder)?;
        }
        if let Some(login) = self.url {
            return print(Site::new(folder.clone(), SettingsFile::read(&folder)?.settings()?)?.url(login)?);
        } else if rustix::process::geteuid().is_root() {
            return Err(Error::failed("the gateway cannot run as root, because PostgreSQL does not")
                .hint("Run it as an ordinary user that owns the identity's folder."));
        } else if self.stop {
            return self.stop(&folder);
        }
        let file = SettingsFile::read(&folder)?;
        match self.command.take() {
            Some(_) if !setup::is_done(&folder) => Err(folder.missing()),
            Some(Command::User(command)) => command.run(&Site::new(folder, file.settings()?)?),
            None if keeper::is_detached() => {
                let site = Site::new(folder, file.settings()?)?;
                Keeper::new(&site)?.keep(&Arc::new(Cluster::at(&site.folder, &site.settings)?), &site)
            }
            None => self.serve(context, folder, file),
        }
    }

    /// A mistake in the settings does not keep it from stopping.
    fn stop(&self, folder: &Folder) -> Result<()> {
        let mut settings = SettingsFile::read(folder).and_then(|file| file.settings()).unwrap_or_default();
        settings.bindir = self.bindir.clone().or(settings.bindir.take());
        let cluster = Cluster::at(folder, &settings)?;
        if !matches!(folder.server(), Server::Running(_)) {
            note("the gateway is not running");
        }
        keeper::dismiss(folder);
        cluster.stop()
    }

    fn serve(&self, context: &Context, folder: Folder, mut file: SettingsFile) -> Result<()> {
        let (is_new, before) = (!setup::is_done(&folder), file.settings().unwrap_or_default());
        let is_in_catalog = !is_new && !file.has("store");
        self.amend(&mut file, context, is_new)?;
        let mut site = Site::new(folder.clone(), file.settings()?)?;
        let mut cluster = Cluster::at(&folder, &site.settings)?;
        cluster.logs_here = self.service;

        if !is_in_catalog {
            site.open(&site.home)?;
        }
        // A gateway that has been set up starts while its store is out of reach.
        if is_new || (self.oblivious.second()?.is_some() && file.has("store")) {
            site.client(&site.home)?.tables()?;
        }
        let starting = folder.locked("start.lock")?;
        let (was_running, is_kept) = (matches!(folder.server(), Server::Running(_)), folder.keeper().is_some());
        let needs_restart = !before.runs_like(&site.settings)
            || self.port().is_some_and(|port| port != 0 && Some(port) != folder.port());
        if was_running && (needs_restart || (is_kept && !self.detach)) {
            return Err(keeper::running_already());
        }
        cluster.create()?;
        let keeper = (!self.detach).then(|| Keeper::new(&site)).transpose()?;
        if !setup::is_done(&folder) && !site.settings.is_oblivious() {
            Ledger { is_joining: true, ..Ledger::default() }.write(&folder)?;
        }

        let cluster = Arc::new(cluster);
        let served = self.prepare(&cluster, &mut site, (&mut file, is_in_catalog), was_running).and_then(|()| {
            if keeper.is_none() && !is_kept {
                keeper::detach(&cluster)?;
            }
            drop(starting);
            self.announce(&cluster, &site)?;
            keeper.map_or(Ok(()), |keeper| keeper.keep(&cluster, &site))
        });
        served.inspect_err(|_| _ = (!was_running).then(|| cluster.stop()))
    }

    /// Leaves the server running, and up to date with the settings and the store.
    fn prepare(
        &self,
        cluster: &Cluster,
        site: &mut Site,
        (file, is_in_catalog): (&mut SettingsFile, bool),
        was_running: bool,
    ) -> Result<()> {
        let (is_joining, takes_any_port) = (Ledger::read(&site.folder)?.is_joining, self.port() == Some(0));
        // Nobody else gets in before it has its users, its tables and its group's root certificate.
        let mut first = site.settings.clone();
        let is_closed = is_joining && !was_running && first.listen.take().is_some();
        if !was_running {
            cluster.start(if is_closed { &first } else { &site.settings }, takes_any_port)?;
            setup::is_done(&site.folder).then(|| setup::update(cluster)).transpose()?;
        }
        if is_in_catalog {
            setup::recall(cluster, file)?;
            *site = Site::new(site.folder.clone(), file.settings()?)?;
        }
        setup::run(cluster, site)?;
        accounts::point_all(cluster, site)?;
        file.save()?;
        if let Err(error) = setup::import(cluster) {
            warn(format!("the store's tables were not imported: {}", error.details.join(" ")));
        }
        if is_joining {
            Saver::new(cluster, site)?.exchange()?;
        }
        if is_closed {
            cluster.stop().and_then(|()| cluster.start(&site.settings, takes_any_port))?;
        }
        Ok(())
    }

    fn announce(&self, cluster: &Cluster, site: &Site) -> Result<()> {
        if self.service {
            note(format!(
                "the gateway is running, with the settings in {}",
                site.folder.join(settings::FILE).display()
            ));
            return Ok(());
        }
        print(site.url(Login::Gateway)?)?;
        if !self.detach {
            note(format!("the gateway is running, and logs to {}; Ctrl-C stops it", cluster.log().display()));
        }
        Ok(())
    }
}
