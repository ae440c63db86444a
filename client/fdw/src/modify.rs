//! UPDATE, DELETE and TRUNCATE: each notes its outcome in the transaction's spool.
//!
//! A statement that goes row by row gathers the old rows and the new, and the library rewrites their
//! windows when it ends. Rows have no address, so an old row is known by its values. Only within the
//! statement does it have a number, as its `ctid`, which tells an equal row from a second match in a join.

use crate::error::{self, OrRaise, report};
use crate::insert::{self, Sources, Writing};
use crate::shape::Shape;
use crate::transaction::{self, Pending};
use crate::{origin, pg, snapshots};
use pgrx::pg_sys::{
    AttrNumber, CommandId, Datum, EState, ItemPointerData, ModifyTableState, ResultRelInfo, SubTransactionId,
    TupleTableSlot,
};
use pgrx::prelude::*;
use std::cell::RefCell;
use std::ffi::CStr;
use std::rc::Rc;
use timecrypt::{Column, Deletion, Edit, ErrorKind, Mark, Selection, Snapshot};

const NUMBER: &CStr = c"ctid";
const OLD_ROW: &CStr = c"wholerow";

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

/// The rows that a running statement has changed, and that are not in the spool yet.
pub struct OpenEdit {
    pub command: CommandId,
    pub subtransaction: SubTransactionId,
    shape: Shape,
    snapshot: Rc<Snapshot>,
    edit: Edit,
    /// Stays set if applying it fails, since a trigger might catch that error.
    is_broken: bool,
}

impl OpenEdit {
    fn check(&self) {
        if self.is_broken {
            report(error::NOT_IN_PREREQUISITE_STATE, "an earlier error has left this statement's change incomplete")
                .raise();
        }
    }

    pub fn apply(&mut self, pending: &mut Pending) {
        self.check();
        if self.edit.old.rows() == 0 {
            return;
        }
        let Shape { attributes, table, remote, .. } = &self.shape;
        let shown = |column: &Column, text: &str| {
            attributes.iter().find(|attribute| attribute.column.name == column.name)?.codec.reprinted(text)
        };
        pending.enter(self.command, self.subtransaction);
        self.is_broken = true;
        match self.edit.apply_as_shown(&self.snapshot, table, &mut pending.spool, &shown) {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                report(error::CHANGED_TWICE, format!("a row of \"{}\" is changed twice in one statement", table.name()))
                    .hint("Make sure that its WITH queries, triggers and functions change different rows.")
                    .raise()
            }
            Err(error) if error.kind() == ErrorKind::Usage => {
                Err(error.with_hint("Drop the foreign table, and make it again with IMPORT FOREIGN SCHEMA.")).or_raise()
            }
            applied => remote.check(applied),
        }
        self.is_broken = false;
    }
}

/// One UPDATE or DELETE of one table.
pub struct Editor {
    open: Rc<RefCell<OpenEdit>>,
    old: Sources,
    new: Sources,
    /// Where the plan's rows have the number and the old row.
    junk: [AttrNumber; 2],
    old_row: *mut TupleTableSlot,
    /// A bit for each row of the scan.
    is_changed: Vec<u64>,
}

impl Editor {
    pub unsafe fn new(state: &ModifyTableState, target: &ResultRelInfo, shape: Shape, pending: &mut Pending) -> Self {
        let (estate, mut edit) = (state.ps.state, Edit::new(&[]).or_raise());
        let (old, new) = (Sources::new(&shape, &mut edit.old), Sources::new(&shape, &mut edit.new));
        let open = Rc::new(RefCell::new(OpenEdit {
            command: pg_sys::GetCurrentCommandId(true),
            subtransaction: pg::subtransaction(),
            snapshot: snapshots::of(&shape.remote, (*estate).es_snapshot),
            shape,
            edit,
            is_broken: false,
        }));
        pending.edits.push(open.clone());
        let targets = (*(*state.ps.lefttree).plan).targetlist;
        let junk = [NUMBER, OLD_ROW].map(|name| pg_sys::ExecFindJunkAttributeInTlist(targets, name.as_ptr()));
        assert!(!junk.contains(&0), "the plan lacks the old row");
        let descriptor = (*target.ri_RelationDesc).rd_att;
        let old_row = pg_sys::ExecInitExtraTupleSlot(estate, descriptor, &raw const pg_sys::TTSOpsVirtual);
        Self { open, old, new, junk, old_row, is_changed: Vec::new() }
    }

    /// The old row, unless this statement has changed it already. `planned` must be a row of its plan.
    unsafe fn claim(&mut self, planned: *mut TupleTableSlot) -> Option<Datum> {
        pg::deform(planned);
        let [pointer, row] = self.junk.map(|number| *(*planned).tts_values.add(number as usize - 1));
        let number = row_number(pointer.cast_mut_ptr::<ItemPointerData>().read_unaligned());
        let (word, bit) = (number / 64, 1 << (number % 64));
        if self.is_changed.len() <= word {
            self.is_changed.resize(word + 1, 0);
        }
        let is_first = self.is_changed[word] & bit == 0;
        self.is_changed[word] |= bit;
        is_first.then_some(row)
    }
}

/// `begin_modify` must have run for `target`, and no other reference to its state be in use.
unsafe fn editor<'a>(target: *mut ResultRelInfo) -> &'a mut Editor {
    let writing = &mut *(*target).ri_FdwState.cast::<Writing>();
    writing.editor.as_mut().unwrap_or_else(|| unreachable!("an UPDATE or DELETE has an editor"))
}

#[pg_guard]
pub unsafe extern "C-unwind" fn add_targets(
    root: *mut pg_sys::PlannerInfo,
    index: pg_sys::Index,
    _entry: *mut pg_sys::RangeTblEntry,
    _relation: pg_sys::Relation,
) {
    let (query, pointer) = (&*(*root).parse, pg_sys::SelfItemPointerAttributeNumber as AttrNumber);
    // `WHERE ctid IN (SELECT ctid …)` would change other rows than it means to.
    pg::walk(query.jointree.cast(), &mut |node| {
        if pg::node::<pg_sys::Var>(node).is_some_and(|var| (var.varno, var.varattno) == (query.resultRelation, pointer))
        {
            report(error::NOT_SUPPORTED, "rows of an encrypted table cannot be chosen by ctid")
                .hint("Choose them by their time, tags and fields.")
                .raise();
        }
        true
    });
    let add = |number: AttrNumber, oid: pg_sys::Oid, name: &CStr| {
        let var = pg_sys::makeVar(index as _, number, oid, -1, pg_sys::Oid::INVALID, 0);
        pg_sys::add_row_identity_var(root, var, index, name.as_ptr());
    };
    add(pointer, pg_sys::TIDOID, NUMBER);
    // PostgreSQL does this itself for an UPDATE.
    if query.commandType == pg_sys::CmdType::CMD_DELETE {
        add(0, pg_sys::RECORDOID, OLD_ROW);
    }
}

/// Notes the plan's old row, and leaves it in `into`. False if this statement has changed it already.
#[pg_guard]
unsafe extern "C-unwind" fn take_old_row(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    planned: *mut TupleTableSlot,
    into: *mut TupleTableSlot,
) -> bool {
    let editor = editor(target);
    let Some(row) = editor.claim(planned) else { return false };
    let into = if into.is_null() { editor.old_row } else { into };
    pg::per_row(estate, || {
        pg_sys::ExecStoreHeapTupleDatum(row, into);
        editor.old.push(into, &mut editor.open.borrow_mut().edit.old);
    });
    true
}

#[pg_guard]
unsafe extern "C-unwind" fn put_new_row(estate: *mut EState, target: *mut ResultRelInfo, slot: *mut TupleTableSlot) {
    let editor = editor(target);
    pg::per_row(estate, || editor.new.push(slot, &mut editor.open.borrow_mut().edit.new));
}

/// Like `insert`, it has no guard.
pub unsafe extern "C-unwind" fn update(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    planned: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    if !take_old_row(estate, target, planned, std::ptr::null_mut()) {
        return std::ptr::null_mut();
    }
    // PostgreSQL moves no row out of a foreign partition.
    if (*(*(*target).ri_RelationDesc).rd_rel).relispartition {
        ExecPartitionCheck(target, slot, estate, true);
    }
    insert::check_constraints(estate, target, slot);
    put_new_row(estate, target, slot);
    slot
}

unsafe extern "C-unwind" {
    fn ExecPartitionCheck(
        target: *mut ResultRelInfo,
        slot: *mut TupleTableSlot,
        estate: *mut EState,
        fail: bool,
    ) -> bool;
}

pub unsafe extern "C-unwind" fn delete(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    planned: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    if take_old_row(estate, target, planned, slot) { slot } else { std::ptr::null_mut() }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn end(_estate: *mut EState, target: *mut ResultRelInfo) {
    let Some(writing) = (*target).ri_FdwState.cast::<Writing>().as_mut() else { return };
    if let Some(Editor { open, .. }) = writing.editor.take() {
        let mut pending = writing.pending.borrow_mut();
        pending.edits.retain(|other| !Rc::ptr_eq(other, &open));
        open.borrow_mut().apply(&mut pending);
    }
    writing.pending.borrow_mut().check_ahead(&writing.table);
}

/// Deletes a range of some streams as `command`, and gives the number of rows.
pub fn delete_range(shape: &Shape, deletion: Deletion, command: CommandId) -> u64 {
    origin::check_own(shape.relation, "delete rows of");
    let pending = transaction::start_writing(shape);
    let mut pending = pending.borrow_mut();
    if pending.visible_at(command) != Mark::END {
        report(error::CHANGED_TWICE, format!("a function in this DELETE has changed \"{}\"", shape.table.name()))
            .hint("Call it in a statement of its own.")
            .raise();
    }
    pending.enter(command, pg::subtransaction());
    shape.remote.check(deletion.apply(&mut pending.spool))
}

#[pg_guard]
pub unsafe extern "C-unwind" fn truncate(
    relations: *mut pg_sys::List,
    _behavior: pg_sys::DropBehavior::Type,
    _restarts_sequences: bool,
) {
    // So that it takes the rows of a BEFORE trigger too.
    pg_sys::CommandCounterIncrement();
    for relation in pg::items::<pg_sys::RelationData>(relations) {
        let shape = Shape::load((*relation).rd_id, pg::current_user());
        let (pending, snapshot) =
            (transaction::start_writing(&shape), snapshots::of(&shape.remote, pg_sys::GetActiveSnapshot()));
        let deletion =
            snapshot.deletion(&shape.table, &Selection::all().with_pending(&pending.borrow().spool, Mark::END));
        delete_range(&shape, shape.remote.check(deletion), pg_sys::GetCurrentCommandId(true));
    }
}
