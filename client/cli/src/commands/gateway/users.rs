//! `timecrypt gateway user`

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;
use timecrypt::{Client, ErrorKind, Grantee, Home, PublicKey, Table, admin};

use super::accounts::{self, Account};
use super::cluster::{CERTIFIED, Cluster, identifier, literal};
use super::folder::{ROOT, Server};
use super::saved::ledger::Ledger;
use super::saved::parts::{Catalog, Kind};
use super::saved::{ALL, Saver, parts};
use super::site::Site;
use super::turns;
use crate::commands::share::Confirm;
use crate::commands::store::read_password;
use crate::error::{Error, Result};
use crate::output::{Format, Line, Printer, Sort, print};
use crate::selection::Streams;
use crate::terminal::{listed, note, printable, quoted, say};

#[derive(clap::Subcommand)]
pub enum User {
    /// Add a role with an identity of its own and print its URL, or give one more keys
    ///
    /// It sees only the tables that it makes, and those that it is given here or by its public key.
    Add(Add),
    /// Remove a role, end its sessions and revoke its keys
    Remove {
        /// The role
        name: String,
    },
    /// List the roles, and what each has keys for
    List {
        /// How to print the list
        #[arg(long, default_value = "table")]
        format: Format,
    },
}

#[derive(clap::Args)]
pub struct Add {
    /// The role, and the name of its schema
    name: String,
    /// Grant it this view; with nothing else, it can only read
    #[arg(long = "view", value_name = "VIEW")]
    views: Vec<String>,
    /// Make it a writer of this table
    #[arg(long = "write", value_name = "TABLE")]
    writes: Vec<String>,
    #[command(flatten)]
    streams: Streams,
    /// How long its certificate as a writer lasts after each renewal [default: 30d]
    #[arg(long, value_name = "LENGTH", value_parser = timecrypt::parse_duration, requires = "writes")]
    lifetime: Option<Duration>,
    /// Have it accept tables that are owned by this public key
    #[arg(long = "trust", value_name = "PUBLIC_KEY")]
    trusts: Vec<String>,
    /// Give it no identity of its own, but all that the role gateway has
    #[arg(long, conflicts_with_all = ["views", "writes", "trusts"])]
    owner: bool,
    /// Have it log in with a client certificate for its name, and no password
    #[arg(long)]
    certificate: bool,
    /// Read its password from standard input instead of making one up
    #[arg(long, conflicts_with = "certificate")]
    password_stdin: bool,
    #[command(flatten)]
    confirm: Confirm,
}

#[derive(Deserialize)]
struct Role {
    name: String,
    groups: BTreeSet<String>,
}

/// Those that can log in or have an account, but for the three that a gateway starts with.
fn roles(cluster: &Cluster) -> Result<Vec<Role>> {
    let all = "ARRAY(SELECT jsonb_build_object('name', rolname, 'groups', timecrypt._describe_role(rolname) -> 'groups')
                     FROM pg_roles WHERE NOT rolsuper AND rolname NOT IN ('gateway', 'reader') AND (rolcanlogin
                         OR EXISTS (SELECT FROM pg_foreign_server WHERE srvname = 'store of ' || rolname)) ORDER BY rolname)";
    cluster.ask("", all, "")
}

/// The identities that can give keys: the gateway's, and then those of its users.
fn owners(site: &Site) -> Result<Vec<Client>> {
    let users = accounts::names(&site.folder).into_iter().map(|name| accounts::home(&site.folder, &name));
    std::iter::once(site.home.clone()).chain(users).map(|home| site.client(&home)).collect()
}

/// What the first of `owners` that has it finds.
fn find(owners: &[Client], look: impl Fn(&Client) -> timecrypt::Result<Table>) -> Result<Table> {
    let is_absent = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::NotGranted);
    let mut found = owners.iter().map(&look);
    let first = found.find(|found| found.as_ref().map_or_else(|error| !is_absent(error.kind()), Table::is_own));
    Ok(first.unwrap_or_else(|| look(&owners[0]))?)
}

/// The keys that an identity has to one table.
struct Held {
    table: Table,
    views: Vec<String>,
    is_writer: bool,
}

fn own_tables(owners: &[Client]) -> Result<Vec<Table>> {
    let tables = owners.iter().map(Client::own_tables).collect::<timecrypt::Result<Vec<_>>>()?;
    Ok(tables.into_iter().flatten().collect::<timecrypt::Result<_>>()?)
}

fn held(tables: &[Table], key: PublicKey) -> Result<Vec<Held>> {
    let of = |table: &Table| {
        let has_it = |view: &timecrypt::View| view.grants.iter().any(|grant| grant.reader == key && !grant.is_revoked);
        let views = table.known_views()?.into_iter().filter(has_it).map(|view| view.name).collect();
        Ok(Held { table: table.clone(), views, is_writer: table.writers()?.iter().any(|writer| writer.key == key) })
    };
    tables.iter().map(of).collect()
}

impl User {
    pub fn run(self, site: &Site) -> Result<()> {
        if !matches!(site.folder.server(), Server::Running(_)) {
            return Err(Error::failed("the gateway is not running").hint("Start it with `timecrypt gateway --detach`."));
        }
        let cluster = Cluster::at(&site.folder, &site.settings)?;
        // That much needs no store.
        if let Self::Remove { name } = &self
            && roles(&cluster)?.iter().any(|role| role.name == *name)
        {
            accounts::lock_out(&cluster, name)?;
            note(format!("{} can no longer log in here", printable(name)));
        }
        let _turn = match &self {
            Self::List { .. } => None,
            Self::Add(_) => turns::ask(&site.folder)?,
            // The user may be the one who keeps it from this gateway.
            Self::Remove { .. } => turns::ask(&site.folder).unwrap_or_default(),
        };
        let mut saver = Saver::new(&cluster, site)?;
        let lock = saver.lock()?;
        // Another gateway may just have changed them.
        saver.run(&lock)?;
        let (name, url) = match &self {
            Self::List { format } => return list(&cluster, site, *format),
            Self::Add(add) => (&add.name, add.run(&cluster, site)),
            Self::Remove { name } => (name, remove(&cluster, site, name).map(|()| None)),
        };
        let saved = saver.run(&lock);
        url?.map(print).transpose()?;
        let mut faults = Ledger::read(&site.folder)?.faults;
        let fault = faults.remove(ALL).or(faults.remove(&parts::role(name)));
        saved.and(fault.map_or(Ok(()), |fault| Err(Error::failed(fault)))).map_err(|error| {
            error.detail("The change is made here. Other gateways get it once this one can save it in the store.")
        })
    }
}

impl Add {
    /// Gives the URL of a role that is new.
    fn run(&self, cluster: &Cluster, site: &Site) -> Result<Option<String>> {
        let (name, gives_keys) = (&self.name, self.views.len() + self.writes.len() + self.trusts.len() > 0);
        accounts::check_name(name)?;
        let taken = format!(
            "ARRAY[EXISTS (SELECT FROM pg_roles WHERE rolname = {0}), EXISTS (SELECT FROM pg_namespace WHERE nspname = {0})]",
            literal(name)
        );
        let [has_role, has_schema]: [bool; 2] = cluster.ask("", &taken, "")?;
        let known = accounts::read(&site.folder, name)?;
        if (has_role || has_schema) && (known.is_none() || !gives_keys || self.certificate || self.password_stdin) {
            return Err(Error::failed(format!("there is a role or a schema {} already", quoted(name)))
                .hint("A user can be given more with --view, --write or --trust alone."));
        } else if self.certificate && site.settings.client_ca.is_none() {
            return Err(Error::usage("the gateway trusts no client certificates").hint("Start it with --client-ca."));
        } else if self.writes.is_empty() && !self.streams.is_everything() {
            return Err(Error::usage("--where is for --write").hint("A view's policy says which streams it has."));
        }
        let made = (!self.certificate && !self.password_stdin).then(admin::random_password).transpose()?;
        let password = if self.password_stdin { Some(read_password()?) } else { made.clone() };
        let (role, mut script) = (identifier(name), String::new());
        if !has_role {
            script +=
                &format!("CREATE ROLE {role} LOGIN PASSWORD {};", password.as_deref().map_or("NULL".into(), literal));
        }
        if self.certificate {
            script += &format!(
                "SELECT 'CREATE ROLE {CERTIFIED}' WHERE to_regrole('{CERTIFIED}') IS NULL \\gexec
                 GRANT {CERTIFIED} TO {role};"
            );
        }
        script += &match self.owner {
            true => format!("GRANT gateway TO {role}; ALTER ROLE {role} SET role = gateway;"),
            false => format!("ALTER ROLE {role} SET search_path = \"$user\", public; {}", self.give_keys(site, known)?),
        };
        cluster.administer(&format!("BEGIN; {script} COMMIT;"))?;
        if !self.owner {
            accounts::show_tables(cluster, name)?;
        }
        if has_role {
            return Ok(None);
        }
        made.iter().for_each(|_| note("the password in this URL is shown only once"));
        if site.settings.listen.is_some() && site.settings.certificate.is_none() {
            note(format!("on another machine, sslrootcert names a copy of {}", site.folder.join(ROOT).display()));
        }
        site.url_of_user(name, made.as_deref()).map(Some)
    }

    /// Makes the identity if it is new, and gives the script for its account. After a failure, the next
    /// attempt takes the same identity, so no keys are left with one that is lost.
    fn give_keys(&self, site: &Site, known: Option<Account>) -> Result<String> {
        let (owners, folder) = (owners(site)?, accounts::home(&site.folder, &self.name));
        let viewed = self.views.iter().map(|view| find(&owners, |owner| owner.table_of_view(view)));
        let written = self.writes.iter().map(|table| find(&owners, |owner| owner.table(table)));
        let (viewed, written) = (viewed.collect::<Result<Vec<_>>>()?, written.collect::<Result<Vec<_>>>()?);
        let trusted = self.trusts.iter().map(|key| key.parse()).collect::<timecrypt::Result<Vec<PublicKey>>>()?;
        let home = match folder.join("identity").exists() {
            true => site.open(&folder)?,
            false => Home::create_with(&folder, site.passphrase()?.as_deref().map(String::as_str))?,
        };
        let (key, only_reads) = (home.public_key(), !viewed.is_empty());
        let mut account = known.unwrap_or(Account { key: key.to_string(), only_reads, ..Account::default() });
        account.only_reads &= written.is_empty();
        let creators = viewed.iter().chain(&written).map(Table::creator);
        account.trusts.extend(creators.chain(trusted).chain([owners[0].home().first_key()]).map(|key| key.to_string()));
        for (view, table) in self.views.iter().zip(&viewed) {
            table.grant(view, &Grantee::Key(key), self.confirm.leaks())?.iter().for_each(note);
        }
        for table in &written {
            table.add_writer(
                key,
                &self.streams.filter(table)?,
                self.lifetime.unwrap_or(timecrypt::Writer::LIFETIME),
            )?;
            account.writes.insert((table.creator().to_string(), table.name().to_owned()));
        }
        accounts::script(site, &self.name, &account)
    }
}

fn remove(cluster: &Cluster, site: &Site, name: &str) -> Result<()> {
    let account = accounts::read(&site.folder, name)?;
    if account.is_none() && roles(cluster)?.iter().all(|role| role.name != name) {
        return Err(Error::failed(format!("there is no user {}", quoted(name)))
            .hint("`timecrypt gateway user list` lists them."));
    }
    accounts::lock_out(cluster, name)?;
    let locked_out = |error: Error| error.detail("The role is still there, but it can no longer log in.");
    account.map_or(Ok(()), |account| revoke(site, account.key.parse()?)).map_err(locked_out)?;
    Catalog { cluster, site }.remove(&parts::role(name), Kind::Role).map_err(locked_out)?;
    say(format_args!("removed {}", printable(name)));
    Ok(())
}

fn revoke(site: &Site, key: PublicKey) -> Result<()> {
    let tables = own_tables(&owners(site)?)?;
    let own: Vec<_> = tables.iter().filter(|table| table.owners() == [key]).map(Table::name).collect();
    if !own.is_empty() {
        return Err(Error::failed(format!("it has the only keys of {}", listed(own))).hint(
            "Drop those tables, or give them another owner with TIMECRYPT_HOME set to its folder in the gateway's.",
        ));
    }
    for Held { table, views, is_writer } in held(&tables, key)? {
        for view in views {
            table.revoke(&view, &Grantee::Key(key))?.iter().for_each(note);
        }
        if is_writer {
            table.revoke_writer(key)?;
        }
    }
    Ok(())
}

fn list(cluster: &Cluster, site: &Site, format: Format) -> Result<()> {
    let tables = own_tables(&owners(site)?)?;
    let names = ["name", "login", "owns", "writes", "views", "identity"];
    let (mut printer, mut line) = (Printer::new(format, names.map(String::from).into(), false), Line::default());
    for Role { name, groups } in roles(cluster)? {
        let key = match accounts::read(&site.folder, &name)? {
            Some(account) => Some(account.key.parse()?),
            None => {
                groups.contains("gateway").then(|| site.open(&site.home)).transpose()?.map(|home| home.public_key())
            }
        };
        let held = key.map(|key| held(&tables, key)).transpose()?.unwrap_or_default();
        let those = |is_it: &dyn Fn(&Held) -> bool| {
            Vec::from_iter(held.iter().filter(|of| is_it(of)).map(|of| of.table.name()))
        };
        line.push(Sort::Name, &name);
        line.push(Sort::Text, if groups.contains(CERTIFIED) { "certificate" } else { "password" });
        line.push_names(&those(&|of| key.is_some_and(|key| of.table.owners().contains(&key))), format);
        line.push_names(&those(&|of| of.is_writer), format);
        line.push_names(&Vec::from_iter(held.iter().flat_map(|of| &of.views)), format);
        line.push_optional(key.map(|key| key.to_string()).as_deref());
        printer.row(&mut line)?;
    }
    printer.finish()
}
