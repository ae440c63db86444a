//! The executor's callbacks for a scan, and what EXPLAIN says of one.
//!
//! A scan starts at its first row and again after each rescan. That is when parameters, `now()`
//! and the time zone are evaluated, and when streams are chosen.

mod context;
mod groups;
mod kept;
mod rows;

use crate::error;
use crate::pg::{self, DatumCache, Memory, Methods, Node, Ref, Row};
use crate::recipe::{Comparison, Numbered, Output, Recipe, Rows, Top, Work};
use context::Context;
use groups::Groups;
use kept::{Kept, KeptScan};
use pgrx::pg_sys::{AttrNumber, CustomScan, CustomScanState, ExplainState, TupleTableSlot};
use pgrx::prelude::*;
use pgrx::spi::quote_identifier;
use rows::RowScan;
use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ffi::CStr;
use timecrypt::{ReadCounts, Role};

enum Running {
    Rows(Box<RowScan>),
    Kept(KeptScan),
    Groups(Groups),
    Deleted,
}

struct Execution<'q> {
    context: Context<'q>,
    running: Option<Running>,
    /// The datums of the tags that `running` has returned.
    tags: DatumCache<'q>,
    /// What the runs before this one read.
    read: ReadCounts,
    /// Looked into once the scan has been repeated.
    kept: OnceCell<Option<Kept>>,
}

impl<'q> Execution<'q> {
    fn new(node: Ref<'q, CustomScanState>) -> Self {
        let mut context = Context::new(node);
        if !matches!(context.recipe.work, Work::Scan { numbered: Numbered::No, .. } | Work::Aggregate { .. }) {
            context.node.take_conditions();
        }
        Self {
            context,
            running: None,
            tags: DatumCache::new(node.state()),
            read: ReadCounts::default(),
            kept: OnceCell::new(),
        }
    }

    #[cold]
    fn start(&self, work: &Work) -> Running {
        let shape = &self.context.shape;
        let are_tags = |columns: &[AttrNumber]| {
            !columns.is_empty() && columns.iter().all(|&column| shape.role(column) == Some(Role::Tag))
        };
        match work {
            // The query can use only which tags occur, and statistics show that too.
            Work::Scan { columns, rows: Rows::Latest, .. } if are_tags(columns) && shape.lacks_points() => {
                let width = self.context.node.column_types().len() as AttrNumber;
                let output =
                    |column| if columns.contains(&column) { Output::Tag(column) } else { Output::Spare(column) };
                Running::Groups(Groups::start(&self.context, &(1..=width).map(output).collect::<Vec<_>>(), None, None))
            }
            Work::Scan { columns, numbered, rows, prefilters, top, .. } => {
                Running::Rows(Box::new(RowScan::start(&self.context, (columns, *numbered), *rows, (prefilters, *top))))
            }
            Work::Aggregate { outputs, required, latest } => {
                Running::Groups(Groups::start(&self.context, outputs, required.as_ref(), *latest))
            }
            // Its rows are read anyway, and can be locked.
            Work::Delete { scan, .. } if self.context.is_narrow() => self.start(scan),
            Work::Delete { is_counted, .. } => {
                self.context.delete(*is_counted);
                Running::Deleted
            }
        }
    }

    /// Kept out of the code that runs for each row.
    #[cold]
    fn run(&mut self) {
        self.running =
            Some(error::keeping_code(|| self.look_up().unwrap_or_else(|| self.start(&self.context.recipe.work))));
    }

    fn look_up(&mut self) -> Option<Running> {
        let Work::Scan { rows, .. } = self.context.recipe.work else { return None };
        self.kept.get_mut()?.as_mut()?.look_up(&self.context, rows).map(Running::Kept)
    }

    #[inline]
    fn next<'r>(&'r mut self, output: Row<'r>) {
        if self.running.is_none() {
            self.run();
        }
        match &mut self.running {
            Some(Running::Rows(rows)) => rows.next(&self.context, &mut self.tags, output),
            Some(Running::Kept(rows)) => rows.next(output),
            Some(Running::Groups(groups)) => groups.next(&self.context, output),
            Some(Running::Deleted) | None => {}
        }
    }

    /// Says whether the row that has just been made is to be returned, or the scan has ended.
    #[inline]
    fn accept(&mut self) -> bool {
        let node = &self.context.node;
        if !node.has_row() {
            return true;
        } else if !node.passes(None) {
            return false;
        }
        let number = if let Some(Running::Rows(rows)) = &mut self.running { rows.number(&self.context) } else { 0 };
        node.set_place(self.context.shape.relation, number);
        true
    }

    fn rewind(&mut self) {
        if let Work::Scan {
            columns, numbered: Numbered::No, rows: Rows::All | Rows::Ascending | Rows::Descending, ..
        } = &self.context.recipe.work
            && self.running.is_some()
        {
            self.kept.get_or_init(|| Kept::new(&self.context, columns));
        }
        (self.read, self.running) = (self.read(), None);
        self.context.node.clear_row();
        self.tags.clear();
    }

    fn read(&self) -> ReadCounts {
        let mut read = self.read;
        match &self.running {
            Some(Running::Rows(rows)) => read += rows.scan.read(),
            Some(Running::Groups(groups)) => read += groups.read,
            Some(Running::Kept(_) | Running::Deleted) | None => {}
        }
        read
    }
}

/// What EXPLAIN says of a scan's plan.
fn explain_plan<'a>(plan: Ref<'a, CustomScan>, state: Ref<'a, ExplainState>, memory: Memory<'a>) {
    let (recipe, expressions) = (Recipe::from_list(plan.custom_private()), plan.custom_exprs().to_vec());
    let show = |expression: Node<'a>| state.deparse(memory, plan, expression);
    let name = |column: AttrNumber| quote_identifier(pg::column_name(recipe.relation, column));
    let comparison = |c: &Comparison| {
        let left = if c.bucket.is_some() { format!("bucket of {}", name(c.column)) } else { name(c.column) };
        format!("({left} {} {})", c.operator.symbol(), show(expressions[c.expression]))
    };
    let say = |label: &CStr, parts: Vec<String>, between: &str| {
        if !parts.is_empty() {
            state.say(label, &parts.join(between));
        }
    };

    match &recipe.work {
        Work::Scan { columns, rows, prefilters, top, refusal, .. } => {
            let rows = match rows {
                Rows::All => "rows",
                Rows::Ascending => "rows by time",
                Rows::Descending => "rows by time, latest first",
                Rows::Latest => "the latest rows of each stream",
                Rows::Earliest => "the earliest rows of each stream",
            };
            say(c"Reads", vec![rows.into()], "");
            say(c"Columns", columns.iter().map(|&column| name(column)).collect(), ", ");
            say(c"Early Filter", prefilters.iter().map(comparison).collect(), " AND ");
            let end = |top: &Top| {
                format!("{} {} of {}", if top.is_highest { "highest" } else { "lowest" }, top.count, name(top.field))
            };
            say(c"Top Rows", top.iter().map(end).collect(), "");
            say(c"Aggregate Not Pushed Down", refusal.iter().cloned().collect(), "");
        }
        Work::Delete { .. } => say(c"Deletes", vec!["a range".into()], ""),
        Work::Aggregate { outputs, required, latest } => {
            let targets = plan.custom_scan_tlist().to_vec();
            let shown = |is_wanted: fn(&Output) -> bool| {
                outputs
                    .iter()
                    .zip(&targets)
                    .filter(|(output, _)| is_wanted(output))
                    .map(|(_, target)| show(target.expr()))
                    .collect()
            };
            say(c"Reads", vec![format!("statistics of {}", pg::relation_name(recipe.relation))], "");
            say(
                c"Pushed Aggregates",
                shown(|output| matches!(output, Output::Statistic(_) | Output::Summary(..) | Output::Histogram { .. })),
                ", ",
            );
            say(c"Pushed Groups", shown(|output| matches!(output, Output::Bucket(_) | Output::Tag(_))), ", ");
            say(c"Latest Buckets", latest.iter().map(usize::to_string).collect(), "");
            let measures = outputs
                .iter()
                .filter_map(|output| if let Output::Statistic(measure) = output { Some(measure) } else { None });
            let conditions: BTreeSet<_> =
                measures.chain(required).filter_map(|measure| measure.condition.clone()).collect();
            say(c"Pushed Filters", conditions.into_iter().collect(), "; ");
        }
    }
    say(c"Time Range", recipe.bounds.iter().map(comparison).collect(), " AND ");
    say(c"Streams", recipe.tag_filters.iter().map(|&filter| show(expressions[filter])).collect(), " AND ");
}

/// What EXPLAIN ANALYZE adds.
fn explain_counts(read: ReadCounts, state: Ref<'_, ExplainState>) {
    let counts = [
        (c"Round Trips", read.requests),
        (c"Rollups Read", read.rollups),
        (c"Digests Read", read.digests),
        (c"Summaries Read", read.summaries),
        (c"Extremes Read", read.extremes),
        (c"Chunks Read", read.chunks),
        (c"Bytes Received", read.bytes),
    ];
    for (label, count) in counts {
        state.say_count(label, count);
    }
    if let Some(time) = read.as_of {
        state.say(c"As Of", &time.to_string());
    }
}

pub const NAME: &CStr = c"Encrypted";

pub static METHODS: Methods<pg_sys::CustomScanMethods> =
    Methods(pg_sys::CustomScanMethods { CustomName: NAME.as_ptr(), CreateCustomScanState: Some(create) });

static CALLBACKS: Methods<pg_sys::CustomExecMethods> = Methods(pg_sys::CustomExecMethods {
    CustomName: NAME.as_ptr(),
    BeginCustomScan: Some(begin),
    ExecCustomScan: Some(execute),
    EndCustomScan: Some(end),
    ReScanCustomScan: Some(rescan),
    ExplainCustomScan: Some(explain),
    // SAFETY: all zeros is a table without callbacks.
    ..unsafe { std::mem::zeroed() }
});

#[repr(C)]
struct State {
    node: CustomScanState,
    /// An `Option<Execution>`, or NULL for EXPLAIN alone.
    execution: *mut std::ffi::c_void,
}

/// Call once, while the library is preloaded.
pub fn register() {
    context::register_max_age();
    crate::remote::register_cache_size();
    // SAFETY: the methods are static.
    unsafe { pg_sys::RegisterCustomScanMethods(&METHODS.0) };
}

#[pg_guard]
unsafe extern "C-unwind" fn create(_plan: *mut CustomScan) -> *mut pg_sys::Node {
    // SAFETY: all zeros is a state that the executor has yet to fill in.
    let mut state = unsafe { PgBox::<State>::alloc0() };
    (state.node.ss.ps.type_, state.node.methods) = (pg_sys::NodeTag::T_CustomScanState, &CALLBACKS.0);
    state.into_pg().cast()
}

/// `None` for EXPLAIN alone, and for a scan that has ended.
///
/// # Safety
/// `node` must be what PostgreSQL passed to the current callback, and the result must end with the callback.
/// The executor never calls back for a node while another of that node's callbacks runs.
#[inline]
unsafe fn execution<'a, T>(node: *mut T) -> Option<&'a mut Execution<'a>> {
    // SAFETY: the caller's promise. `create` has made the node, and only `begin` sets its execution.
    unsafe { (*node.cast::<State>()).execution.cast::<Option<Execution<'a>>>().as_mut()?.as_mut() }
}

#[pg_guard]
unsafe extern "C-unwind" fn begin(node: *mut CustomScanState, _estate: *mut pg_sys::EState, flags: i32) {
    if flags & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as i32 != 0 {
        return;
    }
    // SAFETY: the node and its plan last until the query ends.
    let node = unsafe { Ref::new(node) };
    let execution = Some(Execution::new(node));
    // After an error `end` is not called, and the query's memory is what frees the connection.
    // SAFETY: dropping an `Execution` follows none of its handles.
    unsafe { (*node.as_ptr().cast::<State>()).execution = node.state().query_memory().keep(execution) };
}

// Called without pgrx's guard, so that the errors of conditions and of results pass through unchanged.
unsafe extern "C-unwind" {
    fn ExecScan(
        node: *mut pg_sys::ScanState,
        next: pg_sys::ExecScanAccessMtd,
        check: pg_sys::ExecScanRecheckMtd,
    ) -> *mut TupleTableSlot;
}

unsafe extern "C-unwind" fn execute(node: *mut CustomScanState) -> *mut TupleTableSlot {
    // SAFETY: this is the callback's argument, and this frame has nothing to drop.
    unsafe { ExecScan(node.cast(), Some(iterate), Some(check_again)) }
}

#[pg_guard]
unsafe extern "C-unwind" fn iterate(node: *mut pg_sys::ScanState) -> *mut TupleTableSlot {
    // SAFETY: this is the callback's argument. The row is read until the next callback, and its memory stays until then.
    let (slot, memory) =
        unsafe { ((*node).ss_ScanTupleSlot, Memory::new((*(*node).ps.ps_ExprContext).ecxt_per_tuple_memory)) };
    // SAFETY: as above.
    while let Some(execution) = unsafe { execution(node) } {
        // SAFETY: as above.
        memory.run(|| execution.next(unsafe { Row::new(slot, memory) }));
        if execution.accept() {
            break;
        }
        check_for_interrupts!();
    }
    slot
}

/// A row that another transaction has updated keeps its time and tags, so the pushed conditions still hold.
#[pg_guard]
unsafe extern "C-unwind" fn check_again(node: *mut pg_sys::ScanState, slot: *mut TupleTableSlot) -> bool {
    // SAFETY: these are the callback's arguments.
    unsafe { execution(node).is_some_and(|execution| execution.context.node.passes(Some(Ref::new(slot)))) }
}

#[pg_guard]
unsafe extern "C-unwind" fn rescan(node: *mut CustomScanState) {
    // SAFETY: this is the callback's argument.
    unsafe {
        execution(node).map(Execution::rewind);
        pg_sys::ExecScanReScan(node.cast());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn end(node: *mut CustomScanState) {
    // SAFETY: as in `execution`.
    unsafe { (*node.cast::<State>()).execution.cast::<Option<Execution<'_>>>().as_mut().map(Option::take) };
}

#[pg_guard]
unsafe extern "C-unwind" fn explain(
    node: *mut CustomScanState,
    _ancestors: *mut pg_sys::List,
    state: *mut ExplainState,
) {
    // SAFETY: the arguments and the current memory outlast the callback.
    let (execution, node, state, memory) =
        unsafe { (execution(node), Ref::new(node), Ref::new(state), Memory::current()) };
    explain_plan(node.plan(), state, memory);
    if let Some(execution) = execution.filter(|of| state.analyze() && !matches!(of.running, Some(Running::Deleted))) {
        explain_counts(execution.read(), state);
    }
}
