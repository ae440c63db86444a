//! The functions that create, grant, revoke and list views, and that erase, as the identity of the caller's mapping.

use crate::error::{self, OrRaise, SqlState, report, required};
use crate::remote::Remote;
use crate::{pg, transaction, types};
use pgrx::JsonB;
use pgrx::prelude::*;
use serde_json::json;
use std::rc::Rc;
use timecrypt::{Access, ErrorKind, Grantee, Leaks, Policy, Table, View};

const UNDEFINED_OBJECT: SqlState = b"42704";
const DUPLICATE_OBJECT: SqlState = b"42710";

/// Fails unless the caller may use the server. A mapping alone is not enough: a role that is meant
/// only to read, such as a dashboard's, may be mapped to an owner's identity.
fn remote(server: Option<&str>) -> Rc<Remote> {
    let server =
        Spi::connect(|spi| spi.select("SELECT timecrypt._server($1)", None, &[server.into()])?.first().get_one());
    let server = server.unwrap_or_else(|cause| error!("cannot look up the server: {cause}"));
    let remote = Remote::of(server.unwrap_or(pg_sys::Oid::INVALID), pg::current_user());
    remote.check_may_act();
    remote
}

fn remote_to_change(function: &str, server: Option<&str>) -> Rc<Remote> {
    transaction::check_immediate(function);
    remote(server)
}

/// Like `or_raise`, for a call in which what is missing or exists already is not a table.
fn or_raise_of_view<T>(result: timecrypt::Result<T>) -> T {
    match &result {
        Err(error) if error.kind() == ErrorKind::NotFound => error::report_as(UNDEFINED_OBJECT, error).raise(),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => error::report_as(DUPLICATE_OBJECT, error).raise(),
        _ => result.or_raise(),
    }
}

fn table_of(remote: &Remote, view: &str) -> Table {
    or_raise_of_view(remote.client.table_of_view(view).map_err(|error| match error.kind() {
        ErrorKind::NotFound => error.with_hint("Only its owner can change a view. timecrypt.views lists them."),
        _ => error,
    }))
}

fn grantee(public_key: Option<&str>, group: Option<&str>) -> Grantee {
    match (public_key, group) {
        (Some(key), None) => Grantee::Key(key.parse().or_raise()),
        (None, Some(name)) => Grantee::Group(name.to_owned()),
        _ => report(error::INVALID_PARAMETER, "exactly one of public_key and group_name must be given").raise(),
    }
}

fn tell(notes: Vec<String>) {
    notes.iter().for_each(|note| notice!("{note}"));
}

fn explain_revocation(table: &Table) {
    report(error::NOTICE, format!("the keys that were revoked do not open what is written to \"{}\" from now on", table.name()))
        .detail("A reader may still hold the keys of what was written before, and any copy of it.")
        .hint("`timecrypt rekey` rewrites the old rows under new keys. It cannot take back a copy, nor ciphertext that the store has kept.")
        .notify();
}

#[pg_extern(sql = false)]
fn create_view(policy: Option<JsonB>, server: Option<&str>) {
    let remote = remote_to_change("create_view", server);
    let policy: Policy = required("policy", policy).0.to_string().parse().or_raise();
    remote.client.table(&policy.table).or_raise();
    tell(or_raise_of_view(remote.client.create_view(&policy)));
}

#[pg_extern(sql = false)]
fn grant_view(
    view: Option<&str>,
    public_key: Option<&str>,
    group: Option<&str>,
    store_role: Option<&str>,
    confirm: Option<bool>,
    server: Option<&str>,
) {
    let (remote, view) = (remote_to_change("grant_view", server), required("view", view));
    let (grantee, table) = (grantee(public_key, group), table_of(&remote, view));
    let leaks = if confirm == Some(true) { Leaks::Accept } else { Leaks::Refuse };
    tell(or_raise_of_view(table.grant(view, &grantee, leaks)));
    let access = store_role.map_or(Ok(()), |role| table.add_access(role, Access::Read));
    or_raise_of_view(access.map_err(|error| error.with_detail("The view was granted, but the role got no access.")));
}

#[pg_extern(sql = false)]
fn revoke_view(view: Option<&str>, public_key: Option<&str>, group: Option<&str>, server: Option<&str>) {
    let (remote, view) = (remote_to_change("revoke_view", server), required("view", view));
    let (grantee, table) = (grantee(public_key, group), table_of(&remote, view));
    let remaining = or_raise_of_view(table.revoke(view, &grantee));
    if remaining.is_empty() { explain_revocation(&table) } else { tell(remaining) }
}

#[pg_extern(sql = false)]
fn drop_view(view: Option<&str>, server: Option<&str>) {
    let (remote, view) = (remote_to_change("drop_view", server), required("view", view));
    let table = table_of(&remote, view);
    or_raise_of_view(table.drop_view(view));
    explain_revocation(&table);
}

#[pg_extern(sql = false)]
fn erase(
    table: Option<&str>,
    tags: Option<JsonB>,
    before: Option<pgrx::datum::TimestampWithTimeZone>,
    server: Option<&str>,
) -> String {
    let (remote, table) = (remote_to_change("erase", server), required("table_name", table));
    // A policy's `where` has the same form.
    let policy = json!({"name": "erase", "table": table, "where": required("tags", tags).0});
    let (policy, before): (Policy, _) =
        (policy.to_string().parse().or_raise(), before.map(|time| types::library_time(time.into())));
    if policy.filter.is_all() && before.is_none() {
        report(error::INVALID_PARAMETER, "no rows are chosen").hint("Give tags, a time or both.").raise();
    }
    let table = remote.client.table(table).or_raise();
    let erased = table.erase(&policy.filter, before).or_raise();
    tell(erased.notes);
    if let Some(file) = table.erasure_key_file() {
        notice!("now replace every backup of {} by that file: older ones still have the keys", file.display());
    }
    erased.receipt.to_string()
}

/// The rows of `timecrypt.views`, each with its rows of `timecrypt.grants`.
#[pg_extern(sql = false)]
fn views(server: &str) -> JsonB {
    let describe = |view: &View| {
        let grants = view.grants.iter().map(
            |grant| json!({"public_key": grant.reader.to_string(), "group_name": grant.group, "revoked": grant.is_revoked}),
        );
        let [from, to] = [view.from, view.to].map(|time| time.map(|time| time.to_string()));
        json!({
            "name": view.name, "table_name": view.table, "filter": view.filter.to_string(), "streams": view.streams,
            "fields": view.fields, "tags": view.tags, "from_time": from, "to_time": to, "resolution": view.resolution,
            "stats": view.stats, "groups": view.groups, "grants": grants.collect::<Vec<_>>(),
        })
    };
    let mut views = Vec::new();
    for table in remote(Some(server)).client.open_tables().or_raise() {
        match table.and_then(|table| table.known_views()) {
            Ok(found) => views.extend(found),
            Err(error) => error::report_as(error::WARNING, &error).hint("Its views are left out.").warn(),
        }
    }
    JsonB(views.iter().map(describe).collect())
}
