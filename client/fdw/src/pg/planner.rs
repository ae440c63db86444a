//! The planner's nodes, and the paths and plans of a custom scan.
//!
//! `add_path` frees the paths that lose, so no handle to a path leaves this file.

use super::node::{fields, or_null};
use super::{List, Memory, Node, Ref};
use pgrx::pg_sys::{
    self, AttrNumber, CmdType, CustomScan, Index, MinMaxAggInfo, Oid, PathKey, PlannerInfo, RelOptInfo, RestrictInfo,
    SortGroupClause, TargetEntry,
};
use std::ptr::null_mut;

fields! {
    Query {
        commandType: CmdType::Type,
        utilityStmt: Option<Node<'a>>,
        rtable: List<'a, pg_sys::RangeTblEntry>,
        hasAggs: bool,
        hasTargetSRFs: bool,
        hasWindowFuncs: bool,
        jointree: Ref<'a, pg_sys::FromExpr>,
        targetList: List<'a, TargetEntry>,
        groupClause: List<'a, SortGroupClause>,
        groupingSets: List<'a>,
        havingQual: Option<Node<'a>>,
        distinctClause: List<'a, SortGroupClause>,
        sortClause: List<'a, SortGroupClause>,
        limitOffset: Option<Node<'a>>,
        limitCount: Option<Node<'a>>,
    }
    SortGroupClause { tleSortGroupRef: Index, sortop: Oid, nulls_first: bool }
    PlannerInfo { parse: Ref<'a, pg_sys::Query>, query_pathkeys: List<'a, PathKey>, rowMarks: List<'a, pg_sys::PlanRowMark> }
    PlanRowMark { rti: Index, markType: pg_sys::RowMarkType::Type }
    PlannedStmt { planTree: Option<Node<'a>>, hasModifyingCTE: bool, rowMarks: List<'a> }
    RangeTblEntry {
        rtekind: pg_sys::RTEKind::Type,
        relid: Oid,
        relkind: std::ffi::c_char,
        inh: bool,
        tablesample: Option<Node<'a>>,
        subquery: Option<Ref<'a, pg_sys::Query>>,
    }
    RelOptInfo {
        reloptkind: pg_sys::RelOptKind::Type,
        relid: Index,
        userid: Oid,
        rows: f64,
        reltarget: Ref<'a, pg_sys::PathTarget>,
        baserestrictinfo: List<'a, RestrictInfo>,
        baserestrict_min_security: Index,
        tuples: f64,
    }
    PathTarget { exprs: List<'a> }
    ParamPathInfo { ppi_clauses: List<'a, RestrictInfo> }
    PathKey { pk_opfamily: Oid }
    RestrictInfo { clause: Node<'a>, leakproof: bool, security_level: Index, pseudoconstant: bool }
    MinMaxAggPath { mmaggregates: List<'a, MinMaxAggInfo> }
    MinMaxAggInfo { target: Node<'a> }
    CustomScan {
        qual in scan.plan: List<'a>,
        custom_exprs: List<'a>,
        custom_private: List<'a>,
        custom_scan_tlist: List<'a, TargetEntry>,
        methods: *const pg_sys::CustomScanMethods,
    }
    ModifyTable {
        lefttree in plan: Node<'a>,
        operation: CmdType::Type,
        canSetTag: bool,
        rootRelation: Index,
        returningLists: List<'a>,
    }
}

impl<'a> Ref<'a, pg_sys::Query> {
    /// The expression that a clause of this query sorts or groups by.
    pub fn expression_of(self, clause: Ref<'a, SortGroupClause>) -> Node<'a> {
        // SAFETY: the result is a part of the query. If the clause is another query's, PostgreSQL raises an error.
        unsafe { Ref::new(pg_sys::get_sortgroupclause_expr(clause.as_ptr(), self.targetList().as_ptr())) }
    }
}

impl<'a> Ref<'a, PlannerInfo> {
    pub fn count_base_relations(self) -> i32 {
        // SAFETY: the struct and its set are valid.
        unsafe { pg_sys::bms_num_members((*self.as_ptr()).all_baserels) }
    }

    /// Whether the statement changes or locks the rows of this entry of its range table.
    pub fn claims(self, entry: Index) -> bool {
        let locks = |mark: Ref<'_, pg_sys::PlanRowMark>| mark.markType() <= pg_sys::RowMarkType::ROW_MARK_KEYSHARE;
        // SAFETY: the struct and its set are valid.
        let is_changed = unsafe { pg_sys::bms_is_member(entry as i32, (*self.as_ptr()).all_result_relids) };
        is_changed || self.rowMarks().iter().any(|mark| mark.rti() == entry && locks(mark))
    }
}

impl<'a> Ref<'a, pg_sys::RangeTblEntry> {
    /// Puts the query `sql` in the place of this subquery, whose columns it must have.
    pub fn replace_subquery(self, memory: Memory<'a>, sql: &str) {
        let sql = memory.c_text(sql);
        // SAFETY: the parser gives `RawStmt`s and the rewriter `Query`s, all in `memory`, or they raise an error.
        memory.run(|| unsafe {
            let parsed = List::<pg_sys::RawStmt>::new(pg_sys::pg_parse_query(sql)).get(0).expect("the query is empty");
            let queries = pg_sys::pg_analyze_and_rewrite_fixedparams(parsed.as_ptr(), sql, null_mut(), 0, null_mut());
            (*self.as_ptr()).subquery = or_null(List::new(queries).get(0));
        });
    }
}

/// A way to scan a table or to compute its groups.
pub struct Path<'a> {
    pub methods: &'static pg_sys::CustomPathMethods,
    pub rows: f64,
    pub startup_cost: f64,
    pub total_cost: f64,
    pub order: Option<Ref<'a, PathKey>>,
    pub parameters: Option<Ref<'a, pg_sys::ParamPathInfo>>,
}

impl<'a> Ref<'a, RelOptInfo> {
    pub fn is_base(self) -> bool {
        self.reloptkind() == pg_sys::RelOptKind::RELOPT_BASEREL
    }

    /// Has PostgreSQL estimate how many of `tuples` pass the table's conditions, and makes that at least `fewest`.
    pub fn estimate_rows(self, root: Ref<'a, PlannerInfo>, tuples: f64, fewest: f64) {
        let rel = self.as_ptr();
        // SAFETY: both structs are valid.
        unsafe {
            (*rel).tuples = tuples;
            pg_sys::set_baserel_size_estimates(root.as_ptr(), rel);
            (*rel).rows = (*rel).rows.max(fewest);
        }
    }

    /// What each path of this table needs from the tables that it refers to laterally.
    pub fn lateral_parameters(
        self,
        memory: Memory<'a>,
        root: Ref<'a, PlannerInfo>,
    ) -> Option<Ref<'a, pg_sys::ParamPathInfo>> {
        let rel = self.as_ptr();
        // SAFETY: both structs are valid, and the result is NULL or in the planner's memory.
        memory.run(|| unsafe {
            Ref::nullable(pg_sys::get_baserel_parampathinfo(root.as_ptr(), rel, (*rel).lateral_relids))
        })
    }

    /// For each other table of the query, what a path of this one gets if it is run for each row of that.
    pub fn join_parameters(
        self,
        memory: Memory<'a>,
        root: Ref<'a, PlannerInfo>,
    ) -> Vec<Ref<'a, pg_sys::ParamPathInfo>> {
        let (rel, root) = (self.as_ptr(), root.as_ptr());
        // SAFETY: both structs and their sets are valid, and each result is in the planner's memory.
        memory.run(|| unsafe {
            let is_outer = |other: &i32| {
                pg_sys::bms_is_member(*other, (*root).all_baserels)
                    && ![(*rel).relids, (*rel).lateral_referencers]
                        .into_iter()
                        .any(|set| pg_sys::bms_is_member(*other, set))
            };
            let needs = |other| pg_sys::bms_add_member(pg_sys::bms_copy((*rel).lateral_relids), other);
            let others = (1..(*root).simple_rel_array_size).filter(is_outer);
            others.map(|other| Ref::new(pg_sys::get_baserel_parampathinfo(root, rel, needs(other)))).collect()
        })
    }

    /// A copy of `clause` with parameters in the place of other tables' columns. With `root`, while the plan is made, they
    /// are those of the nested loop above. Without, they are only to be looked at.
    pub fn bind(self, clause: Node<'a>, root: Option<Ref<'a, PlannerInfo>>, memory: Memory<'a>) -> Node<'a> {
        unsafe extern "C-unwind" {
            fn replace_nestloop_param_var(root: *mut PlannerInfo, var: *mut pg_sys::Var) -> *mut pg_sys::Param;
        }
        const { assert!(size_of::<pg_sys::Param>() <= size_of::<pg_sys::Var>()) };
        let copy = clause.copy(memory);
        copy.walk(|node| {
            if let Some(var) = node.cast::<pg_sys::Var>().filter(|var| var.varno() as Index != self.relid()) {
                let (type_, paramtype, var) = (pg_sys::NodeTag::T_Param, var.vartype(), var.as_ptr());
                let stand_in = pg_sys::Param { xpr: pg_sys::Expr { type_ }, paramtype, ..Default::default() };
                // SAFETY: the column is valid, and PostgreSQL copies what it keeps of it. Its node is the copy's own and has
                // room for a parameter, and no handle to it is used as a column's again.
                unsafe {
                    let real = |root: *mut PlannerInfo| {
                        pg_sys::ffi::pg_guard_ffi_boundary(|| replace_nestloop_param_var(root, var)).read()
                    };
                    var.cast::<pg_sys::Param>().write(root.map_or(stand_in, |root| memory.run(|| real(root.as_ptr()))));
                }
            }
            // A placeholder is computed elsewhere, and makes its condition of no use to a scan.
            node.type_() != pg_sys::NodeTag::T_PlaceHolderVar
        });
        copy
    }

    /// Whether `key` sorts by a column of this table, whose OID is `relation`. This finds a partition's column
    /// too, and not one that an outer join can make NULL.
    pub fn is_column_of_key(self, relation: Oid, column: AttrNumber, key: Ref<'a, PathKey>) -> bool {
        let (mut oid, mut modifier, mut collation) = (Oid::INVALID, -1, Oid::INVALID);
        // SAFETY: the look-up writes to the variables that it is given, and the search keeps no pointer.
        unsafe {
            pg_sys::get_atttypetypmodcoll(relation, column, &mut oid, &mut modifier, &mut collation);
            let var = pg_sys::makeVar(self.relid() as i32, column, oid, modifier, collation, 0);
            !pg_sys::find_ec_member_matching_expr((*key.as_ptr()).pk_eclass, var.cast(), (*self.as_ptr()).relids)
                .is_null()
        }
    }

    pub fn add_path(self, memory: Memory<'a>, path: Path<'a>) {
        // Built by hand, since the functions for it take other arguments in each major version.
        let base = pg_sys::Path {
            type_: pg_sys::NodeTag::T_CustomPath,
            pathtype: pg_sys::NodeTag::T_CustomScan,
            parent: self.as_ptr(),
            pathtarget: self.reltarget().as_ptr(),
            param_info: or_null(path.parameters),
            rows: path.rows,
            startup_cost: path.startup_cost,
            total_cost: path.total_cost,
            pathkeys: List::of(memory, path.order).as_ptr(),
            ..Default::default()
        };
        let node = Ref::<pg_sys::CustomPath>::zeroed(memory).as_ptr();
        // SAFETY: the path is complete and in the planner's memory, and is not used after it is given away.
        memory.run(|| unsafe {
            ((*node).path, (*node).methods) = (base, path.methods);
            (*node).flags = pg_sys::CUSTOMPATH_SUPPORT_PROJECTION;
            pg_sys::add_path(self.as_ptr(), node.cast());
        });
    }

    /// Also keeps it out of parallel workers.
    pub fn drop_paths(self) {
        let rel = self.as_ptr();
        // SAFETY: the struct is valid, and NULL is the empty list.
        unsafe {
            ((*rel).pathlist, (*rel).partial_pathlist, (*rel).consider_parallel) = (null_mut(), null_mut(), false)
        };
    }

    pub fn forget_indexes(self) {
        // SAFETY: the struct is valid, and NULL is the empty list.
        unsafe { ((*self.as_ptr()).indexlist, (*self.as_ptr()).rel_parallel_workers) = (null_mut(), 0) };
    }

    /// Whether the planner has found that it has no rows.
    pub fn is_empty(self) -> bool {
        // SAFETY: the struct is valid.
        unsafe { pg_sys::is_dummy_rel(self.as_ptr()) }
    }

    /// If a path answers min() and max() from sorted scans and `is_wanted`, this drops all others and says so.
    pub fn keep_only_min_max_path(
        self,
        memory: Memory<'a>,
        is_wanted: impl FnOnce(List<'a, MinMaxAggInfo>) -> bool,
    ) -> bool {
        // SAFETY: the list holds paths, which are nodes. None is used after `is_wanted` has been called.
        let find = || unsafe { List::<pg_sys::Node>::new((*self.as_ptr()).pathlist) }.iter().find_map(Node::cast);
        let calls = find().map(|path: Ref<'a, pg_sys::MinMaxAggPath>| path.mmaggregates());
        let Some(path) = calls.is_some_and(is_wanted).then(find).flatten() else { return false };
        // SAFETY: the struct is valid, and the new list is in the planner's memory.
        unsafe { (*self.as_ptr()).pathlist = List::of(memory, [path]).as_ptr() };
        true
    }
}

/// The parts of a `CustomScan`.
pub struct ScanPlan<'a> {
    pub targets: List<'a, TargetEntry>,
    /// The conditions that PostgreSQL checks.
    pub conditions: Vec<Node<'a>>,
    /// 0 for a scan that gives groups.
    pub relation: Index,
    /// What each attribute of the scan tuple holds, for a scan that gives groups. These are copied.
    pub outputs: Vec<Node<'a>>,
    /// For the executor to evaluate. These are copied.
    pub expressions: Vec<Node<'a>>,
    pub private: List<'a>,
}

impl<'a> ScanPlan<'a> {
    pub fn build(self, memory: Memory<'a>, methods: &'static pg_sys::CustomScanMethods) -> Ref<'a, CustomScan> {
        let entry = |(output, number): (&Node<'a>, i16)| {
            let output = output.copy(memory).as_ptr();
            // SAFETY: the entry and its expression are in `memory`.
            memory.run(|| unsafe { Ref::new(pg_sys::makeTargetEntry(output.cast(), number, null_mut(), false)) })
        };
        let outputs = List::of(memory, self.outputs.iter().zip(1..).map(entry)).as_ptr();
        let expressions = List::of(memory, self.expressions.iter().map(|expression| expression.copy(memory))).as_ptr();
        let conditions = List::of(memory, self.conditions).as_ptr();
        let node = Ref::<CustomScan>::zeroed(memory);
        // SAFETY: the node is new, and all that it gets is valid for `'a`. The planner fills in the rest.
        let scan = unsafe { &mut *node.as_ptr() };
        (scan.scan.plan.targetlist, scan.scan.plan.qual, scan.scan.scanrelid) =
            (self.targets.as_ptr(), conditions, self.relation);
        (scan.custom_exprs, scan.custom_private, scan.custom_scan_tlist) =
            (expressions, self.private.as_ptr(), outputs);
        (scan.flags, scan.methods) = (pg_sys::CUSTOMPATH_SUPPORT_PROJECTION, methods);
        node
    }
}

impl<'a> Ref<'a, CustomScan> {
    pub fn set_private(self, private: List<'a>) {
        // SAFETY: the node is valid, and the list lasts as long.
        unsafe { (*self.as_ptr()).custom_private = private.as_ptr() };
    }
}

/// A table of callbacks, which never changes.
pub struct Methods<T>(pub T);

// SAFETY: such a table points only to functions and to a static name.
unsafe impl<T> Sync for Methods<T> {}
// SAFETY: likewise.
unsafe impl<T> Send for Methods<T> {}
