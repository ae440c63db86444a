//! The options of servers, user mappings, tables and columns.

use crate::error::{self, OrRaise, report};
use crate::{oblivious, pg};
use pgrx::prelude::*;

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
    "oblivious",
    "batch_pages",
];
const USER_MAPPING: &[&str] =
    &["identity", "passphrase_file", "read_only", "user", "password", "passfile", "sslcert", "sslkey"];
pub const TABLE: &[&str] =
    &["table_name", "window", "epoch", "chunk_bytes", "tags", "time", "statistics", "retention", crate::origin::OPTION];
const COLUMN: &[&str] = &["column_name"];

/// These name files on the gateway. Whoever could set `identity` could borrow another's keys.
const PRIVILEGED: &[&str] =
    &["identity", "passphrase_file", "passfile", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslcrldir"];

/// PostgreSQL passes all options here, also those that an ALTER leaves as they are.
#[pg_extern(sql = false)]
fn validator(options: Vec<Option<String>>, catalog: pg_sys::Oid) {
    let known = match catalog {
        pg_sys::ForeignServerRelationId => SERVER,
        pg_sys::UserMappingRelationId => USER_MAPPING,
        pg_sys::ForeignTableRelationId => TABLE,
        pg_sys::AttributeRelationId => COLUMN,
        _ => &[],
    };
    // SAFETY: this runs within a transaction.
    let is_privileged =
        unsafe { pg_sys::has_privs_of_role(pg::current_user(), pg_sys::ROLE_PG_READ_SERVER_FILES.into()) };
    let options: Vec<_> = options.iter().flatten().filter_map(|option| option.split_once('=')).collect();
    for &(name, value) in &options {
        let plain = oblivious::of_second(name).unwrap_or(name);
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
            "read_only" if !matches!(value, "true" | "false") => {
                report(error::INVALID_PARAMETER, "\"read_only\" must be true or false").raise()
            }
            "chunk_bytes" => _ = chunk_bytes(value),
            "passphrase_file" if !value.starts_with('/') => {
                report(error::INVALID_PARAMETER, "\"passphrase_file\" must be an absolute path").raise()
            }
            _ => {}
        }
    }
    if known == SERVER {
        oblivious::validate(&options);
    }
}

pub fn chunk_bytes(value: &str) -> u32 {
    value
        .parse()
        .unwrap_or_else(|_| report(error::INVALID_PARAMETER, "\"chunk_bytes\" must be a number of bytes").raise())
}
