//! A gateway in parts that are saved and restored one by one: roles, functions, relations, and the rest.
//!
//! `pg_dump` writes their SQL. Roles choose what is in it, so it is never cut up or changed here.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::commands::gateway::accounts::{self, Account};
use crate::commands::gateway::cluster::{Cluster, literal};
use crate::commands::gateway::folder::{DATABASE, Login, file_error};
use crate::commands::gateway::programs::run;
use crate::commands::gateway::site::Site;
use crate::commands::gateway::tls::AUTHORITY;
use crate::error::{Error, Result};

const FORMAT: u32 = 1;
const BUILT_IN: [Login; 2] = [Login::Gateway, Login::Reader];
const SYSTEM_SCHEMAS: &str = "pg_*|information_schema|_timescaledb_*|timescaledb_*|timecrypt|_timecrypt_internal";

/// In the order in which they are restored.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The passwords of the roles that a gateway starts with.
    Logins,
    /// The root certificate and its key.
    Authority,
    Role,
    /// Schemas, types, extensions and default privileges.
    Rest,
    Function,
    /// A sequence, or a table that has no rows of its own.
    Rowless,
    /// A table with its rows on the gateway.
    Ordinary,
    Encrypted,
    View,
}

#[derive(Deserialize, Clone)]
pub struct Present {
    pub kind: Kind,
    pub fingerprint: String,
}

/// What the gateway has now.
#[derive(Deserialize)]
pub struct Parts {
    /// Differs in a copy of the gateway.
    pub gateway: String,
    /// Whether it has tables that it has not adopted.
    pub is_copy: bool,
    pub has_tables: bool,
    pub parts: BTreeMap<String, Present>,
}

/// A part as it is saved.
#[derive(Serialize, Deserialize)]
pub struct Body {
    format: u32,
    pub kind: Kind,
    text: String,
    /// A user's, with its identity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    account: Option<(Account, String)>,
}

impl Body {
    pub fn parse(text: &str) -> Result<Self> {
        let newer = || Error::failed("another gateway has saved a newer format").hint("Upgrade timecrypt.");
        serde_json::from_str(text).ok().filter(|body: &Self| body.format == FORMAT).ok_or_else(newer)
    }

    pub fn secret(&self) -> Option<&str> {
        self.account.as_ref().map(|(_, secret)| secret.as_str())
    }
}

/// The name of a role, function or relation, from that of its part.
pub fn object(part: &str) -> &str {
    part.split_once(' ').map_or(part, |(_, name)| name)
}

fn hash(text: &str) -> String {
    openssl::base64::encode_block(&openssl::sha::sha256(text.as_bytes()))
}

pub struct Catalog<'a> {
    pub cluster: &'a Cluster,
    pub site: &'a Site,
}

impl Catalog<'_> {
    /// Runs `script` in a transaction, and lists the parts as that leaves them.
    fn change(&self, script: &str) -> Result<Parts> {
        // It yields to an application, and tries again in the next round.
        let begin =
            format!("BEGIN; SET LOCAL lock_timeout = '500ms'; SET LOCAL check_function_bodies = off;\n{script}");
        let mut listed: Parts = self.cluster.ask(&begin, "timecrypt._parts()", "COMMIT;")?;
        let folder = &self.site.folder;
        for (name, role) in listed.parts.iter_mut().filter(|(_, part)| part.kind == Kind::Role) {
            let account = accounts::read(folder, object(name))?;
            role.fingerprint.extend(account.map(|account| hash(&serde_json::json!(account).to_string())));
        }
        listed.parts.insert("logins".into(), Present { kind: Kind::Logins, fingerprint: String::new() });
        if let Some(authority) = folder.read_if_there(AUTHORITY)? {
            listed.parts.insert("authority".into(), Present { kind: Kind::Authority, fingerprint: hash(&authority) });
        }
        Ok(listed)
    }

    pub fn list(&self) -> Result<Parts> {
        self.change("")
    }

    fn dump(&self, flags: &[&str]) -> Result<String> {
        let mut dump = self.cluster.client("pg_dump", Login::Postgres, DATABASE)?;
        run(dump.args(["--no-password", "--schema-only", "--lock-wait-timeout=2000"]).args(flags), "")
    }

    /// Functions are left out: one that is made with errors ignored might keep the superuser as its owner.
    fn dump_rest(&self) -> Result<String> {
        let failed = |cause| file_error(self.site.folder.path(), cause);
        let scratch = tempfile::tempdir_in(self.site.folder.path()).map_err(failed)?;
        let [archive, list] = ["archive", "list"].map(|name| scratch.path().join(name).display().to_string());
        let schemas = ["--schema=*", "--exclude-schema", SYSTEM_SCHEMAS, "--exclude-table=*.*", "--extension=*"];
        self.dump(&[&schemas[..], &["--format=custom", "--file", &archive]].concat())?;
        let restore =
            |flags: &[&str]| run(self.cluster.client("pg_restore", Login::Postgres, DATABASE)?.args(flags), "");
        let is_function = |line: &&str| matches!(line.split(' ').nth(3), Some("FUNCTION" | "PROCEDURE"));
        let entries = restore(&["--list", &archive])?;
        let kept: Vec<_> = entries.lines().filter(|line| !is_function(line)).collect();
        std::fs::write(&list, kept.join("\n")).map_err(failed)?;
        let labels: String = self.cluster.ask("", "timecrypt._describe_labels()", "")?;
        Ok(restore(&["--use-list", &list, "--file=-", &archive])? + &labels)
    }

    pub fn describe(&self, part: &str, kind: Kind) -> Result<String> {
        let (name, folder, mut account) = (object(part), &self.site.folder, None);
        let ask = |function: &str| self.cluster.ask("", &format!("timecrypt.{function}({})::text", literal(name)), "");
        let text = match kind {
            Kind::Logins => {
                BUILT_IN.map(|login| folder.read(&login.file())).into_iter().collect::<Result<Vec<_>>>()?.join(" ")
            }
            Kind::Authority => folder.read(AUTHORITY)?,
            Kind::Role => {
                if let Some(own) = accounts::read(folder, name)? {
                    let secret = self.site.open(&accounts::home(folder, name))?.secret()?;
                    account = Some((own, String::from_utf8_lossy(&secret).into_owned()));
                }
                ask("_describe_role")?
            }
            Kind::Rest => self.dump_rest()?,
            Kind::Function => ask("_describe_function")?,
            // A name in SQL's quotes is a pattern that matches itself.
            _ => self.dump(&["--table", name])?,
        };
        Ok(serde_json::json!(Body { format: FORMAT, kind, text, account }).to_string())
    }

    /// The parts that have to be made again with a relation, each after those that it needs.
    pub fn built_on(&self, part: &str) -> Result<Vec<String>> {
        let names: Vec<String> =
            self.cluster.ask("", &format!("timecrypt._built_on(to_regclass({}))", literal(object(part))), "")?;
        Ok(names.into_iter().map(|name| format!("relation {name}")).collect())
    }

    /// Replaces views and encrypted tables, all or none. One without a body is only removed.
    pub fn replace(&self, relations: &[(&str, Option<&Body>)]) -> Result<Parts> {
        let call = |function: &str, part: &str| {
            format!("SELECT timecrypt.{function}(to_regclass({}));\n", literal(object(part)))
        };
        let mut script: String = relations.iter().rev().map(|(part, _)| call("_remove", part)).collect();
        script.extend(relations.iter().filter_map(|(_, body)| Some((*body)?.text.as_str())));
        script.extend(relations.iter().map(|(part, _)| call("_take_over", part)));
        self.change(&script)
    }

    /// Makes or changes any other part.
    pub fn restore(&self, part: &str, body: &Body) -> Result<Parts> {
        let (name, folder) = (object(part), &self.site.folder);
        let script = match body.kind {
            Kind::Logins => {
                let mut script = String::new();
                for (login, password) in BUILT_IN.into_iter().zip(body.text.split(' ')) {
                    folder.write(&login.file(), password)?;
                    script += &format!("ALTER ROLE {} PASSWORD {};", login.name(), literal(password));
                }
                script
            }
            Kind::Authority => folder.write(AUTHORITY, &body.text).map(|_| String::new())?,
            Kind::Role => {
                let mut script = format!("SELECT timecrypt._restore_role({}, {});", literal(name), literal(&body.text));
                if let Some((account, secret)) = &body.account {
                    accounts::put_identity(self.site, name, secret)?;
                    script += &accounts::script(self.site, name, account)?;
                }
                script
            }
            // Most of it is there already.
            Kind::Rest => {
                format!("\\set ON_ERROR_STOP 0\n\\set ON_ERROR_ROLLBACK on\n{}\n\\set ON_ERROR_STOP 1", body.text)
            }
            // Its result may be of another type now. If something is built on it, it is not.
            Kind::Function => format!(
                "\\set ON_ERROR_STOP 0\n\\set ON_ERROR_ROLLBACK on\n{}\n\\set ON_ERROR_STOP 1\n{}",
                drop_function(name),
                body.text
            ),
            _ => body.text.clone(),
        };
        self.change(&script)
    }

    /// Removes a role or a function.
    pub fn remove(&self, part: &str, kind: Kind) -> Result<Parts> {
        let name = object(part);
        if kind == Kind::Function {
            return self.change(&drop_function(name));
        }
        accounts::lock_out(self.cluster, name)?;
        let parts = self.change(&format!("SELECT timecrypt._remove_role({});", literal(name)))?;
        accounts::forget(&self.site.folder, name).map(|()| parts)
    }
}

fn drop_function(name: &str) -> String {
    format!("SELECT 'DROP ROUTINE ' || to_regprocedure({}) \\gexec", literal(name))
}
