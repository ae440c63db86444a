//! Small conveniences over PostgreSQL's nodes, lists and catalogs.

use pgrx::pg_sys::{self, List, Node, NodeTag, Oid};
use std::ffi::{CStr, CString, c_char, c_void};

/// A struct that PostgreSQL marks with one tag.
pub trait Tagged {
    const TAG: NodeTag;
}

macro_rules! tagged {
    ($($node:ident = $tag:ident),* $(,)?) => { $(impl Tagged for pg_sys::$node { const TAG: NodeTag = NodeTag::$tag; })* };
}

tagged! {
    Aggref = T_Aggref, AlterTableStmt = T_AlterTableStmt, CaseTestExpr = T_CaseTestExpr,
    BoolExpr = T_BoolExpr, BooleanTest = T_BooleanTest,
    ColumnDef = T_ColumnDef, CommentStmt = T_CommentStmt, Const = T_Const, Constraint = T_Constraint, CopyStmt = T_CopyStmt,
    CreateForeignTableStmt = T_CreateForeignTableStmt, CreateStmt = T_CreateStmt, CreateTableAsStmt = T_CreateTableAsStmt,
    DropStmt = T_DropStmt, ExplainStmt = T_ExplainStmt, FuncExpr = T_FuncExpr, GroupingFunc = T_GroupingFunc, List = T_List,
    ForeignScan = T_ForeignScan, MinMaxAggPath = T_MinMaxAggPath,
    NamedArgExpr = T_NamedArgExpr, NullTest = T_NullTest, OpExpr = T_OpExpr, PlaceHolderVar = T_PlaceHolderVar, Query = T_Query,
    Param = T_Param, RelabelType = T_RelabelType, RenameStmt = T_RenameStmt, ScalarArrayOpExpr = T_ScalarArrayOpExpr, Var = T_Var,
    ModifyTable = T_ModifyTable, PartitionCmd = T_PartitionCmd, TableLikeClause = T_TableLikeClause,
}

/// The node at `pointer`, if it is a `T`. It lives as long as its memory context.
/// No other
/// reference may be used to change it meanwhile.
pub unsafe fn node<'a, T: Tagged>(pointer: *const impl Sized) -> Option<&'a mut T> {
    let is_one = pointer.cast::<Node>().as_ref()?.type_ == T::TAG;
    is_one.then(|| &mut *pointer.cast::<T>().cast_mut())
}

/// A zeroed node in the current memory context.
pub unsafe fn new_node<'a, T: Tagged>() -> &'a mut T {
    let pointer = pg_sys::palloc0(size_of::<T>());
    (*pointer.cast::<Node>()).type_ = T::TAG;
    &mut *pointer.cast()
}

/// A deep copy in the current memory context. `T` must be a node.
pub unsafe fn copy<T>(pointer: *const T) -> *mut T {
    pg_sys::copyObjectImpl(pointer.cast()).cast()
}

/// The elements of a list, which must hold pointers, and those to `T`.
pub unsafe fn items<T>(list: *const List) -> Vec<*mut T> {
    let Some(list) = list.as_ref() else { return Vec::new() };
    (0..list.length as usize).map(|index| (*list.elements.add(index)).ptr_value.cast()).collect()
}

/// The pointers are kept as they are, so they must outlive the list.
pub unsafe fn list<T>(items: impl IntoIterator<Item = *mut T>) -> *mut List {
    items.into_iter().fold(std::ptr::null_mut(), |list, item| pg_sys::lappend(list, item.cast()))
}

/// Empty for NULL. Any other string must end in a NUL.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() { String::new() } else { CStr::from_ptr(pointer).to_string_lossy().into_owned() }
}

/// A copy in the current memory context.
pub fn c_text(text: &str) -> *mut c_char {
    let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
    // SAFETY: the string ends in a NUL.
    unsafe { pg_sys::pstrdup(text.as_ptr()) }
}

/// The names and values of a list of `DefElem`s.
pub unsafe fn options(list: *const List) -> Vec<(String, String)> {
    items::<pg_sys::DefElem>(list)
        .into_iter()
        .map(|option| (text((*option).defname), text(pg_sys::defGetString(option))))
        .collect()
}

pub fn option<'a>(options: &'a [(String, String)], name: &str) -> Option<&'a str> {
    options.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
}

type Visit<'a> = &'a mut dyn FnMut(*mut Node) -> bool;

/// Calls `descend` with each node of an expression, and goes below it where that returns true.
pub unsafe fn walk(expression: *mut Node, mut descend: Visit<'_>) {
    #[pgrx::pg_guard]
    unsafe extern "C-unwind" fn walker(node: *mut Node, context: *mut c_void) -> bool {
        !node.is_null()
            && (*context.cast::<Visit<'_>>())(node)
            && pg_sys::expression_tree_walker(node, Some(walker), context)
    }
    walker(expression, (&raw mut descend).cast());
}

/// Like [`walk`], through all parts of a query and its subqueries.
pub unsafe fn walk_query(query: *mut pg_sys::Query, mut descend: Visit<'_>) {
    #[pgrx::pg_guard]
    unsafe extern "C-unwind" fn walker(pointer: *mut Node, context: *mut c_void) -> bool {
        match node::<pg_sys::Query>(pointer) {
            Some(query) => pg_sys::query_tree_walker(query, Some(walker), context, 0),
            None if pointer.is_null() => false,
            None => {
                (*context.cast::<Visit<'_>>())(pointer)
                    && pg_sys::expression_tree_walker(pointer, Some(walker), context)
            }
        }
    }
    walker(query.cast(), (&raw mut descend).cast());
}

/// Makes all of a slot's values readable.
#[inline]
pub unsafe fn deform(slot: *mut pg_sys::TupleTableSlot) {
    let width = (*(*slot).tts_tupleDescriptor).natts;
    if i32::from((*slot).tts_nvalid) < width {
        pg_sys::slot_getsomeattrs_int(slot, width);
    }
}

/// What `work` pallocs is freed before the next row.
#[inline]
pub unsafe fn per_row(estate: *mut pg_sys::EState, work: impl FnOnce()) {
    let per_row = (*estate).es_per_tuple_exprcontext;
    let per_row = if per_row.is_null() { pg_sys::MakePerTupleExprContext(estate) } else { per_row };
    let outer = pg_sys::MemoryContextSwitchTo((*per_row).ecxt_per_tuple_memory);
    work();
    pg_sys::MemoryContextSwitchTo(outer);
}

/// A call of a function or operator.
pub struct Call {
    pub function: Oid,
    pub arguments: Vec<*mut Node>,
}

impl Call {
    pub unsafe fn of(expression: *mut Node) -> Option<Self> {
        if let Some(call) = node::<pg_sys::FuncExpr>(expression) {
            return Some(Self { function: call.funcid, arguments: items(call.args) });
        }
        node::<pg_sys::OpExpr>(expression)
            .map(|call| Self { function: pg_sys::get_opcode(call.opno), arguments: items(call.args) })
    }
}

/// The name of a function, if it belongs to `extension`.
pub fn function_of(extension: &CStr, function: Oid) -> Option<String> {
    // SAFETY: both look-ups take any name or OID.
    let is_member = unsafe {
        let extension = pg_sys::get_extension_oid(extension.as_ptr(), true);
        extension != Oid::INVALID && pg_sys::getExtensionOfObject(pg_sys::ProcedureRelationId, function) == extension
    };
    is_member.then(|| function_name(function))
}

/// The name of a function of PostgreSQL itself or of TimescaleDB. A user's function has none here,
/// whatever it is called.
pub fn known_function(function: Oid) -> Option<String> {
    let is_built_in = function.to_u32() < pg_sys::FirstGenbkiObjectId;
    if is_built_in { Some(function_name(function)) } else { function_of(c"timescaledb", function) }
}

/// Empty if there is no such function.
pub fn function_name(function: Oid) -> String {
    // SAFETY: the look-up gives a string or NULL.
    unsafe { text(pg_sys::get_func_name(function)) }
}

/// Empty if there is no such relation.
pub fn relation_name(relation: Oid) -> String {
    // SAFETY: the look-up gives a string or NULL.
    unsafe { text(pg_sys::get_rel_name(relation)) }
}

pub fn type_name(oid: Oid, modifier: i32) -> String {
    // SAFETY: the look-up gives a string or raises an error.
    unsafe { text(pg_sys::format_type_with_typemod(oid, modifier)) }
}

/// A foreign table's server and options.
pub fn foreign_table(relation: Oid) -> (Oid, Vec<(String, String)>) {
    // SAFETY: the look-up gives a valid struct or raises an error.
    unsafe {
        let table = &*pg_sys::GetForeignTable(relation);
        (table.serverid, options(table.options))
    }
}

pub fn current_user() -> Oid {
    // SAFETY: only backends with a user come here.
    unsafe { pg_sys::GetUserId() }
}

pub fn subtransaction() -> pg_sys::SubTransactionId {
    // SAFETY: reads a variable.
    unsafe { pg_sys::GetCurrentSubTransactionId() }
}
