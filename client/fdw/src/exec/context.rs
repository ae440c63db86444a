//! What both kinds of scan need when they start: parameters, the range, the streams and a snapshot.

use super::presence;
use super::slot::Slot;
use crate::callback::Callback;
use crate::error::{self, report};
use crate::plan::recipe::{Comparison, Operator, Recipe};
use crate::shape::Shape;
use crate::types::{Codec, time_datum};
use crate::{pg, snapshots, transaction};
use pgrx::pg_sys::{self, Datum, ExprState, ForeignScanState, Oid};
use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use timecrypt::{Note, Query, Role, Selection, Snapshot, Stream, Timestamp, Value};

const MINUTE: i64 = 60_000_000;
/// How far a change of the clocks can put times out of order.
const CLOCK_CHANGE: i64 = 240 * MINUTE;

pub struct Context {
    pub recipe: Recipe,
    pub shape: Shape,
    pub slot: Slot,
    node: *mut ForeignScanState,
    expressions: Vec<*mut ExprState>,
    /// Those of their parameters that may be the result of a subquery.
    subqueries: Vec<*mut ExprState>,
    /// For the plan's own expressions. It is reset after each use.
    scratch: *mut pg_sys::ExprContext,
    snapshot: Rc<Snapshot>,
    told: RefCell<Vec<Note>>,
}

impl Context {
    /// `recipe` must be that of the node's plan, and this must not outlive the node.
    pub unsafe fn new(node: *mut ForeignScanState, recipe: Recipe) -> Self {
        let (state, plan) = (&raw mut (*node).ss.ps, (*node).ss.ps.plan.cast::<pg_sys::ForeignScan>());
        let shape = Shape::load(recipe.relation, recipe.user.unwrap_or_else(pg::current_user));
        let (slot, scratch) = (Slot((*node).ss.ss_ScanTupleSlot), pg_sys::CreateExprContext((*state).state));
        (*scratch).ecxt_scantuple = slot.0;
        let expressions = pg::items(pg_sys::ExecInitExprList((*plan).fdw_exprs, state));
        let mut subqueries = Vec::new();
        pg::walk((*plan).fdw_exprs.cast(), &mut |node| {
            if pg::node::<pg_sys::Param>(node).is_some_and(|param| param.paramkind == pg_sys::ParamKind::PARAM_EXEC) {
                subqueries.push(pg_sys::ExecInitExpr(node.cast(), state));
            }
            true
        });
        let snapshot = snapshots::of(&shape.remote, (*(*state).state).es_snapshot);
        if snapshots::is_of_cursor() && !snapshot.has_begun() {
            shape.remote.check(snapshot.refresh(&shape.table));
        }
        Self { snapshot, recipe, shape, slot, node, expressions, subqueries, scratch, told: RefCell::default() }
    }

    /// Sends each note as a notice, once however often the scan is repeated.
    pub fn tell(&self, notes: &[Note]) {
        for note in notes {
            if !self.told.borrow().contains(note) {
                self.told.borrow_mut().push(note.clone());
                pgrx::notice!("{}: {note}", self.shape.table.name());
            }
        }
    }

    pub unsafe fn type_of(&self, expression: usize) -> Oid {
        pg_sys::exprType((*self.expressions[expression]).expr.cast())
    }

    /// The result lives in the current memory context. `None` for NULL.
    pub unsafe fn evaluate(&self, expression: usize) -> Option<Datum> {
        let mut is_null = false;
        let datum = pg_sys::ExecEvalExpr(self.expressions[expression], self.scratch, &mut is_null);
        (!is_null).then_some(datum)
    }

    /// Evaluates an expression in which a `CaseTestExpr` stands for the time.
    pub unsafe fn evaluate_at(&self, expression: usize, time: Timestamp) -> Option<Datum> {
        ((*self.scratch).caseValue_datum, (*self.scratch).caseValue_isNull) = (time_datum(time), false);
        self.evaluate(expression)
    }

    /// Frees what `work` pallocs. Its result must not point there.
    pub unsafe fn briefly<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = pg_sys::MemoryContextSwitchTo((*self.scratch).ecxt_per_tuple_memory);
        let result = work();
        pg_sys::MemoryContextSwitchTo(outer);
        pg_sys::MemoryContextReset((*self.scratch).ecxt_per_tuple_memory);
        result
    }

    /// The times that satisfy a bound. It asks PostgreSQL's own comparison, by bisection, so every
    /// pairing of types means what it means there.
    unsafe fn times(&self, bound: &Comparison, must_be_exact: bool) -> Range<i64> {
        let all = Timestamp::STORABLE.start.micros()..Timestamp::STORABLE.end.micros();
        let Some(value) = self.evaluate(bound.expression) else { return all.start..all.start };
        let mut function = pg_sys::FmgrInfo::default();
        pg_sys::fmgr_info(bound.function, &mut function);
        let mut compare = |time: i64| {
            let time = Timestamp::from_micros(time);
            let left = bound.bucket.map_or(Some(time_datum(time)), |bucket| self.evaluate_at(bucket, time));
            left.map_or(Ordering::Greater, |left| {
                (pg_sys::FunctionCall2Coll(&mut function, Oid::INVALID, left, value).value() as i32).cmp(&0)
            })
        };
        let mut first = |least: Ordering| {
            let (mut low, mut high) = (all.start, all.end);
            while low < high {
                let middle = low + (high - low) / 2;
                if compare(middle) >= least { high = middle } else { low = middle + 1 }
            }
            // Clock times in an hour that the zone skips compare like those of the hour after it.
            let nearby = (1..=8).filter(|_| bound.is_zoned).map(|quarters| quarters * 15 * MINUTE);
            let is_sharp =
                nearby.into_iter().all(|step| compare(low + step - 1) >= least && compare(low - step) < least);
            (low, is_sharp || low == all.start || low == all.end)
        };
        let start = match bound.operator {
            Operator::Less | Operator::LessOrEqual => (all.start, true),
            Operator::Equal | Operator::GreaterOrEqual => first(Ordering::Equal),
            Operator::Greater => first(Ordering::Greater),
        };
        let end = match bound.operator {
            Operator::Greater | Operator::GreaterOrEqual => (all.end, true),
            Operator::Equal | Operator::LessOrEqual => first(Ordering::Greater),
            Operator::Less => first(Ordering::Equal),
        };
        // A bucket can step back for any length of time, which no probe would be sure to find.
        if start.1 && end.1 && !(bound.is_zoned && bound.bucket.is_some()) {
            return start.0..end.0;
        } else if must_be_exact && bound.bucket.is_none() {
            report(error::NOT_SUPPORTED, "a bound on a timestamp column lies in the hour after the clocks go forward")
                .detail("There the session's time zone does not keep timestamps in order.")
                .hint("Cast the bound to timestamp, or set the time zone to UTC.")
                .raise();
        }
        start.0 - CLOCK_CHANGE..end.0 + CLOCK_CHANGE
    }

    /// Calls `read` with what the plan selects now. `tags` says where in the slot each tag goes that
    /// the filters use. Unless it `must_be_exact`, the range may be wider than a zoned bound.
    /// Those places must be within the slot, and have the tags' types.
    pub unsafe fn select<T>(
        &self,
        tags: &[(usize, pg_sys::AttrNumber)],
        must_be_exact: bool,
        read: impl FnOnce(&Snapshot, Selection<'_>) -> timecrypt::Result<T>,
    ) -> T {
        // A subquery runs at its first use. Within a filter, it would wait for the snapshot that this read holds.
        for &subquery in &self.subqueries {
            self.briefly(|| pg_sys::ExecEvalExpr(subquery, self.scratch, &mut false));
        }
        let tags: Vec<(usize, &str, Codec)> = tags
            .iter()
            .map(|&(index, number)| {
                let attribute = self.shape.planned(number, &[Role::Tag]);
                (index, attribute.column.name.as_str(), attribute.codec)
            })
            .collect();
        let hold = |filters: &[usize], values: &mut dyn Iterator<Item = &Value<'_>>| {
            self.briefly(|| {
                tags.iter()
                    .zip(values)
                    .for_each(|((index, _, codec), value)| self.slot.set(*index, codec.datum(value)));
                self.slot.store();
                filters.iter().all(|&filter| self.evaluate(filter).is_some_and(|holds| holds.value() as u8 != 0))
            })
        };
        let hold_for =
            |filters: &[usize], stream: &Stream| hold(filters, &mut tags.iter().map(|(_, name, _)| stream.tag(name)));
        let Recipe { tag_filters, fallible, .. } = &self.recipe;
        // A second query would show the store what an oblivious one is about.
        if fallible.is_empty() || self.shape.remote.client.is_oblivious() {
            return self.read(&|stream| hold_for(tag_filters, stream), Some(must_be_exact), read);
        }

        // A stream stays listed when its rows are gone, and a plaintext table would not try a condition on it.
        let infallible: Vec<_> = tag_filters.iter().copied().filter(|filter| !fallible.contains(filter)).collect();
        let (probes, bounds) = (presence::probes(&self.shape), self.shape.table.decayed().is_empty().then_some(false));
        let present = self.read(&|stream| hold_for(&infallible, stream), bounds, |snapshot, selection| {
            let query = tags.iter().fold(Query::new(selection), |query, (_, name, _)| query.by(name));
            presence::ask(&probes, &query, |query| snapshot.query(&self.shape.table, query))
        });
        let groups = present.rows.into_iter().map(|row| row.tags);
        let passed: BTreeSet<_> = groups.filter(|values| hold(fallible, &mut values.iter())).collect();
        let values = |stream: &Stream| -> Vec<_> { tags.iter().map(|(_, name, _)| stream.tag(name).clone()).collect() };
        self.read(&|stream| passed.contains(&values(stream)), Some(must_be_exact), read)
    }

    /// Calls `read` with the streams that pass `filter`. `bounds` says whether the range must be
    /// exact, and without them it is all time.
    unsafe fn read<T>(
        &self,
        filter: &dyn Fn(&Stream) -> bool,
        bounds: Option<bool>,
        read: impl FnOnce(&Snapshot, Selection<'_>) -> timecrypt::Result<T>,
    ) -> T {
        let filter = Callback(|stream: &Stream| filter(stream));
        let filter = |stream: &Stream| filter.call(stream);
        let mut selection = super::age::limit(Selection::all()).whole().with_drafts(&self.shape.drafts);
        if !self.recipe.tag_filters.is_empty() {
            selection = selection.streams(&filter);
        }
        for listed in &self.recipe.listed {
            let tag = &self.shape.planned(listed.tag, &[Role::Tag]).column;
            selection = selection.tag(&tag.name, self.briefly(|| super::tags::values(self, listed, tag.kind)));
        }
        for (bound, must_be_exact) in self.recipe.bounds.iter().filter_map(|bound| Some((bound, bounds?))) {
            let times = self.briefly(|| self.times(bound, must_be_exact));
            selection = selection.from(Timestamp::from_micros(times.start)).to(Timestamp::from_micros(times.end));
        }
        let command = (*(*(*self.node).ss.ps.state).es_snapshot).curcid;
        let pending = transaction::pending(self.shape.relation, &self.shape.remote);
        pending.iter().for_each(|pending| transaction::catch_up(pending, command));
        let pending = pending.as_ref().map(|pending| pending.borrow());
        if let Some(pending) = &pending {
            selection = selection.with_pending(&pending.spool, pending.visible_at(command));
        }
        self.slot.clear();
        self.slot.set_all_null();
        let result = read(&self.snapshot, selection);
        self.slot.clear();
        self.slot.set_all_null();
        self.shape.remote.check(result)
    }

    /// Deletes what the plan selects.
    pub unsafe fn delete(&self, is_counted: bool) {
        let tags: Vec<_> = self.recipe.filter_tags.iter().map(|&number| (number as usize - 1, number)).collect();
        let deletion = self.select(&tags, true, |snapshot, selection| snapshot.deletion(&self.shape.table, &selection));
        let estate = (*self.node).ss.ps.state;
        let rows = crate::modify::delete_range(&self.shape, deletion, (*estate).es_output_cid);
        (*estate).es_processed += if is_counted { rows } else { 0 };
    }
}
