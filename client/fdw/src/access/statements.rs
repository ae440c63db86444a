//! Which statements are at work on encrypted tables, as whom, and when they end.

use super::reshape;
use super::target::Target;
use crate::label;
use crate::pg::{self, Ref};
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{self, CommandId, Oid, QueryDesc, RelationData, SubTransactionId};
use std::cell::RefCell;
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::OnceLock;

struct Running {
    /// A rewritten table gets its rows under another OID.
    relation: Oid,
    command: CommandId,
    subtransaction: SubTransactionId,
    target: Rc<RefCell<Target>>,
}

thread_local! {
    static RUNNING: RefCell<Vec<Running>> = RefCell::default();
    /// The commands that write through a view, each with a table and the user whose mapping counts for it.
    static USERS: RefCell<Vec<(SubTransactionId, CommandId, Oid, Oid)>> = RefCell::default();
}

static PREVIOUS: OnceLock<(pg_sys::ExecutorStart_hook_type, pg_sys::ExecutorFinish_hook_type)> = OnceLock::new();

#[cold]
fn begin(opened: Ref<'_, RelationData>, command: CommandId) -> Rc<RefCell<Target>> {
    let relation = pg::valid(opened.rd_rel().relrewrite()).inspect(|&rewritten| reshape::begin_rewriting(rewritten));
    let relation = relation.unwrap_or(opened.rd_id());
    let users =
        USERS.with_borrow(|users| users.iter().filter(|(_, of, ..)| *of == command).copied().collect::<Vec<_>>());
    let user = users.into_iter().find(|&(_, _, table, _)| pg::family(table).contains(&relation));
    let subtransaction = pg::subtransaction();
    let mut target =
        Target::new(relation, user.map_or_else(pg::current_user, |(.., user)| user), (command, subtransaction));
    target.is_logging = opened.trigdesc().is_some_and(|of| of.trig_insert_after_row() || of.trig_update_after_row());
    let target = Rc::new(RefCell::new(target));
    let running = Running { relation: opened.rd_id(), command, subtransaction, target: target.clone() };
    RUNNING.with_borrow_mut(|all| all.push(running));
    target
}

/// Lends `work` the target of a command.
#[inline]
pub fn with_target<T>(opened: Ref<'_, RelationData>, command: CommandId, work: impl FnOnce(&mut Target) -> T) -> T {
    let is_it = |running: &&Running| (running.relation, running.command) == (opened.rd_id(), command);
    let known = RUNNING.with_borrow(|all| all.iter().rfind(is_it).map(|running| running.target.clone()));
    work(&mut known.unwrap_or_else(|| begin(opened, command)).borrow_mut())
}

pub fn end_where(has_ended: impl Fn(Oid, CommandId) -> bool) {
    let ended: Vec<_> =
        RUNNING.with_borrow_mut(|all| all.extract_if(.., |of| has_ended(of.relation, of.command)).collect());
    for running in ended {
        pg::with_active_snapshot(|local| running.target.borrow().end(local));
    }
}

/// For COPY, which the executor does not run.
pub fn end_statements_from(first: CommandId) {
    end_where(|_, command| command >= first);
}

pub fn roll_back(aborted: SubTransactionId) {
    RUNNING.with_borrow_mut(|all| all.retain(|running| running.subtransaction < aborted));
    USERS.with_borrow_mut(|users| users.retain(|(subtransaction, ..)| *subtransaction < aborted));
}

fn note_users(query: Ref<'_, QueryDesc>) {
    let state = query.estate();
    for target in state.es_opened_result_relations().iter() {
        let (table, user) = (target.ri_RelationDesc().rd_id(), target.acting_user(state));
        if user != pg::current_user() && pg::family(table).into_iter().any(label::is_encrypted) {
            USERS.with_borrow_mut(|users| users.push((pg::subtransaction(), state.es_output_cid(), table, user)));
        }
    }
}

fn end_query(query: Ref<'_, QueryDesc>) {
    let (plan, command) = (query.plannedstmt(), query.estate().es_output_cid());
    if query.operation() != pg_sys::CmdType::CMD_SELECT || plan.hasModifyingCTE() || !plan.rowMarks().is_empty() {
        end_where(|_, of| of == command);
        USERS.with_borrow_mut(|users| users.retain(|&(_, of, ..)| of != command));
    }
}

unsafe extern "C-unwind" {
    fn standard_ExecutorStart(query: *mut QueryDesc, flags: c_int);
    fn standard_ExecutorFinish(query: *mut QueryDesc);
}

/// Like the next, this hook has no guard, so that the executor's errors pass through unchanged.
unsafe extern "C-unwind" fn start(query: *mut QueryDesc, flags: c_int) {
    // SAFETY: the arguments are passed on as they came, and this frame has nothing to drop.
    unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.0).unwrap_or(standard_ExecutorStart)(query, flags);
        pgrx_extern_c_guard(|| note_users(Ref::new(query)));
    }
}

unsafe extern "C-unwind" fn finish(query: *mut QueryDesc) {
    // SAFETY: the argument is passed on as it came, and this frame has nothing to drop.
    unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.1).unwrap_or(standard_ExecutorFinish)(query);
        pgrx_extern_c_guard(|| end_query(Ref::new(query)));
    }
}

/// Call once, while the library is preloaded.
pub fn install_hooks() {
    pg::reserve_row_locks();
    // SAFETY: only this thread uses the variables.
    PREVIOUS.get_or_init(|| unsafe {
        (
            (&raw mut pg_sys::ExecutorStart_hook).replace(Some(start)),
            (&raw mut pg_sys::ExecutorFinish_hook).replace(Some(finish)),
        )
    });
}
