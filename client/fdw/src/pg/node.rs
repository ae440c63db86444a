//! Handles to nodes and lists, and what can be asked of an expression.

use super::{Datum, Memory, is_time_type, text};
use pgrx::pg_sys::{self, AttrNumber, BoolExprType, BoolTestType, NodeTag, NullTestType, Oid, ParamKind};
use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};

/// Makes `'a` invariant, so that no node can be given a child that ends before it does.
pub(super) type Exactly<'a> = PhantomData<Cell<&'a ()>>;

/// A struct of PostgreSQL's that is valid for `'a`, with all that it points to. `==` compares addresses.
pub struct Ref<'a, T>(NonNull<T>, Exactly<'a>);

/// A node of any kind.
pub type Node<'a> = Ref<'a, pg_sys::Node>;

impl<T> Clone for Ref<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ref<'_, T> {}

impl<T> PartialEq for Ref<'_, T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Ref<'_, T> {
    /// # Safety
    /// `pointer` must be NULL, or a `T` that stays valid for the handle's lifetime, with all that it points to.
    #[inline]
    pub unsafe fn nullable(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).map(|pointer| Self(pointer, PhantomData))
    }

    /// # Safety
    /// As for [`Self::nullable`]. NULL panics.
    #[inline]
    pub unsafe fn new(pointer: *mut T) -> Self {
        Self(NonNull::new(pointer).expect("a node that PostgreSQL always has is missing"), PhantomData)
    }

    #[inline]
    pub fn as_ptr(self) -> *mut T {
        self.0.as_ptr()
    }
}

pub(super) fn or_null<T>(handle: Option<Ref<'_, T>>) -> *mut T {
    handle.map_or(null_mut(), Ref::as_ptr)
}

/// A kind of node.
///
/// # Safety
/// The struct must begin with a tag, and every node with the tag `TAG` must be this struct.
pub unsafe trait Tagged {
    const TAG: NodeTag;
}

macro_rules! tagged {
    ($($node:ident = $tag:ident),* $(,)?) => { $(
        // SAFETY: PostgreSQL names each tag after its struct.
        unsafe impl Tagged for pg_sys::$node { const TAG: NodeTag = NodeTag::$tag; }
    )* };
}

tagged! {
    Aggref = T_Aggref, AlterEnumStmt = T_AlterEnumStmt,
    AlterTableStmt = T_AlterTableStmt, BoolExpr = T_BoolExpr, BooleanTest = T_BooleanTest,
    CaseTestExpr = T_CaseTestExpr, ColumnDef = T_ColumnDef, CommentStmt = T_CommentStmt, Const = T_Const,
    Constraint = T_Constraint, CopyStmt = T_CopyStmt, CreateForeignTableStmt = T_CreateForeignTableStmt,
    CreateSeqStmt = T_CreateSeqStmt, CreateStmt = T_CreateStmt, CreateTableAsStmt = T_CreateTableAsStmt, DefElem = T_DefElem, DropStmt = T_DropStmt,
    ExplainStmt = T_ExplainStmt, CustomPath = T_CustomPath, CustomScan = T_CustomScan,
    AlterObjectSchemaStmt = T_AlterObjectSchemaStmt, AlterTableCmd = T_AlterTableCmd, IndexStmt = T_IndexStmt,
    CustomScanState = T_CustomScanState, DeclareCursorStmt = T_DeclareCursorStmt, ExecuteStmt = T_ExecuteStmt,
    RangeTblEntry = T_RangeTblEntry, RefreshMatViewStmt = T_RefreshMatViewStmt,
    FromExpr = T_FromExpr,
    FuncExpr = T_FuncExpr, List = T_List, MinMaxAggPath = T_MinMaxAggPath, ModifyTable = T_ModifyTable,
    NamedArgExpr = T_NamedArgExpr, NullTest = T_NullTest, OpExpr = T_OpExpr, Param = T_Param,
    Query = T_Query, RangeVar = T_RangeVar, RelabelType = T_RelabelType,
    RenameStmt = T_RenameStmt, ScalarArrayOpExpr = T_ScalarArrayOpExpr, String = T_String,
    TargetEntry = T_TargetEntry, Var = T_Var, ViewStmt = T_ViewStmt,
}

impl<'a, T: Tagged> Ref<'a, T> {
    pub fn node(self) -> Node<'a> {
        Ref(self.0.cast(), PhantomData)
    }

    /// A deep copy.
    pub fn copy<'m>(self, memory: Memory<'m>) -> Ref<'m, T> {
        Ref(self.node().copy(memory).0.cast(), PhantomData)
    }

    /// The caller fills in each field that a valid node needs.
    pub(super) fn zeroed(memory: Memory<'a>) -> Self {
        // SAFETY: the allocation has the size of a `T`, which begins with its tag.
        unsafe {
            let node = pg_sys::MemoryContextAllocZero(memory.as_ptr(), size_of::<T>());
            node.cast::<NodeTag>().write(T::TAG);
            Self::new(node.cast())
        }
    }
}

/// A list of pointers to `T`. PostgreSQL's empty list is NULL.
pub struct List<'a, T = pg_sys::Node>(*mut pg_sys::List, PhantomData<Ref<'a, T>>);

impl<T> Clone for List<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for List<'_, T> {}

impl<'a, T> List<'a, T> {
    /// # Safety
    /// `list` must be NULL or a list of pointers to `T`, all valid for `'a`.
    pub unsafe fn new(list: *mut pg_sys::List) -> Self {
        Self(list, PhantomData)
    }

    pub fn of(memory: Memory<'a>, items: impl IntoIterator<Item = Ref<'a, T>>) -> Self {
        // SAFETY: nothing else has the list while it grows.
        let append = |list, item: Ref<'a, T>| memory.run(|| unsafe { pg_sys::lappend(list, item.as_ptr().cast()) });
        Self(items.into_iter().fold(null_mut(), append), PhantomData)
    }

    pub fn as_ptr(self) -> *mut pg_sys::List {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self.0.is_null()
    }

    fn cell(self, index: usize) -> Option<*mut *mut T> {
        // SAFETY: the list is valid, and has `length` cells.
        unsafe { (!self.is_empty() && index < (*self.0).length as usize).then(|| (*self.0).elements.add(index).cast()) }
    }

    pub fn get(self, index: usize) -> Option<Ref<'a, T>> {
        // SAFETY: each cell points to a `T` that is valid for `'a`.
        self.cell(index).map(|cell| unsafe { Ref::new(*cell) })
    }

    pub fn iter(self) -> impl Iterator<Item = Ref<'a, T>> {
        (0..).map_while(move |index| self.get(index))
    }

    pub fn to_vec(self) -> Vec<Ref<'a, T>> {
        self.iter().collect()
    }
}

/// What an accessor makes of a field of the type `Raw`.
pub(super) trait Field<Raw> {
    /// # Safety
    /// A pointer must be to what `Self` says, and valid for as long.
    unsafe fn wrap(raw: Raw) -> Self;
}

impl<T: Copy> Field<T> for T {
    unsafe fn wrap(raw: T) -> T {
        raw
    }
}

impl<T, Raw> Field<*mut Raw> for Ref<'_, T> {
    unsafe fn wrap(raw: *mut Raw) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Ref::new(raw.cast()) }
    }
}

impl<T, Raw> Field<*mut Raw> for Option<Ref<'_, T>> {
    unsafe fn wrap(raw: *mut Raw) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Ref::nullable(raw.cast()) }
    }
}

impl<T> Field<*mut pg_sys::List> for List<'_, T> {
    unsafe fn wrap(raw: *mut pg_sys::List) -> Self {
        Self(raw, PhantomData)
    }
}

impl Field<*mut c_char> for String {
    unsafe fn wrap(raw: *mut c_char) -> Self {
        // SAFETY: the caller's promise.
        unsafe { text(raw) }
    }
}

/// Gives handles an accessor for each field, under the field's name in PostgreSQL. `a in b` is the field `b.a`.
///
/// The compiler cannot check what a pointer or a list holds. Each such type must be as PostgreSQL's headers say.
macro_rules! fields {
    ($($node:ident { $($field:ident $(in $($outer:ident).+)?: $type:ty),* $(,)? })*) => { $(
        #[allow(non_snake_case, clippy::extra_unused_lifetimes, clippy::needless_lifetimes)]
        impl<'a> $crate::pg::Ref<'a, pg_sys::$node> { $(
            #[inline]
            pub fn $field(self) -> $type {
                // SAFETY: the struct and what it points to are valid for `'a`, and the field is as declared.
                unsafe { $crate::pg::node::Field::wrap((*self.as_ptr())$($(.$outer)+)?.$field) }
            }
        )* }
    )* };
}
pub(super) use fields;

fields! {
    Node { type_: NodeTag }
    Aggref {
        aggfnoid: Oid,
        args: List<'a, pg_sys::TargetEntry>,
        aggdistinct: List<'a>,
        aggorder: List<'a>,
        aggfilter: Option<Node<'a>>,
    }
    BoolExpr { boolop: BoolExprType::Type, args: List<'a> }
    BooleanTest { booltesttype: BoolTestType::Type, arg: Node<'a> }
    FuncExpr { funcid: Oid, args: List<'a> }
    NamedArgExpr { arg: Node<'a> }
    NullTest { nulltesttype: NullTestType::Type, arg: Node<'a> }
    OpExpr { opno: Oid, inputcollid: Oid, args: List<'a> }
    Param { paramkind: ParamKind::Type }
    RelabelType { arg: Node<'a> }
    ScalarArrayOpExpr { opno: Oid, inputcollid: Oid, useOr: bool, args: List<'a> }
    String { sval: String }
    TargetEntry { expr: Node<'a>, resjunk: bool, resno: AttrNumber, ressortgroupref: u32 }
    Var { varno: i32, varattno: AttrNumber, vartype: Oid, vartypmod: i32, varlevelsup: u32 }
}

/// A call of a function or an operator.
pub struct Call<'a> {
    pub function: Oid,
    pub arguments: Vec<Node<'a>>,
}

type Visit<'v, 'a> = &'v mut dyn FnMut(Node<'a>) -> bool;

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn expression_walker(node: *mut pg_sys::Node, visit: *mut c_void) -> bool {
    // SAFETY: PostgreSQL passes a node of the tree that is walked, or NULL, and the walk's `Visit`.
    unsafe {
        Node::nullable(node).is_some_and(|node| (*visit.cast::<Visit<'_, '_>>())(node))
            && pg_sys::expression_tree_walker(node, Some(expression_walker), visit)
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn query_walker(node: *mut pg_sys::Node, visit: *mut c_void) -> bool {
    // SAFETY: as in `expression_walker`.
    unsafe {
        let Some(handle) = Node::nullable(node) else { return false };
        if handle.type_() == NodeTag::T_Query {
            let with_entries = pg_sys::QTW_EXAMINE_RTES_AFTER as i32;
            return pg_sys::query_tree_walker(node.cast(), Some(query_walker), visit, with_entries);
        } else if handle.type_() == NodeTag::T_RangeTblEntry {
            (*visit.cast::<Visit<'_, '_>>())(handle);
            return false;
        }
        (*visit.cast::<Visit<'_, '_>>())(handle) && pg_sys::expression_tree_walker(node, Some(query_walker), visit)
    }
}

impl<'a> Node<'a> {
    /// This node, if it is a `T`.
    pub fn cast<T: Tagged>(self) -> Option<Ref<'a, T>> {
        (self.type_() == T::TAG).then_some(Ref(self.0.cast(), PhantomData))
    }

    /// The items of this node if it is a list, and else the node alone.
    pub fn items(self) -> Vec<Self> {
        self.cast::<pg_sys::List>().map_or_else(|| vec![self], |list| List(list.as_ptr(), PhantomData).to_vec())
    }

    /// A deep copy.
    pub fn copy<'m>(self, memory: Memory<'m>) -> Node<'m> {
        // SAFETY: the node is valid, and its copy is wholly in `memory`.
        memory.run(|| unsafe { Ref::new(pg_sys::copyObjectImpl(self.as_ptr().cast()).cast()) })
    }

    /// Calls `descend` with each node of this expression, and goes below a node for which it returns true.
    pub fn walk(self, mut descend: impl FnMut(Node<'a>) -> bool) {
        let mut visit: Visit<'_, 'a> = &mut descend;
        // SAFETY: the tree is valid for `'a`, and `visit` outlives the walk.
        unsafe { expression_walker(self.as_ptr(), (&raw mut visit).cast()) };
    }

    /// Whether two trees have the same content.
    pub fn equals(self, other: Node<'_>) -> bool {
        // SAFETY: both are valid nodes.
        unsafe { pg_sys::equal(self.as_ptr().cast(), other.as_ptr().cast()) }
    }

    pub fn result_type(self) -> Oid {
        // SAFETY: the node is valid. If it is no expression, PostgreSQL raises an error.
        unsafe { pg_sys::exprType(self.as_ptr()) }
    }

    pub fn is_volatile_or_has_subplans(self) -> bool {
        // SAFETY: as in `result_type`.
        unsafe { pg_sys::contain_volatile_functions(self.as_ptr()) || pg_sys::contain_subplans(self.as_ptr()) }
    }

    /// The column that this expression is.
    pub fn column(self) -> Option<AttrNumber> {
        self.cast::<pg_sys::Var>().filter(|var| var.varlevelsup() == 0).map(|var| var.varattno())
    }

    /// The call that this expression is.
    pub fn call(self) -> Option<Call<'a>> {
        if let Some(call) = self.cast::<pg_sys::FuncExpr>() {
            return Some(Call { function: call.funcid(), arguments: call.args().to_vec() });
        }
        let call = self.cast::<pg_sys::OpExpr>()?;
        Some(Call { function: super::operator_function(call.opno()), arguments: call.args().to_vec() })
    }

    /// The value of this expression, if it is a constant other than NULL.
    pub fn constant(self) -> Option<Datum<'a>> {
        let constant = self.cast::<pg_sys::Const>()?.as_ptr();
        // SAFETY: a constant's value is of its type, and lasts as long as the node.
        unsafe { (!(*constant).constisnull).then(|| Datum::new((*constant).constvalue, (*constant).consttype)) }
    }

    /// Puts a `CaseTestExpr` in the place of each date or timestamp column that is an argument of a function.
    /// `ScanNode::evaluate_at` gives it a value. False if a column is left, such as an operator's argument.
    #[must_use]
    pub fn replace_time(self, memory: Memory<'a>) -> bool {
        let stand_in = |argument: Node<'a>| {
            let var = argument.cast::<pg_sys::Var>().filter(|var| is_time_type(var.vartype()))?;
            let stand_in = Ref::<pg_sys::CaseTestExpr>::zeroed(memory);
            // SAFETY: the node is valid.
            unsafe { ((*stand_in.as_ptr()).typeId, (*stand_in.as_ptr()).typeMod) = (var.vartype(), var.vartypmod()) };
            Some(stand_in.node())
        };
        let mut has_columns = false;
        self.walk(|node| {
            if let Some(call) = node.cast::<pg_sys::FuncExpr>() {
                call.replace_arguments(stand_in);
            }
            has_columns |= node.cast::<pg_sys::Var>().is_some();
            true
        });
        !has_columns
    }

    pub fn text_constant(memory: Memory<'a>, text: &str) -> Self {
        let value = super::Type::TEXT.parse(text, memory).raw();
        // SAFETY: the value is a `text` in `memory`, and is described as one.
        memory.run(|| unsafe {
            Ref::new(
                pg_sys::makeConst(pg_sys::TEXTOID, -1, pg_sys::DEFAULT_COLLATION_OID, -1, value, false, false).cast(),
            )
        })
    }

    /// A call of the function that has this qualified name and takes just these arguments.
    pub fn function_call(memory: Memory<'a>, name: [&str; 2], arguments: &[Node<'a>]) -> Self {
        let types: Vec<_> = arguments.iter().map(|argument| argument.result_type()).collect();
        let function = super::function_named(memory, name, &types);
        let arguments = List::of(memory, arguments.iter().copied()).as_ptr();
        let form = pg_sys::CoercionForm::COERCE_EXPLICIT_CALL;
        // SAFETY: the function has the arguments' types.
        memory.run(|| unsafe {
            let result = pg_sys::get_func_rettype(function);
            Ref::new(pg_sys::makeFuncExpr(function, result, arguments, Oid::INVALID, Oid::INVALID, form).cast())
        })
    }
}

pub fn string<'a>(memory: Memory<'a>, text: &str) -> Ref<'a, pg_sys::String> {
    // SAFETY: the node and its text are both in `memory`.
    memory.run(|| unsafe { Ref::new(pg_sys::makeString(memory.c_text(text))) })
}

impl<'a> Ref<'a, pg_sys::FuncExpr> {
    /// Replaces each argument, named or not, for which `replacement` gives an expression of the same type.
    pub fn replace_arguments(self, mut replacement: impl FnMut(Node<'a>) -> Option<Node<'a>>) {
        for (index, argument) in self.args().iter().enumerate() {
            let named = argument.cast::<pg_sys::NamedArgExpr>();
            let old = named.map_or(argument, |named| named.arg());
            let Some(new) = replacement(old) else { continue };
            assert_eq!(old.result_type(), new.result_type(), "an argument's type must not change");
            match (named, self.args().cell(index)) {
                // SAFETY: the node is valid, and its new child lasts as long.
                (Some(named), _) => unsafe { (*named.as_ptr()).arg = new.as_ptr().cast() },
                // SAFETY: the cell is within the list, and its new item lasts as long.
                (None, Some(cell)) => unsafe { *cell = new.as_ptr() },
                (None, None) => {}
            }
        }
    }
}

impl<'a> Ref<'a, pg_sys::Query> {
    /// Like [`Node::walk`], through all parts of the query and its subqueries. An entry of a range table comes after
    /// its parts.
    pub fn walk_all(self, mut descend: impl FnMut(Node<'a>) -> bool) {
        let mut visit: Visit<'_, 'a> = &mut descend;
        // SAFETY: the tree is valid for `'a`, and `visit` outlives the walk.
        unsafe { query_walker(self.as_ptr().cast(), (&raw mut visit).cast()) };
    }
}
