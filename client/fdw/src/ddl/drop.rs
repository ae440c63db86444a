//! What a DROP takes from the store.
//!
//! DROP TABLE takes the rows of the tables that it names. A CASCADE from a table, a view, a schema or a type takes
//! those of tables that were created here. DROP FOREIGN TABLE and all else only stop showing a table.

use super::alter::{Watch, real_kind};
use super::{Plan, create};
use crate::access::reshape::Need;
use crate::pg::{self, Memory, Name, Ref};
use crate::remote::Remote;
use crate::transaction::{self, Change};
use crate::{label, origin, sql, version};
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{self, DropStmt, ObjectAccessType, ObjectType, Oid};
use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

static PREVIOUS: OnceLock<pg_sys::object_access_hook_type> = OnceLock::new();

/// A DROP that is running.
pub struct Dropping {
    kind: ObjectType::Type,
    named: Vec<Oid>,
    /// The labels of the tables that it has left in the store.
    left: Vec<pg::Options>,
}

thread_local! {
    pub static DROPPING: RefCell<Option<Dropping>> = RefCell::default();
}

pub fn objects<'a>(statement: Ref<'a, DropStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    let (kind, copy) = (statement.removeType(), statement.copy(memory));
    let named = || statement.objects().iter().filter_map(|name| Name::of_parts(memory, &name.name_parts()).look_up());
    let mut watches = Vec::new();
    match kind {
        ObjectType::OBJECT_FOREIGN_TABLE | ObjectType::OBJECT_MATVIEW => {
            let kinds: Vec<_> = named().map(|relation| real_kind(kind, relation)).collect();
            kinds
                .first()
                .filter(|first| kinds.iter().all(|other| other == *first))
                .inspect(|&&real| copy.set_kind(real));
        }
        ObjectType::OBJECT_INDEX => {
            let tables: Vec<_> = named().filter_map(pg::table_of_index).collect();
            if tables.iter().any(|&table| label::is_encrypted(table)) {
                copy.set_concurrent(false);
            }
            watches.extend(tables.into_iter().map(|table| Watch::begin(table, |_| Need::Rows, true)));
        }
        _ => {}
    }
    let takes_rows = matches!(kind, ObjectType::OBJECT_TABLE | ObjectType::OBJECT_MATVIEW);
    let outer = DROPPING.replace(Some(Dropping {
        kind,
        named: if takes_rows { named().collect() } else { Vec::new() },
        left: Vec::new(),
    }));
    Plan::run(copy).then(move || {
        let left = DROPPING.replace(outer).map(|dropping| dropping.left).unwrap_or_default();
        watches.into_iter().for_each(Watch::end);
        if !version::is_current() {
            return;
        }
        for options in left {
            let arguments = [pg::option(&options, "server").into(), pg::option(&options, "table_name").into()];
            sql::run("SELECT timecrypt._hide($1, $2, true)", &arguments);
        }
        let keeps_rows = !cascades(kind);
        pg::with_active_snapshot(|_| sql::run("SELECT timecrypt._sweep_aggregates($1)", &[keeps_rows.into()]));
    })
}

/// Whether a DROP of this kind takes the tables that it reaches from the store.
fn cascades(kind: ObjectType::Type) -> bool {
    use ObjectType::*;
    matches!(kind, OBJECT_TABLE | OBJECT_MATVIEW | OBJECT_VIEW | OBJECT_SCHEMA | OBJECT_TYPE)
}

/// Call before a relation goes.
fn dropping(relation: Oid) {
    let about = |dropping: &Dropping| (dropping.kind, dropping.named.contains(&relation));
    let Some((kind, is_named)) = DROPPING.with_borrow(|dropping| dropping.as_ref().map(about)) else { return };
    let options = if label::is_encrypted(relation) { label::options(relation) } else { return };
    if options.is_empty() || transaction::creates(relation) {
        return;
    }
    let is_made_here = pg::option(&options, "origin").is_some() && origin::is_own(relation);
    let user = match pg::class(relation) {
        _ if is_named => pg::current_user(),
        // Its owner has chosen its name in the store, which must not mean one of the caller's tables.
        Some(class) if is_made_here && cascades(kind) => class.relowner,
        _ => {
            return DROPPING
                .with_borrow_mut(|dropping| dropping.iter_mut().for_each(|of| of.left.push(options.clone())));
        }
    };
    let remote = Remote::of_table(relation, user);
    transaction::check_may_change(&remote);
    origin::check_own(relation, "drop");
    transaction::record(Change::Drop(remote, label::stored_name(relation)));
}

unsafe extern "C-unwind" fn on_access(
    access: ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    column: c_int,
    argument: *mut c_void,
) {
    // SAFETY: the arguments are passed on as they came, and this frame has nothing to drop.
    unsafe {
        PREVIOUS.get().copied().flatten().inspect(|hook| hook(access, class, object, column, argument));
        match (access, class, column) {
            (ObjectAccessType::OAT_POST_CREATE, pg_sys::RelationRelationId, 0) => {
                pgrx_extern_c_guard(|| create::created(object))
            }
            (ObjectAccessType::OAT_DROP, pg_sys::RelationRelationId, 0) => pgrx_extern_c_guard(|| dropping(object)),
            _ => {}
        }
    }
}

/// Call once, while the library is preloaded.
pub fn install_hook() {
    // SAFETY: only this thread uses the variable.
    PREVIOUS.get_or_init(|| unsafe { (&raw mut pg_sys::object_access_hook).replace(Some(on_access)) });
}
