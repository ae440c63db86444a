//! A gateway in parts that are saved and restored one by one: roles, functions, relations, and the rest.
//!
//! `pg_dump` writes their SQL. Roles choose what is in it, so it is run as the role that owns each object.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::commands::gateway::accounts::{self, Account};
use crate::commands::gateway::cluster::{Cluster, literal};
use crate::commands::gateway::folder::{DATABASE, Login, file_error};
use crate::commands::gateway::programs::run;
use crate::commands::gateway::site::Site;
use crate::commands::gateway::tls::AUTHORITY;
use crate::error::{Error, Result};

pub const REST: &str = "rest";
const FORMAT: u32 = 1;
/// That of a row of the store, with room to spare.
const LARGEST: usize = 15 << 20;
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
    /// Schemas, types, extensions and default privileges. Restoring it removes only privileges.
    Rest,
    Function,
    /// A sequence, or a table that has no rows of its own.
    Rowless,
    /// A table with its rows on the gateway.
    Ordinary,
    Encrypted,
    /// An encrypted table from another gateway's dump, which has not been adopted.
    Copied,
    View,
}

impl Kind {
    /// Whether a gateway takes in a change of it by making it again.
    pub fn is_replaced(self) -> bool {
        matches!(self, Self::Encrypted | Self::Copied | Self::View)
    }

    /// Whether it is a relation that stays as it is, but for its name and who may use it.
    pub fn stays(self) -> bool {
        matches!(self, Self::Rowless | Self::Ordinary)
    }
}

#[derive(Deserialize, Clone)]
pub struct Present {
    pub kind: Kind,
    /// A relation's.
    pub id: Option<u32>,
    owner: Option<String>,
    pub fingerprint: String,
}

/// What the gateway has now.
#[derive(Deserialize, Clone)]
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
    /// What the part is, unless that is SQL.
    text: String,
    /// SQL, each after the role that runs it.
    steps: Vec<(String, String)>,
    /// Each is `prefix GRANT privilege ON object TO grantee option`.
    privileges: Vec<[String; 5]>,
    /// Of a relation that stays: where it was first made.
    pub origin: Option<String>,
    /// Of such a relation or an encrypted table, with its name and its owner.
    policies: Option<serde_json::Value>,
    /// A user's, with its identity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    account: Option<(Account, String)>,
}

impl Body {
    pub fn parse(text: &str) -> Result<Self> {
        let newer = || Error::failed("another gateway has saved a newer format").hint("Upgrade timecrypt.");
        serde_json::from_str(text).ok().filter(|body: &Self| body.format == FORMAT).ok_or_else(newer)
    }

    /// Calls `function`, which is one of SQL, with each step.
    fn run(&self, function: &str, sequel: &str) -> String {
        let call = |(owner, sql): &(String, String)| {
            format!("SELECT timecrypt.{function}({}, {}{sequel});\n", literal(owner), literal(sql))
        };
        self.steps.iter().map(call).collect()
    }

    fn make(&self, part: &str) -> String {
        self.run("_run_as", ", true") + &self.grant(part)
    }

    fn grant(&self, part: &str) -> String {
        if self.kind >= Kind::Rest { restore_privileges(part, &self.privileges, false) } else { String::new() }
    }

    fn policies(&self) -> String {
        literal(&serde_json::json!(self.policies).to_string())
    }

    /// For a person to read. It has no user's keys.
    pub fn to_sql(&self, part: &str) -> String {
        let role = (self.kind == Kind::Role).then(|| restore_role(object(part), &self.text));
        let grant = |[prefix, privilege, object, grantee, option]: &[String; 5]| {
            format!("{prefix} GRANT {privilege} ON {object} TO {grantee} {option}").trim().to_owned() + ";"
        };
        let steps = self.steps.iter().map(|(_, sql)| sql.clone());
        Vec::from_iter(steps.chain(role).chain(self.privileges.iter().map(grant))).join("\n")
    }

    pub fn secret(&self) -> Option<&str> {
        self.account.as_ref().map(|(_, secret)| secret.as_str())
    }
}

/// The name of a role, function or relation, from that of its part.
pub fn object(part: &str) -> &str {
    part.split_once(' ').map_or(part, |(_, name)| name)
}

/// The name of a role's part.
pub fn role(name: &str) -> String {
    format!("role {name}")
}

fn relation(part: &str) -> String {
    format!("to_regclass({})", literal(object(part)))
}

fn hash(text: &str) -> String {
    openssl::base64::encode_block(&openssl::sha::sha256(text.as_bytes()))
}

/// A dump without its commands for psql, and without its leave to wait for locks. Its head has the first of each.
fn statements(dump: &str) -> String {
    let key = dump.lines().find_map(|line| line.strip_prefix("\\restrict ")).unwrap_or_default();
    let unwanted =
        [format!("\n\\restrict {key}\n"), format!("\n\\unrestrict {key}\n"), "\nSET lock_timeout = 0;\n".into()];
    unwanted.iter().fold(dump.to_owned(), |dump, line| dump.replacen(line, "\n", 1))
}

pub struct Catalog<'a> {
    pub cluster: &'a Cluster,
    pub site: &'a Site,
}

impl Catalog<'_> {
    /// Runs `script` in a transaction, and lists the parts as that leaves them.
    fn change(&self, script: &str) -> Result<Parts> {
        // It yields to an application, and tries again in the next round.
        let begin = format!(
            "BEGIN; SET LOCAL lock_timeout = '500ms'; SET LOCAL statement_timeout = '5min'; SET LOCAL check_function_bodies = off;\n{script}"
        );
        let mut listed: Parts = self.cluster.ask(&begin, "timecrypt._parts()", "COMMIT;")?;
        let folder = &self.site.folder;
        for (name, role) in listed.parts.iter_mut().filter(|(_, part)| part.kind == Kind::Role) {
            let account = accounts::read(folder, object(name))?;
            role.fingerprint.extend(account.map(|account| hash(&serde_json::json!(account).to_string())));
        }
        if let Some(authority) = folder.read_if_there(AUTHORITY)? {
            listed.parts.insert(
                "authority".into(),
                Present { kind: Kind::Authority, id: None, owner: None, fingerprint: hash(&authority) },
            );
        }
        Ok(listed)
    }

    pub fn list(&self) -> Result<Parts> {
        self.change("")
    }

    fn dump(&self, flags: &[&str]) -> Result<String> {
        let mut dump = self.cluster.client("pg_dump", Login::Postgres, DATABASE)?;
        run(
            dump.args(["--no-password", "--schema-only", "--no-privileges", "--lock-wait-timeout=2000"]).args(flags),
            "",
        )
    }

    /// One step for each entry of a dump, but for functions. Making a schema, or what has no owner, runs no user's code.
    fn dump_rest(&self) -> Result<Vec<(String, String)>> {
        let failed = |cause| file_error(self.site.folder.path(), cause);
        let scratch = tempfile::tempdir_in(self.site.folder.path()).map_err(failed)?;
        let [archive, list] = ["archive", "list"].map(|name| scratch.path().join(name).display().to_string());
        let schemas = ["--schema=*", "--exclude-schema", SYSTEM_SCHEMAS, "--exclude-table=*.*", "--extension=*"];
        self.dump(&[&schemas[..], &["--format=custom", "--file", &archive]].concat())?;
        let restore =
            |flags: &[&str]| run(self.cluster.client("pg_restore", Login::Postgres, DATABASE)?.args(flags), "");
        let roles: Vec<(String, String)> = self.cluster.ask(
            "",
            "ARRAY(SELECT ARRAY[' ' || rolname, oid::regrole::text] FROM pg_roles ORDER BY length(rolname) DESC)",
            "",
        )?;
        let (superuser, mut steps) = (Login::Postgres.name(), Vec::new());
        for entry in restore(&["--list", &archive])?.lines().filter(|line| !line.starts_with(';')) {
            let words: Vec<_> = entry.split(' ').skip(3).collect();
            if !matches!(words[..], ["FUNCTION" | "PROCEDURE", ..]) {
                let owner = roles.iter().find(|(end, _)| entry.ends_with(end) && !matches!(words[..], ["SCHEMA", ..]));
                std::fs::write(&list, entry).map_err(failed)?;
                let sql = statements(&restore(&["--use-list", &list, "--file=-", &archive])?);
                steps.push((owner.map_or(superuser, |(_, role)| role).to_owned(), sql));
            }
        }
        steps.push((superuser.to_owned(), self.cluster.ask("", "timecrypt._describe_labels()", "")?));
        Ok(steps)
    }

    fn passwords(&self) -> Result<Vec<String>> {
        BUILT_IN.iter().map(|login| self.site.folder.read(&login.file())).collect()
    }

    /// Whether the saved passwords of the roles that a gateway starts with are, or have replaced, this one's.
    pub fn shares_logins(&self, body: &Body) -> Result<bool> {
        Ok(self.passwords()?.join(" ") == body.text)
    }

    pub fn describe(&self, part: &str, present: &Present, origin: Option<String>) -> Result<String> {
        let (name, folder, kind) = (object(part), &self.site.folder, present.kind);
        let ask = |expression: &str| self.cluster.ask::<String>("", expression, "");
        let role = |name: &str| ask(&format!("timecrypt._describe_role({})::text", literal(name)));
        let owned = |sql: String| vec![(present.owner.clone().unwrap_or(Login::Postgres.name().into()), sql)];
        let (text, steps, privileges, policies, account) = Default::default();
        let mut body = Body { format: FORMAT, kind, text, steps, privileges, origin, policies, account };
        match kind {
            Kind::Logins => {
                body.text = self.passwords()?.join(" ");
                for name in BUILT_IN.map(Login::name) {
                    body.steps.extend(owned(restore_role(name, &role(name)?)));
                }
            }
            Kind::Authority => body.text = folder.read(AUTHORITY)?,
            Kind::Role => {
                if let Some(own) = accounts::read(folder, name)? {
                    let secret = self.site.open(&accounts::home(folder, name))?.secret()?;
                    body.account = Some((own, String::from_utf8_lossy(&secret).into_owned()));
                }
                body.text = role(name)?;
            }
            Kind::Copied => {
                return Err(Error::failed("it is a copy; if it replaces the original, call timecrypt.adopt()"));
            }
            Kind::Rest => body.steps = self.dump_rest()?,
            Kind::Function => {
                let definition = format!("pg_get_functiondef({}::regprocedure)", literal(name));
                body.steps = owned(self.cluster.ask("SET lock_timeout = '2s';", &definition, "")?);
            }
            // A name in SQL's quotes is a pattern that matches itself.
            _ => body.steps = owned(statements(&self.dump(&["--table", name])?)),
        }
        if kind >= Kind::Rest {
            body.privileges = self.cluster.ask("", &format!("timecrypt._privileges({})", literal(part)), "")?;
        }
        if kind.stays() || kind == Kind::Encrypted {
            let policies = format!("timecrypt._describe_policies({})", relation(part));
            body.policies = self.cluster.ask("SET lock_timeout = '2s';", &policies, "")?;
        }
        let text = serde_json::json!(body).to_string();
        if text.len() <= LARGEST { Ok(text) } else { Err(Error::failed("its definition has over 15 MiB")) }
    }

    /// The parts that have to be made again with a relation, each after those that it needs.
    pub fn built_on(&self, part: &str) -> Result<Vec<String>> {
        let names: Vec<String> = self.cluster.ask("", &format!("timecrypt._built_on({})", relation(part)), "")?;
        Ok(names.into_iter().map(|name| format!("relation {name}")).collect())
    }

    /// Replaces views and encrypted tables, all or none, unless they differ from `listed`. One without a body is only removed.
    pub fn replace(&self, relations: &[(&str, Option<&Body>)], listed: &Parts) -> Result<Parts> {
        let mut script = String::new();
        for (part, _) in relations.iter().rev() {
            let known = listed.parts.get(*part).map_or("-", |present| &present.fingerprint);
            script += &format!("SELECT timecrypt._remove({}, {});\n", relation(part), literal(known));
        }
        script.extend(relations.iter().filter_map(|(part, body)| Some((*body)?.make(part))));
        script.extend(relations.iter().map(|(part, _)| format!("SELECT timecrypt._take_over({});\n", relation(part))));
        self.change(&script)
    }

    /// Leaves the part `twin` no privilege that `part` lacks. It may be that part itself.
    pub fn revoke(&self, twin: &str, part: &str, body: Option<&Body>) -> Result<Parts> {
        let mut kept = body.map(|body| body.privileges.clone()).unwrap_or_default();
        for [_, _, on, ..] in &mut kept {
            if let Some(kind @ ("" | "SEQUENCE ")) = on.strip_suffix(object(part)) {
                *on = kind.to_owned() + object(twin);
            }
        }
        self.change(&restore_privileges(twin, &kept, true))
    }

    /// Gives the relation of the part `twin` another's name, owner, policies and privileges.
    pub fn admit(&self, twin: &str, part: &str, body: &Body) -> Result<Parts> {
        let call =
            |function: &str, of: &str| format!("SELECT timecrypt.{function}({}, {});\n", relation(of), body.policies());
        self.change(&(call("_follow_twin", twin) + &call("_restore_policies", part) + &body.grant(part)))
    }

    /// Has a table give roles no rows, if `body` has row security and other policies.
    pub fn close(&self, part: &str, body: &Body) -> Result<Parts> {
        let call = |_| format!("SELECT timecrypt._close({}, {});", relation(part), body.policies());
        self.change(&body.policies.as_ref().map(call).unwrap_or_default())
    }

    /// Makes or changes any other part.
    pub fn restore(&self, part: &str, body: &Body) -> Result<Parts> {
        let (name, folder) = (object(part), &self.site.folder);
        let script = match body.kind {
            Kind::Logins => {
                for (login, password) in BUILT_IN.into_iter().zip(body.text.split(' ')) {
                    folder.write(&login.file(), password)?;
                }
                body.make(part)
            }
            Kind::Rest => body.run("_try_as", "") + &body.grant(part),
            Kind::Authority => folder.write(AUTHORITY, &body.text).map(|_| String::new())?,
            Kind::Role => {
                let mut script = restore_role(name, &body.text);
                if let Some((account, secret)) = &body.account {
                    accounts::put_identity(self.site, name, secret)?;
                    script += &accounts::script(self.site, name, account)?;
                }
                script
            }
            // Its result may be of another type now. If something is built on it, it is not.
            Kind::Function => format!(
                "SELECT timecrypt._try_as('postgres', 'DROP ROUTINE ' || to_regprocedure({0}));
                 SELECT 'ALTER ROUTINE ' || to_regprocedure({0}) || ' OWNER TO ' || {1} \\gexec\n{2}",
                literal(name),
                literal(body.steps.first().map_or("", |(owner, _)| owner)),
                body.make(part)
            ),
            _ => body.make(part),
        };
        self.change(&script)
    }

    /// Removes a role or a function.
    pub fn remove(&self, part: &str, kind: Kind) -> Result<Parts> {
        let name = object(part);
        if kind == Kind::Function {
            return self.change(&format!("SELECT 'DROP ROUTINE ' || to_regprocedure({}) \\gexec", literal(name)));
        }
        accounts::lock_out(self.cluster, name)?;
        let parts = self.change(&format!("SELECT timecrypt._remove_role({});", literal(name)))?;
        accounts::retire(&self.site.folder, name).map(|()| parts)
    }
}

fn restore_role(name: &str, description: &str) -> String {
    format!("SELECT timecrypt._restore_role({}, {});", literal(name), literal(description))
}

fn restore_privileges(part: &str, privileges: &[[String; 5]], only_revokes: bool) -> String {
    let saved = literal(&serde_json::json!(privileges).to_string());
    format!("SELECT timecrypt._restore_privileges({}, {saved}, {only_revokes});\n", literal(part))
}
