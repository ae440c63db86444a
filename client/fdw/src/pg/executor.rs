//! The executor's nodes: rows to read and to fill, expressions to evaluate, and EXPLAIN.

use super::node::{Exactly, fields};
use super::{Datum, Memory, Node, Ref, c_string, major, text};
use pgrx::pg_sys::{
    self, AttrNumber, CmdType, CommandId, CustomScan, CustomScanState, EState, ExplainState, ExprState,
    FormData_pg_attribute, Oid, ParamKind, TupleTableSlot,
};
use std::cell::Cell;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::{null, null_mut};

fields! {
    EState { es_snapshot: Ref<'a, pg_sys::SnapshotData>, es_output_cid: CommandId, es_opened_result_relations: super::List<'a, pg_sys::ResultRelInfo> }
    ExplainState { analyze: bool }
    CustomScanState { state in ss.ps: Ref<'a, EState>, plan in ss.ps: Ref<'a, CustomScan> }
    QueryDesc { operation: CmdType::Type, plannedstmt: Ref<'a, pg_sys::PlannedStmt>, estate: Ref<'a, EState> }
    RelationData { rd_id: Oid, rd_tableam: *const pg_sys::TableAmRoutine, rd_rel: Ref<'a, pg_sys::FormData_pg_class>, trigdesc: Option<Ref<'a, pg_sys::TriggerDesc>> }
    FormData_pg_class { relrewrite: Oid, reltuples: f32 }
    ResultRelInfo { ri_RelationDesc: Ref<'a, pg_sys::RelationData> }
    TriggerDesc { trig_insert_after_row: bool, trig_update_after_row: bool }
}

impl<'a> Ref<'a, EState> {
    pub fn query_memory(self) -> Memory<'a> {
        // SAFETY: the state itself is in this context.
        unsafe { Memory::new((*self.as_ptr()).es_query_cxt) }
    }

    /// Adds to the number of rows that the statement reports.
    pub fn count_processed(self, rows: u64) {
        // SAFETY: the state is valid.
        unsafe { (*self.as_ptr()).es_processed += rows };
    }

    /// The context lasts until the query ends.
    fn new_expression_context(self) -> *mut pg_sys::ExprContext {
        // SAFETY: the state is valid.
        unsafe { pg_sys::CreateExprContext(self.as_ptr()) }
    }
}

pub const CTID: AttrNumber = pg_sys::SelfItemPointerAttributeNumber as AttrNumber;

/// The arrays of a slot, each of `width` items.
#[derive(Clone, Copy)]
struct Columns {
    values: *mut pg_sys::Datum,
    nulls: *mut bool,
    attributes: *const FormData_pg_attribute,
    width: usize,
}

impl Columns {
    /// # Safety
    /// The slot must stay valid while the result is used.
    #[inline]
    unsafe fn of(slot: *mut TupleTableSlot) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let descriptor = (*slot).tts_tupleDescriptor;
            let (attributes, width) = (major::attributes(descriptor), (*descriptor).natts as usize);
            Self { values: (*slot).tts_values, nulls: (*slot).tts_isnull, attributes, width }
        }
    }

    /// Panics unless the slot has this column.
    #[inline]
    fn type_at(&self, index: usize) -> Oid {
        assert!(index < self.width, "a row lacks a column");
        // SAFETY: the index is within the descriptor.
        unsafe { (*self.attributes.add(index)).atttypid }
    }
}

/// A row to read, whose values last for `'a`.
pub struct Tuple<'a>(Columns, PhantomData<&'a ()>);

impl<'a> Tuple<'a> {
    /// # Safety
    /// The slot must hold a row, and keep it unchanged for `'a`.
    #[inline]
    pub unsafe fn new(slot: *mut TupleTableSlot) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let columns = Columns::of(slot);
            if ((*slot).tts_nvalid as usize) < columns.width {
                pg_sys::slot_getsomeattrs_int(slot, columns.width as i32);
            }
            Self(columns, PhantomData)
        }
    }

    /// `None` for NULL.
    #[inline]
    pub fn get(&self, index: usize) -> Option<Datum<'a>> {
        let oid = self.0.type_at(index);
        // SAFETY: `type_at` has checked the index, and `new` has made every value readable.
        unsafe { (!*self.0.nulls.add(index)).then(|| Datum::new(*self.0.values.add(index), oid)) }
    }
}

/// A row to fill with values that last for `'a`. Filling a scan's slot in place saves two calls into
/// PostgreSQL for each row. The slot is empty until [`Self::store`].
pub struct Row<'a> {
    slot: *mut TupleTableSlot,
    columns: Columns,
    memory: Memory<'a>,
    values: Exactly<'a>,
}

impl<'a> Row<'a> {
    /// Empties the slot, and makes all its columns NULL.
    ///
    /// # Safety
    /// The slot must be a scan's, and valid for `'a`. What lasts for `'a` must last while the row is read.
    #[inline]
    pub unsafe fn new(slot: *mut TupleTableSlot, memory: Memory<'a>) -> Self {
        // SAFETY: the caller's promise.
        let columns = unsafe {
            if u32::from((*slot).tts_flags) & pg_sys::TTS_FLAG_SHOULDFREE != 0 {
                pg_sys::ExecClearTuple(slot);
            }
            (*slot).tts_flags |= pg_sys::TTS_FLAG_EMPTY as u16;
            (*slot).tts_nvalid = 0;
            let columns = Columns::of(slot);
            columns.nulls.write_bytes(1, columns.width);
            columns
        };
        Self { slot, columns, memory, values: PhantomData }
    }

    /// Where to make the row's values.
    #[inline]
    pub fn memory(&self) -> Memory<'a> {
        self.memory
    }

    /// Sets a column once. `None` leaves it NULL.
    #[inline]
    pub fn set(&mut self, index: usize, datum: Option<Datum<'a>>) {
        let Some(datum) = datum else { return };
        assert!(datum.oid() == self.columns.type_at(index), "a datum is of another type than its column");
        // SAFETY: `type_at` has checked the index.
        unsafe { (*self.columns.nulls.add(index), *self.columns.values.add(index)) = (false, datum.raw()) };
    }

    /// `None` past its last column. A dropped column's type is invalid.
    pub fn type_at(&self, index: usize) -> Option<Oid> {
        (index < self.columns.width).then(|| self.columns.type_at(index))
    }

    /// Sets a column to the default that it was added with.
    pub fn set_missing(&mut self, index: usize) {
        let (oid, mut is_null) = (self.columns.type_at(index), true);
        // SAFETY: the descriptor has the column, and lasts as long as the slot.
        let raw = unsafe { pg_sys::getmissingattr((*self.slot).tts_tupleDescriptor, index as i32 + 1, &mut is_null) };
        // SAFETY: the value is of the column's type.
        self.set(index, (!is_null).then(|| unsafe { Datum::new(raw, oid) }));
    }

    #[inline]
    pub fn store(self) {
        // SAFETY: each column is NULL, or has been set to a value of its type.
        unsafe {
            (*self.slot).tts_flags &= !(pg_sys::TTS_FLAG_EMPTY as u16);
            (*self.slot).tts_nvalid = self.columns.width as i16;
        }
    }
}

/// Datums that a scan makes once and returns in many rows.
pub struct DatumCache<'q> {
    /// Only this cache allocates here, and it lends each datum for no longer than it is itself borrowed.
    memory: Memory<'q>,
    datums: Vec<Option<Datum<'q>>>,
}

impl<'q> DatumCache<'q> {
    pub fn new(estate: Ref<'q, EState>) -> Self {
        // SAFETY: the context is new, and lasts until the query ends. Only `clear` resets it.
        let memory = unsafe { Memory::new((*estate.new_expression_context()).ecxt_per_tuple_memory) };
        Self { memory, datums: Vec::new() }
    }

    pub fn push(&mut self, make: impl for<'m> FnOnce(Memory<'m>) -> Option<Datum<'m>>) {
        self.datums.push(make(self.memory));
    }

    #[inline]
    pub fn datums(&self) -> &[Option<Datum<'_>>] {
        &self.datums
    }

    pub fn clear(&mut self) {
        self.datums.clear();
        // SAFETY: no datum is lent while the cache is borrowed mutably.
        unsafe { pg_sys::MemoryContextReset(self.memory.as_ptr()) };
    }
}

struct Expression {
    state: *mut ExprState,
    oid: Oid,
    has_columns: bool,
    has_parameters: bool,
}

/// A running scan, with the expressions of its plan. Each is known by its index in `custom_exprs`.
pub struct ScanNode<'q> {
    node: Ref<'q, CustomScanState>,
    slot: *mut TupleTableSlot,
    expressions: Vec<Expression>,
    /// The expressions' parameters that may be the result of a subquery.
    subqueries: Vec<Expression>,
    scratch: *mut pg_sys::ExprContext,
    is_scratch_lent: Cell<bool>,
    conditions: *mut ExprState,
}

impl<'q> ScanNode<'q> {
    pub fn new(node: Ref<'q, CustomScanState>) -> Self {
        let prepare = |expression: Node<'q>| {
            let (mut has_columns, mut has_parameters) = (false, false);
            expression.walk(|part| {
                has_parameters |=
                    part.cast::<pg_sys::Param>().is_some_and(|param| param.paramkind() == ParamKind::PARAM_EXEC);
                has_columns |= part.cast::<pg_sys::Var>().is_some();
                true
            });
            // SAFETY: the expression is of this node's plan, and its state is in the query's memory.
            let init = || unsafe { pg_sys::ExecInitExpr(expression.as_ptr().cast(), node.as_ptr().cast()) };
            Expression {
                state: node.state().query_memory().run(init),
                oid: expression.result_type(),
                has_columns,
                has_parameters,
            }
        };
        let (mut expressions, mut subqueries) = (Vec::new(), Vec::new());
        for expression in node.plan().custom_exprs().iter() {
            expressions.push(prepare(expression));
            expression.walk(|part| {
                let parameter = part.cast::<pg_sys::Param>().filter(|param| param.paramkind() == ParamKind::PARAM_EXEC);
                subqueries.extend(parameter.map(|_| prepare(part)));
                true
            });
        }
        let scratch = node.state().new_expression_context();
        // SAFETY: the node and the new context are valid.
        let slot = unsafe {
            (*scratch).ecxt_scantuple = (*node.as_ptr()).ss.ss_ScanTupleSlot;
            (*scratch).ecxt_scantuple
        };
        Self { node, slot, expressions, subqueries, scratch, is_scratch_lent: Cell::new(false), conditions: null_mut() }
    }

    pub fn estate(&self) -> Ref<'q, EState> {
        self.node.state()
    }

    /// The types of the scan tuple's attributes.
    pub fn column_types(&self) -> Vec<Oid> {
        // SAFETY: the slot lasts as long as the node.
        let columns = unsafe { Columns::of(self.slot) };
        (0..columns.width).map(|index| columns.type_at(index)).collect()
    }

    #[inline]
    pub fn has_row(&self) -> bool {
        // SAFETY: the slot is this scan's.
        u32::from(unsafe { (*self.slot).tts_flags }) & pg_sys::TTS_FLAG_EMPTY == 0
    }

    pub fn set_place(&self, relation: Oid, number: u64) {
        // SAFETY: the slot is this scan's, and the handle ends here.
        unsafe { super::Slot::new(self.slot) }.set_place(relation, number);
    }

    /// Leaves the plan's conditions to [`Self::passes`].
    pub fn take_conditions(&mut self) {
        // SAFETY: the node is valid, and NULL stands for no condition.
        self.conditions = unsafe { std::mem::replace(&mut (*self.node.as_ptr()).ss.ps.qual, null_mut()) };
    }

    /// Whether the conditions that were taken hold for the scan's row, or for the one that is `checked_again`.
    pub fn passes(&self, checked_again: Option<Ref<'_, TupleTableSlot>>) -> bool {
        // SAFETY: the conditions are this node's, and either slot has a row of its table. A row that fails is not
        // read again, so its memory can go.
        self.conditions.is_null()
            || unsafe {
                let context = (*self.node.as_ptr()).ss.ps.ps_ExprContext;
                let memory = (*context).ecxt_per_tuple_memory;
                (*context).ecxt_scantuple = checked_again.map_or(self.slot, Ref::as_ptr);
                let holds =
                    Memory::new(memory).run(|| pg_sys::ExecEvalExpr(self.conditions, context, &mut false)).value() != 0;
                if !holds {
                    pg_sys::MemoryContextReset(memory);
                }
                holds
            }
    }

    pub fn clear_row(&self) {
        // SAFETY: the slot is this scan's, and the row is never stored.
        unsafe { Row::new(self.slot, self.estate().query_memory()) };
    }

    /// Frees what `work` pallocs, in the memory that it is given or in the current context.
    pub fn briefly<T>(&self, work: impl FnOnce(Memory<'_>) -> T) -> T {
        let is_nested = self.is_scratch_lent.replace(true);
        // SAFETY: the context lasts until the query ends, and is reset only below, by the outermost call.
        let memory = unsafe { Memory::new((*self.scratch).ecxt_per_tuple_memory) };
        let result = memory.run(|| work(memory));
        if !is_nested {
            // SAFETY: the result's type cannot name the handle's lifetime, so nothing points into the context.
            unsafe { pg_sys::MemoryContextReset(memory.as_ptr()) };
            self.is_scratch_lent.set(false);
        }
        result
    }

    /// Whether an expression may have another value after a rescan.
    pub fn varies(&self, expression: usize) -> bool {
        self.expressions[expression].has_parameters
    }

    pub fn type_of(&self, expression: usize) -> Oid {
        self.expressions[expression].oid
    }

    /// # Safety
    /// If the expression has columns, the slot must hold a row, and keep it for `'m`.
    unsafe fn run<'m>(&'m self, expression: &Expression, memory: Memory<'m>) -> Option<Datum<'m>> {
        let mut is_null = false;
        // SAFETY: the result is in `memory`, or is a constant or a parameter. A parameter changes only between
        // the node's callbacks, when `self` is not borrowed.
        unsafe {
            let raw = memory.run(|| pg_sys::ExecEvalExpr(expression.state, self.scratch, &mut is_null));
            (!is_null).then(|| Datum::new(raw, expression.oid))
        }
    }

    /// The value of an expression that has no columns. `None` for NULL.
    pub fn evaluate<'m>(&'m self, expression: usize, memory: Memory<'m>) -> Option<Datum<'m>> {
        let expression = &self.expressions[expression];
        assert!(!expression.has_columns, "an expression needs a row");
        // SAFETY: the expression has no columns.
        unsafe { self.run(expression, memory) }
    }

    /// Like [`Self::evaluate`], with this timestamp for the stand-in that [`Node::replace_time`] made.
    pub fn evaluate_at<'m>(&'m self, expression: usize, time: u64, memory: Memory<'m>) -> Option<Datum<'m>> {
        // SAFETY: the context is valid, and a stand-in is always of a type that is passed by value.
        unsafe { ((*self.scratch).caseValue_datum, (*self.scratch).caseValue_isNull) = (time.into(), false) };
        self.evaluate(expression, memory)
    }

    /// Runs the subqueries now, which would otherwise run at their first use.
    pub fn run_subqueries(&self) {
        for subquery in &self.subqueries {
            // SAFETY: a parameter has no columns.
            self.briefly(|memory| _ = unsafe { self.run(subquery, memory) });
        }
    }

    /// Whether all `conditions` are true of the row that `fill` makes. This leaves the slot empty.
    pub fn holds(&self, conditions: &[usize], fill: impl FnOnce(&mut Row<'_>)) -> bool {
        self.briefly(|memory| {
            // SAFETY: the slot is this scan's, and is emptied before `memory` is reset.
            let mut row = unsafe { Row::new(self.slot, memory) };
            fill(&mut row);
            row.store();
            // SAFETY: the slot holds the row.
            let value = |&condition: &usize| unsafe { self.run(&self.expressions[condition], memory) };
            let holds = conditions.iter().map(value).all(|value| value.is_some_and(|value| value.word() as u8 != 0));
            self.clear_row();
            holds
        })
    }
}

impl<'a> Ref<'a, ExplainState> {
    /// An expression of `plan` as SQL.
    pub fn deparse(self, memory: Memory<'a>, plan: Ref<'a, CustomScan>, expression: Node<'a>) -> String {
        // Naming a parameter of an outer node takes the plan's ancestors, which are not kept here.
        let expression = expression.copy(memory);
        expression.walk(|node| {
            if let Some(parameter) = node.cast::<pg_sys::Param>() {
                // SAFETY: the node is valid, and is a part of the copy.
                unsafe { (*parameter.as_ptr()).paramkind = ParamKind::PARAM_EXTERN };
            }
            true
        });
        // SAFETY: the state and the nodes are valid, and the result is a string.
        unsafe {
            let scope =
                pg_sys::set_deparse_context_plan((*self.as_ptr()).deparse_cxt, plan.as_ptr().cast(), null_mut());
            text(pg_sys::deparse_expression(expression.as_ptr(), scope, false, false))
        }
    }

    pub fn say(self, label: &CStr, value: &str) {
        let value = c_string(value);
        // SAFETY: the state is valid, and both strings end in a NUL.
        unsafe { pg_sys::ExplainPropertyText(label.as_ptr(), value.as_ptr(), self.as_ptr()) };
    }

    pub fn say_count(self, label: &CStr, count: u64) {
        // SAFETY: the state is valid, the label ends in a NUL, and the unit may be NULL.
        unsafe { pg_sys::ExplainPropertyUInteger(label.as_ptr(), null(), count, self.as_ptr()) };
    }
}
