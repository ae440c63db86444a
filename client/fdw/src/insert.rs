//! INSERT and COPY FROM: checks each row and puts it in the transaction's spool.

use crate::error::{self, OrRaise, report};
use crate::modify::Editor;
use crate::shape::Shape;
use crate::transaction::{self, Pending};
use crate::types::{self, Codec};
use crate::{major, origin, pg};
use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{CmdType, EState, List, ModifyTableState, ResultRelInfo, TupleTableSlot};
use pgrx::prelude::*;
use std::cell::RefCell;
use std::rc::Rc;
use timecrypt::{Role, Spool, Table, Timestamp, Value};

/// Where in the slot a column is, if the table has it.
type Source = Option<(usize, Codec)>;

/// Where each of a spool's columns comes from.
pub struct Sources {
    time: (usize, String),
    tags: Vec<Source>,
    fields: Vec<Source>,
    /// Empty between rows. Kept so that a row allocates nothing.
    values: Vec<Value<'static>>,
}

/// One statement's writing to one table.
pub struct Writing {
    pub pending: Rc<RefCell<Pending>>,
    pub table: Table,
    pub editor: Option<Editor>,
    sources: Sources,
    command: pg_sys::CommandId,
    subtransaction: pg_sys::SubTransactionId,
}

impl Sources {
    /// Gives `spool` the table's columns.
    pub fn new(shape: &Shape, spool: &mut Spool) -> Self {
        for attribute in &shape.attributes {
            if !spool.columns().any(|column| column.name == attribute.column.name) {
                spool.add_column(&attribute.column).or_raise();
            }
        }
        let sources = |role: Role| -> Vec<Source> {
            let source = |name: &str| shape.attributes.iter().find(|attribute| attribute.column.name == name);
            let columns = spool.columns().filter(|column| column.role == role);
            columns
                .map(|column| source(&column.name).map(|attribute| (attribute.number as usize - 1, attribute.codec)))
                .collect()
        };
        Self {
            time: (shape.time().number as usize - 1, shape.time().column.name.clone()),
            tags: sources(Role::Tag),
            fields: sources(Role::Field),
            values: Vec::new(),
        }
    }

    /// Values borrow from the slot and from the per-row memory context, and do not outlive the call.
    /// The slot must have the columns of the shape that this was made for.
    pub unsafe fn push(&mut self, slot: *mut TupleTableSlot, spool: &mut Spool) {
        pg::deform(slot);
        let (slot, (tags, fields)) = (&*slot, spool.widths());
        self.tags.resize(tags, None);
        self.fields.resize(fields, None);
        let datum = |index: usize| (!*slot.tts_isnull.add(index)).then(|| *slot.tts_values.add(index));
        let (index, name) = &self.time;
        let time = types::datum_time(datum(*index).unwrap_or_else(|| {
            report(error::NOT_NULL_VIOLATION, format!("null value in column \"{name}\" violates not-null constraint"))
                .detail("The time column of an encrypted table cannot be NULL.")
                .raise()
        }));
        if !Timestamp::STORABLE.contains(&time) {
            report(error::TIME_OUT_OF_RANGE, "an encrypted table holds only times in the years 1 to 9998").raise();
        }
        self.values.clear();
        let value =
            |source: &Source| source.and_then(|(index, codec)| Some(codec.value(datum(index)?))).unwrap_or(Value::Null);
        self.values.extend(self.tags.iter().chain(&self.fields).map(value));
        let (tags, fields) = self.values.split_at(self.tags.len());
        let pushed = spool.push(time, tags, fields);
        self.values.clear();
        pushed.or_raise();
    }
}

unsafe fn begin(state: &ModifyTableState, target: *mut ResultRelInfo, is_edit: bool) {
    let (estate, command) = (state.ps.state, pg_sys::GetCurrentCommandId(true));
    let shape = Shape::load((*(*target).ri_RelationDesc).rd_id, major::acting_user(estate, target));
    if pg::node::<pg_sys::ModifyTable>(state.ps.plan)
        .is_some_and(|plan| plan.onConflictAction != pg_sys::OnConflictAction::ONCONFLICT_NONE)
    {
        report(error::NOT_SUPPORTED, "ON CONFLICT is not supported on an encrypted table")
            .detail("It has no unique key, so every row would be stored again.")
            .hint("Use INSERT ... SELECT ... WHERE NOT EXISTS, or `timecrypt import`, which skips rows that are there.")
            .raise();
    } else if is_edit {
        origin::check_own(shape.relation, "change rows of");
    }
    let (pending, table) = (transaction::start_writing(&shape), shape.table.clone());
    transaction::catch_up(&pending, command);
    let sources = Sources::new(&shape, &mut pending.borrow_mut().spool);
    let editor = is_edit.then(|| Editor::new(state, &*target, shape, &mut pending.borrow_mut()));
    let writing = Writing { pending, table, editor, sources, command, subtransaction: pg::subtransaction() };
    (*target).ri_FdwState = PgMemoryContexts::For((*estate).es_query_cxt).leak_and_drop_on_delete(writing).cast();
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin_copy(state: *mut ModifyTableState, target: *mut ResultRelInfo) {
    // An UPDATE can move rows into a partition that it also changes.
    if (*target).ri_FdwState.is_null() {
        begin(&*state, target, false);
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin_modify(
    state: *mut ModifyTableState,
    target: *mut ResultRelInfo,
    _private: *mut List,
    _index: i32,
    flags: i32,
) {
    if flags & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as i32 == 0 {
        begin(&*state, target, (*state).operation != CmdType::CMD_INSERT);
    }
}

unsafe extern "C-unwind" {
    fn ExecConstraints(target: *mut ResultRelInfo, slot: *mut TupleTableSlot, estate: *mut EState);
}

/// PostgreSQL leaves a foreign table's constraints to the other side, which here cannot see the row.
pub unsafe fn check_constraints(estate: *mut EState, target: *mut ResultRelInfo, slot: *mut TupleTableSlot) {
    if !(*(*(*target).ri_RelationDesc).rd_att).constr.is_null() {
        ExecConstraints(target, slot, estate);
    }
}

/// It has no guard, so that a violation keeps the names of its table and constraint.
pub unsafe extern "C-unwind" fn insert(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    _plan_slot: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    check_constraints(estate, target, slot);
    spool(estate, target, slot);
    slot
}

#[pg_guard]
unsafe extern "C-unwind" fn spool(estate: *mut EState, target: *mut ResultRelInfo, slot: *mut TupleTableSlot) {
    let writing = &mut *(*target).ri_FdwState.cast::<Writing>();
    let mut pending = writing.pending.borrow_mut();
    pending.enter(writing.command, writing.subtransaction);
    pg::per_row(estate, || writing.sources.push(slot, &mut pending.spool));
}
