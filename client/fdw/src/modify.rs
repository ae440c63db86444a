//! INSERT, COPY FROM, UPDATE, DELETE and TRUNCATE: each notes its outcome in the transaction's spool.
//!
//! An UPDATE or DELETE that goes row by row gathers the old rows and the new, and the library rewrites their
//! windows when the statement ends. Rows have no address, so an old row is known by its values. Only within the
//! statement does a row have a number, as its `ctid`, which tells an equal row from a second match in a join.

use crate::error::{self, OrRaise, report};
use crate::origin;
use crate::pg::{self, List, Memory, Node, Ref, Tuple};
use crate::shape::Shape;
use crate::transaction::{self, OpenEdit, Pending};
use crate::types::Codec;
use pgrx::pg_sys::{
    CmdType, CommandId, EState, ItemPointerData, ModifyTableState, PlannerInfo, ResultRelInfo, SnapshotData,
    TupleTableSlot,
};
use pgrx::prelude::*;
use std::cell::RefCell;
use std::ops::Range;
use std::ptr::null_mut;
use std::rc::Rc;
use timecrypt::{Deletion, Edit, Mark, Role, Selection, Spool, Table, Timestamp, Value};

/// The `ctid` of a scan's row with this number.
#[inline]
pub fn row_pointer(number: u64) -> ItemPointerData {
    let ip_blkid = pg_sys::BlockIdData { bi_hi: (number >> 31) as u16, bi_lo: (number >> 15) as u16 };
    ItemPointerData { ip_blkid, ip_posid: (number & 0x7fff) as u16 + 1 }
}

fn row_number(pointer: ItemPointerData) -> usize {
    let (high, low) = (usize::from(pointer.ip_blkid.bi_hi), usize::from(pointer.ip_blkid.bi_lo));
    high << 31 | low << 15 | (usize::from(pointer.ip_posid) - 1)
}

/// Where in the slot a column is, if the table has it.
type Source = Option<(usize, Codec)>;

/// Where each of a spool's columns comes from.
struct Sources {
    time: (usize, String, Codec),
    tags: Vec<Source>,
    fields: Vec<Source>,
    /// Empty between rows. Kept so that a row allocates nothing.
    values: Vec<Value<'static>>,
}

impl Sources {
    /// Gives `spool` the table's columns.
    fn new(shape: &Shape, spool: &mut Spool) -> Self {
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
            time: (shape.time().number as usize - 1, shape.time().column.name.clone(), shape.time().codec),
            tags: sources(Role::Tag),
            fields: sources(Role::Field),
            values: Vec::new(),
        }
    }

    fn push<'a>(&mut self, row: &Tuple<'a>, memory: Memory<'a>, spool: &mut Spool) {
        let (tags, fields) = spool.widths();
        self.tags.resize(tags, None);
        self.fields.resize(fields, None);
        let (index, name, codec) = &self.time;
        let time = row.get(*index).unwrap_or_else(|| {
            report(error::NOT_NULL_VIOLATION, format!("null value in column \"{name}\" violates not-null constraint"))
                .detail("The time column of an encrypted table cannot be NULL.")
                .raise()
        });
        let time = codec.timestamp(time);
        if !Timestamp::STORABLE.contains(&time) {
            report(error::TIME_OUT_OF_RANGE, "an encrypted table holds only times in the years 1 to 9998").raise();
        }
        let value = |source: &Source| match source {
            Some((index, codec)) => row.get(*index).map_or(Value::Null, |datum| codec.value(datum, memory)),
            None => Value::Null,
        };
        let mut values: Vec<Value<'a>> = std::mem::take(&mut self.values);
        values.extend(self.tags.iter().chain(&self.fields).map(value));
        let (tags, fields) = values.split_at(self.tags.len());
        spool.push(time, tags, fields).or_raise();
        // Collecting in place keeps the allocation, and ends the borrow of the row.
        values.clear();
        self.values = values.into_iter().map(|_| Value::Null).collect();
    }
}

/// One UPDATE or DELETE of one table.
struct Editor<'q> {
    open: Rc<RefCell<OpenEdit>>,
    old: Sources,
    new: Sources,
    /// Where the plan's rows have the number and the old row.
    junk: [usize; 2],
    /// Where an UPDATE unpacks the old row.
    old_row: Ref<'q, TupleTableSlot>,
    /// A bit for each row of the scan.
    is_changed: Vec<u64>,
}

impl<'q> Editor<'q> {
    fn new(
        state: Ref<'q, ModifyTableState>,
        target: Ref<'q, ResultRelInfo>,
        shape: Shape,
        pending: &mut Pending,
    ) -> Self {
        let mut edit = Edit::new(&[]).or_raise();
        let (old, new) = (Sources::new(&shape, &mut edit.old), Sources::new(&shape, &mut edit.new));
        let snapshot = shape.remote.snapshot(state.state().es_snapshot());
        let codecs = shape.attributes.into_iter().map(|attribute| (attribute.column.name, attribute.codec)).collect();
        let open = Rc::new(RefCell::new(OpenEdit::new(shape.table, codecs, snapshot, edit)));
        pending.edits.push(open.clone());
        let (junk, old_row) = (state.junk_columns(), state.state().new_slot(target.ri_RelationDesc()));
        Self { open, old, new, junk, old_row, is_changed: Vec::new() }
    }

    /// The old row within a row of the plan, unless this statement has changed it already.
    fn claim<'a>(&mut self, planned: &Tuple<'a>) -> Option<pg::Datum<'a>> {
        let [pointer, row] = self.junk.map(|index| planned.get(index).expect("the plan lacks the old row"));
        let number = row_number(pointer.row_pointer().expect("the plan lacks the old row"));
        let (word, bit) = (number / 64, 1 << (number % 64));
        if self.is_changed.len() <= word {
            self.is_changed.resize(word + 1, 0);
        }
        let is_first = self.is_changed[word] & bit == 0;
        self.is_changed[word] |= bit;
        is_first.then_some(row)
    }
}

/// One statement's writing to one table.
struct Writing<'q> {
    pending: Rc<RefCell<Pending>>,
    table: Table,
    editor: Option<Editor<'q>>,
    sources: Sources,
    command: CommandId,
    subtransaction: pg_sys::SubTransactionId,
}

impl<'q> Writing<'q> {
    fn begin(state: Ref<'q, ModifyTableState>, target: Ref<'q, ResultRelInfo>, is_edit: bool) -> Self {
        let command = pg::writing_command();
        let shape = Shape::load(target.ri_RelationDesc().rd_id(), target.acting_user(state.state()));
        let plan = state.plan().and_then(Node::cast::<pg_sys::ModifyTable>);
        if plan.is_some_and(|plan| plan.onConflictAction() != pg_sys::OnConflictAction::ONCONFLICT_NONE) {
            report(error::NOT_SUPPORTED, "ON CONFLICT is not supported on an encrypted table")
            .detail("It has no unique key, so every row would be stored again.")
            .hint("Use INSERT ... SELECT ... WHERE NOT EXISTS, or `timecrypt import`, which skips rows that are there.")
            .raise();
        } else if is_edit {
            origin::check_own(shape.relation, "change rows of");
        }
        let (pending, table) = (shape.start_writing(), shape.table.clone());
        transaction::catch_up(&pending, command);
        let sources = Sources::new(&shape, &mut pending.borrow_mut().spool);
        let editor = is_edit.then(|| Editor::new(state, target, shape, &mut pending.borrow_mut()));
        Self { pending, table, editor, sources, command, subtransaction: pg::subtransaction() }
    }

    #[inline]
    fn insert<'a>(&mut self, row: &Tuple<'a>, memory: Memory<'a>) {
        let mut pending = self.pending.borrow_mut();
        pending.enter(self.command, self.subtransaction);
        self.sources.push(row, memory, &mut pending.spool);
    }

    fn editor(&mut self) -> &mut Editor<'q> {
        self.editor.as_mut().unwrap_or_else(|| unreachable!("an UPDATE or DELETE has an editor"))
    }

    fn end(&mut self) {
        let mut pending = self.pending.borrow_mut();
        if let Some(Editor { open, .. }) = self.editor.take() {
            pending.edits.retain(|other| !Rc::ptr_eq(other, &open));
            open.borrow_mut().apply(&mut pending);
        }
        pending.check_ahead(&self.table);
    }
}

/// Deletes a range of some streams as `command`, and gives the number of rows.
pub fn delete_range(shape: &Shape, deletion: Deletion, command: CommandId) -> u64 {
    origin::check_own(shape.relation, "delete rows of");
    let pending = shape.start_writing();
    let mut pending = pending.borrow_mut();
    if pending.visible_at(command) != Mark::END {
        report(error::CHANGED_TWICE, format!("a function in this DELETE has changed \"{}\"", shape.table.name()))
            .hint("Call it in a statement of its own.")
            .raise();
    }
    pending.enter(command, pg::subtransaction());
    shape.remote.check(deletion.apply(&mut pending.spool))
}

/// Deletes a range of all streams, as `local` sees them.
pub fn delete_times(shape: &Shape, times: Range<Timestamp>, local: Ref<'_, SnapshotData>) {
    let (pending, snapshot) = (shape.start_writing(), shape.remote.snapshot(local));
    let all = || Selection::all().from(times.start).to(times.end);
    let deletion = snapshot.deletion(&shape.table, &all().with_pending(&pending.borrow().spool, Mark::END));
    delete_range(shape, shape.remote.check(deletion), pg::writing_command());
}

/// `WHERE ctid IN (SELECT ctid …)` would change other rows than it means to.
fn refuse_choice_by_ctid(root: Ref<'_, PlannerInfo>) {
    let query = root.parse();
    query.jointree().node().walk(|node| {
        let var = node.cast::<pg_sys::Var>();
        if var.is_some_and(|var| (var.varno(), var.varattno()) == (query.resultRelation(), pg::CTID)) {
            report(error::NOT_SUPPORTED, "rows of an encrypted table cannot be chosen by ctid")
                .hint("Choose them by their time, tags and fields.")
                .raise();
        }
        true
    });
}

#[pg_guard]
pub unsafe extern "C-unwind" fn add_targets(
    root: *mut PlannerInfo,
    index: pg_sys::Index,
    _entry: *mut pg_sys::RangeTblEntry,
    _relation: pg_sys::Relation,
) {
    // SAFETY: the planner's state and its memory outlast the callback.
    let (root, memory) = unsafe { (Ref::new(root), Memory::current()) };
    refuse_choice_by_ctid(root);
    root.add_junk_columns(memory, index);
}

/// # Safety
/// The arguments must be what PostgreSQL passes when a modification begins.
unsafe fn begin(state: *mut ModifyTableState, target: *mut ResultRelInfo, is_edit: bool) {
    // SAFETY: both last until the query ends.
    let (state, target) = unsafe { (Ref::new(state), Ref::new(target)) };
    let writing = Writing::begin(state, target, is_edit);
    // SAFETY: dropping a `Writing` follows none of its handles.
    unsafe { (*target.as_ptr()).ri_FdwState = state.state().query_memory().keep(writing) };
}

/// `None` for EXPLAIN alone.
///
/// # Safety
/// `target` must be what PostgreSQL passed to the current callback, and the result must end with the callback.
/// The executor never calls back for a target while another of that target's callbacks runs.
#[inline]
unsafe fn writing<'a>(target: *mut ResultRelInfo) -> Option<&'a mut Writing<'a>> {
    // SAFETY: the caller's promise. Only `begin` sets the state.
    unsafe { (*target).ri_FdwState.cast::<Writing<'a>>().as_mut() }
}

const NOT_BEGUN: &str = "a row came before its modification began";

#[pg_guard]
pub unsafe extern "C-unwind" fn begin_copy(state: *mut ModifyTableState, target: *mut ResultRelInfo) {
    // SAFETY: these are the callback's arguments.
    unsafe {
        // An UPDATE can move rows into a partition that it also changes.
        if writing(target).is_none() {
            begin(state, target, false);
        }
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin_modify(
    state: *mut ModifyTableState,
    target: *mut ResultRelInfo,
    _private: *mut pg_sys::List,
    _index: i32,
    flags: i32,
) {
    if flags & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as i32 == 0 {
        // SAFETY: these are the callback's arguments.
        unsafe { begin(state, target, Ref::new(state).operation() != CmdType::CMD_INSERT) };
    }
}

// Called without pgrx's guard, so that a violation keeps the names of its table and constraint.
unsafe extern "C-unwind" {
    fn ExecConstraints(target: *mut ResultRelInfo, slot: *mut TupleTableSlot, estate: *mut EState);
    fn ExecPartitionCheck(
        target: *mut ResultRelInfo,
        slot: *mut TupleTableSlot,
        estate: *mut EState,
        fail: bool,
    ) -> bool;
}

/// PostgreSQL leaves a foreign table's constraints to the other side, which here cannot see the row.
///
/// # Safety
/// The arguments must be those of a callback for a new row, and no frame up to PostgreSQL's have anything to drop.
#[inline]
unsafe fn check_constraints(estate: *mut EState, target: *mut ResultRelInfo, slot: *mut TupleTableSlot) {
    // SAFETY: the caller's promise.
    unsafe {
        if Ref::new(target).ri_RelationDesc().rd_att().constr().is_some() {
            ExecConstraints(target, slot, estate);
        }
    }
}

/// This callback has no guard, for the sake of `check_constraints`.
pub unsafe extern "C-unwind" fn insert(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    _planned: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    // SAFETY: these are the callback's arguments, and this frame has nothing to drop.
    unsafe {
        check_constraints(estate, target, slot);
        put_inserted_row(estate, target, slot);
    }
    slot
}

#[pg_guard]
unsafe extern "C-unwind" fn put_inserted_row(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
) {
    // SAFETY: these are the arguments of `insert`, whose slot holds the row until it returns.
    let (writing, row, memory) = unsafe { (writing(target), Tuple::new(slot), Memory::per_row(estate)) };
    writing.expect(NOT_BEGUN).insert(&row, memory);
}

/// Notes the plan's old row, and leaves it in `into` unless that is NULL. False if this statement has changed
/// the row already.
#[pg_guard]
unsafe extern "C-unwind" fn take_old_row(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    planned: *mut TupleTableSlot,
    into: *mut TupleTableSlot,
) -> bool {
    // SAFETY: these are the arguments of `update` or `delete`, whose plan holds its row until they return.
    let (writing, planned, memory) = unsafe { (writing(target), Tuple::new(planned), Memory::per_row(estate)) };
    let editor = writing.expect(NOT_BEGUN).editor();
    let Some(row) = editor.claim(&planned) else { return false };
    let into = if into.is_null() { editor.old_row.as_ptr() } else { into };
    // SAFETY: the junk column is a whole row of the table, and either slot has the table's columns.
    let row = unsafe { Tuple::unpack(row, into, memory) };
    editor.old.push(&row, memory, &mut editor.open.borrow_mut().edit.old);
    true
}

#[pg_guard]
unsafe extern "C-unwind" fn put_new_row(estate: *mut EState, target: *mut ResultRelInfo, slot: *mut TupleTableSlot) {
    // SAFETY: these are the arguments of `update`, whose slot holds the row until it returns.
    let (writing, row, memory) = unsafe { (writing(target), Tuple::new(slot), Memory::per_row(estate)) };
    let editor = writing.expect(NOT_BEGUN).editor();
    editor.new.push(&row, memory, &mut editor.open.borrow_mut().edit.new);
}

/// Like `insert`, this callback has no guard.
pub unsafe extern "C-unwind" fn update(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    planned: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    // SAFETY: these are the callback's arguments, and this frame has nothing to drop.
    unsafe {
        if !take_old_row(estate, target, planned, null_mut()) {
            return null_mut();
        }
        // PostgreSQL moves no row out of a foreign partition.
        if Ref::new(target).ri_RelationDesc().rd_rel().relispartition() {
            ExecPartitionCheck(target, slot, estate, true);
        }
        check_constraints(estate, target, slot);
        put_new_row(estate, target, slot);
    }
    slot
}

pub unsafe extern "C-unwind" fn delete(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    planned: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    // SAFETY: these are the callback's arguments.
    if unsafe { take_old_row(estate, target, planned, slot) } { slot } else { null_mut() }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn end(_estate: *mut EState, target: *mut ResultRelInfo) {
    // SAFETY: this is the callback's argument.
    if let Some(writing) = unsafe { writing(target) } {
        writing.end();
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn truncate(
    relations: *mut pg_sys::List,
    _behavior: pg_sys::DropBehavior::Type,
    _restarts_sequences: bool,
) {
    // So that the deletion takes the rows of a BEFORE trigger too.
    pg::next_command();
    // SAFETY: the list holds open relations. TRUNCATE has an active snapshot, which outlasts the callback.
    let (relations, snapshot) =
        unsafe { (List::<pg_sys::RelationData>::new(relations), Ref::new(pg_sys::GetActiveSnapshot())) };
    for relation in relations.iter() {
        delete_times(&Shape::load(relation.rd_id(), pg::current_user()), Timestamp::STORABLE, snapshot);
    }
}
