//! The options of servers, user mappings, tables and columns.
//!
//! An oblivious server has a second store. Its options have a prefix, and it inherits none from the first
//! store, so that neither is sent the other's password.

use crate::error::{self, OrRaise, report};
use crate::pg;
use pgrx::prelude::*;
use timecrypt::limits::BATCH_PAGES;

const SERVER: &[&str] = &[
    "host",
    "hostaddr",
    "port",
    "dbname",
    "options",
    "connect_timeout",
    "target_session_attrs",
    "channel_binding",
    "sslmode",
    "sslrootcert",
    "sslcrl",
    "sslcrldir",
    "sslsni",
    "ssl_min_protocol_version",
    "ssl_max_protocol_version",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "replicas",
    "overflow_latency",
    "oblivious",
    "batch_pages",
];
const USER_MAPPING: &[&str] =
    &["identity", "passphrase_file", "read_only", "user", "password", "passfile", "sslcert", "sslkey"];
/// The parameters of CREATE TABLE.
pub const PARAMETERS: &[&str] = &[
    "table_name",
    "window",
    "epoch",
    "chunk_bytes",
    "compact_chunks",
    "erasable",
    "tags",
    "time",
    "unit",
    "statistics",
    "retention",
    "server",
];
/// What the gateway notes of a table beside those.
const NOTES: &[&str] = &[
    "gateway",
    "revision",
    "origin",
    "partial",
    "chunk_interval",
    "dimensions",
    "segmentby",
    "orderby",
    "compress",
    "compress_after",
    "integer_now",
    "drop_after",
    "bucket",
    "refresh",
    "followed",
    "awaited",
];
/// The units of an integer time, each with its ticks in a second.
pub const UNITS: [(&str, i64); 4] = [("s", 1), ("ms", 1_000), ("us", 1_000_000), ("ns", 1_000_000_000)];

/// Options that name files on the gateway. Whoever could set `identity` could borrow another's keys.
const PRIVILEGED: &[&str] =
    &["identity", "passphrase_file", "passfile", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslcrldir"];

const SECOND: &str = "second_";

/// Whether an option of a server or a user mapping says how to reach the first store.
pub fn is_of_address(name: &str) -> bool {
    !name.starts_with(SECOND)
        && !["identity", "passphrase_file", "read_only", "oblivious", "batch_pages"].contains(&name)
}

/// What an option of the second store is called for the first.
pub fn of_second(name: &str) -> Option<&str> {
    name.strip_prefix(SECOND).filter(|name| is_of_address(name))
}

/// PostgreSQL passes all options here, also the ones that an ALTER leaves as they are.
#[pg_extern(sql = false)]
fn validator(options: Vec<Option<String>>, catalog: pg_sys::Oid) {
    let known = match catalog {
        pg_sys::ForeignServerRelationId => SERVER,
        pg_sys::UserMappingRelationId => USER_MAPPING,
        // The foreign tables of an earlier release, until the extension is updated.
        pg_sys::ForeignTableRelationId | pg_sys::AttributeRelationId => return,
        _ => &[],
    };
    validate(&options.iter().flatten().filter_map(|option| option.split_once('=')).collect::<Vec<_>>(), known);
}

pub fn check_table(options: &pg::Options) {
    let is_noted = |name: &str| NOTES.contains(&name) || name.starts_with("column:");
    let given = options.iter().filter(|(name, _)| !is_noted(name));
    validate(&given.map(|(name, value)| (name.as_str(), value.as_str())).collect::<Vec<_>>(), PARAMETERS);
}

fn validate(options: &[(&str, &str)], known: &[&str]) {
    let is_privileged = pg::has_privileges_of(pg::current_user(), pg_sys::ROLE_PG_READ_SERVER_FILES.into());
    for &(name, value) in options {
        let plain = of_second(name).unwrap_or(name);
        if !known.contains(&plain) || (plain != name && known != SERVER && known != USER_MAPPING) {
            let hint = if known.is_empty() {
                "There are none here.".into()
            } else {
                format!("The options here are {}.", known.join(", "))
            };
            report(error::INVALID_OPTION, format!("invalid option \"{name}\"")).hint(hint).raise();
        }
        if PRIVILEGED.contains(&plain) && !is_privileged {
            report(error::INSUFFICIENT_PRIVILEGE, format!("permission denied to set the option \"{name}\""))
                .detail("Only roles with the privileges of \"pg_read_server_files\" may name files on the gateway.")
                .raise();
        }
        match name {
            "identity" if !value.starts_with('/') || value.contains('\n') => {
                report(error::INVALID_PARAMETER, "\"identity\" must be the absolute path of a timecrypt home folder")
                    .raise()
            }
            "window" | "epoch" => drop(timecrypt::parse_duration(value).or_raise()),
            "statistics" => drop(timecrypt::Declaration::parse_list(value).or_raise()),
            "retention" => drop(value.parse::<timecrypt::Retention>().or_raise()),
            "read_only" | "compact_chunks" | "erasable" if !matches!(value, "true" | "false") => {
                report(error::INVALID_PARAMETER, format!("\"{name}\" must be true or false")).raise()
            }
            "unit" if !UNITS.iter().any(|(unit, _)| *unit == value) => {
                report(error::INVALID_PARAMETER, "\"unit\" must be s, ms, us or ns").raise()
            }
            "chunk_bytes" => _ = chunk_bytes(value),
            "passphrase_file" if !value.starts_with('/') => {
                report(error::INVALID_PARAMETER, format!("\"{name}\" must be an absolute path")).raise()
            }
            _ => {}
        }
    }
    if known == SERVER {
        validate_oblivious(options);
    }
}

pub fn chunk_bytes(value: &str) -> u32 {
    value
        .parse()
        .unwrap_or_else(|_| report(error::INVALID_PARAMETER, "\"chunk_bytes\" must be a number of bytes").raise())
}

/// Checks a server's options together.
fn validate_oblivious(options: &[(&str, &str)]) {
    let get = |name: &str| options.iter().find(|(key, _)| *key == name).map(|&(_, value)| value);
    let invalid = |message: &str| report(error::INVALID_PARAMETER, message);
    match get("oblivious") {
        Some("true") if get("second_host").or(get("second_hostaddr")).is_none() => {
            invalid("an oblivious server needs a second store").hint("Set the option \"second_host\".").raise()
        }
        Some("true" | "false") => {}
        Some(_) => invalid("\"oblivious\" must be true or false").raise(),
        None if options.iter().any(|(name, _)| name.starts_with(SECOND) || *name == "batch_pages") => {
            invalid("the server has options for oblivious queries, and its queries would be open")
                .hint("Set the option \"oblivious\" to true, or to false if that is meant.")
                .raise()
        }
        None => {}
    }
    if get("batch_pages").is_some_and(|pages| !pages.parse().is_ok_and(|pages| BATCH_PAGES.contains(&pages))) {
        invalid("\"batch_pages\" must be 16, 64, 256, 1024 or 4096").raise()
    }
}
