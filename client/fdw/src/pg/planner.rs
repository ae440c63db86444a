//! The planner's nodes, and the paths and plans that a wrapper makes.
//!
//! `add_path` frees the paths that lose, so no handle to a path leaves this file.

use super::node::{fields, or_null};
use super::{List, Memory, Node, Ref};
use pgrx::pg_sys::{
    self, AttrNumber, CmdType, ForeignScan, Index, MinMaxAggInfo, Oid, PathKey, PlannerInfo, RelOptInfo, RestrictInfo,
    SortGroupClause, TargetEntry,
};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

fields! {
    Query {
        commandType: CmdType::Type,
        utilityStmt: Option<Node<'a>>,
        resultRelation: i32,
        hasAggs: bool,
        hasModifyingCTE: bool,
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
    SortGroupClause { tleSortGroupRef: Index, sortop: Oid }
    PlannerInfo { parse: Ref<'a, pg_sys::Query>, parent_root: Option<Self>, query_pathkeys: List<'a, PathKey> }
    RelOptInfo {
        reloptkind: pg_sys::RelOptKind::Type,
        relid: Index,
        userid: Oid,
        rows: f64,
        reltarget: Ref<'a, pg_sys::PathTarget>,
        baserestrictinfo: List<'a, RestrictInfo>,
        baserestrict_min_security: Index,
        fdwroutine: Option<Ref<'a, pg_sys::FdwRoutine>>,
        fdw_private: *mut c_void,
    }
    PathTarget { exprs: List<'a> }
    PathKey { pk_opfamily: Oid }
    RestrictInfo { clause: Node<'a>, leakproof: bool, security_level: Index, pseudoconstant: bool }
    MinMaxAggPath { mmaggregates: List<'a, MinMaxAggInfo> }
    MinMaxAggInfo { target: Node<'a> }
    ForeignScan {
        scanrelid in scan: Index,
        qual in scan.plan: List<'a>,
        resultRelation: Index,
        fdw_exprs: List<'a>,
        fdw_private: List<'a>,
        fdw_scan_tlist: List<'a, TargetEntry>,
    }
    ModifyTable {
        lefttree in plan: Node<'a>,
        operation: CmdType::Type,
        canSetTag: bool,
        returningLists: List<'a>,
        onConflictAction: pg_sys::OnConflictAction::Type,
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

    /// Has the plan of an UPDATE or DELETE give a column of its target as the junk column `name`.
    pub(super) fn add_row_identity(self, memory: Memory<'a>, target: Index, column: AttrNumber, oid: Oid, name: &CStr) {
        // SAFETY: the planner keeps the variable, which is in its memory, and copies the name.
        memory.run(|| unsafe {
            let var = pg_sys::makeVar(target as _, column, oid, -1, Oid::INVALID, 0);
            pg_sys::add_row_identity_var(self.as_ptr(), var, target, name.as_ptr());
        });
    }
}

/// A way to scan a foreign table or to compute its groups.
pub struct Path<'a> {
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
            type_: pg_sys::NodeTag::T_ForeignPath,
            pathtype: pg_sys::NodeTag::T_ForeignScan,
            parent: self.as_ptr(),
            pathtarget: self.reltarget().as_ptr(),
            param_info: or_null(path.parameters),
            rows: path.rows,
            startup_cost: path.startup_cost,
            total_cost: path.total_cost,
            pathkeys: List::of(memory, path.order).as_ptr(),
            ..Default::default()
        };
        let node = Ref::<pg_sys::ForeignPath>::zeroed(memory).as_ptr();
        // SAFETY: the path is complete and in the planner's memory, and is not used after it is given away.
        memory.run(|| unsafe {
            (*node).path = base;
            pg_sys::add_path(self.as_ptr(), node.cast());
        });
    }

    pub fn drop_paths(self) {
        // SAFETY: the struct is valid, and NULL is the empty list.
        unsafe { (*self.as_ptr()).pathlist = null_mut() };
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

/// The parts of a `ForeignScan`.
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
    pub fn build(self, memory: Memory<'a>, outer: Option<Ref<'a, pg_sys::Plan>>) -> Ref<'a, ForeignScan> {
        let entry = |(output, number): (&Node<'a>, i16)| {
            let output = output.copy(memory).as_ptr();
            // SAFETY: the entry and its expression are in `memory`.
            memory.run(|| unsafe { Ref::new(pg_sys::makeTargetEntry(output.cast(), number, null_mut(), false)) })
        };
        let outputs = List::of(memory, self.outputs.iter().zip(1..).map(entry)).as_ptr();
        let expressions = List::of(memory, self.expressions.iter().map(|expression| expression.copy(memory))).as_ptr();
        let conditions = List::of(memory, self.conditions).as_ptr();
        let (targets, private, outer) = (self.targets.as_ptr(), self.private.as_ptr(), or_null(outer));
        // SAFETY: this only puts the pointers in a new node, and all are valid for `'a`.
        memory.run(|| unsafe {
            Ref::new(pg_sys::make_foreignscan(
                targets,
                conditions,
                self.relation,
                expressions,
                private,
                outputs,
                null_mut(),
                outer,
            ))
        })
    }
}

impl<'a> Ref<'a, ForeignScan> {
    /// Makes this scan delete from its own table.
    pub fn make_direct_delete(self, private: List<'a>) {
        let scan = self.as_ptr();
        // SAFETY: the node is valid, and the list lasts as long.
        unsafe {
            (*scan).operation = CmdType::CMD_DELETE;
            (*scan).resultRelation = self.scanrelid();
            (*scan).fdw_private = private.as_ptr();
        }
    }
}
