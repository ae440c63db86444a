//! The nodes of utility statements, and changed copies of them. The originals may belong to a cached plan.

use super::node::fields;
use super::{List, Memory, Node, Options, Ref, c_string, string, text, valid};
use pgrx::pg_sys::{self, CopyStmt, CreateForeignTableStmt, CreateStmt, DefElem, ObjectType, Oid, RangeVar};
use std::ffi::c_char;
use std::ptr::null_mut;

/// A relation's name, as a statement gives it.
pub type Name<'a> = Ref<'a, RangeVar>;

fields! {
    AlterEnumStmt { oldVal: String, typeName: List<'a, pg_sys::String> }
    AlterTableCmd { subtype: pg_sys::AlterTableType::Type, name: String, def: Option<Node<'a>> }
    AlterObjectSchemaStmt { objectType: ObjectType::Type, relation: Option<Name<'a>> }
    AlterTableStmt { objtype: ObjectType::Type, relation: Name<'a>, cmds: List<'a, pg_sys::AlterTableCmd> }
    ColumnDef { colname: String, fdwoptions: List<'a, DefElem> }
    CommentStmt { objtype: ObjectType::Type, object: Node<'a>, comment: String }
    Constraint { contype: pg_sys::ConstrType::Type }
    CopyStmt { relation: Option<Name<'a>>, attlist: List<'a, pg_sys::String>, is_from: bool }
    CreateForeignTableStmt { servername: String, options: List<'a, DefElem> }
    CreateSeqStmt { sequence: Name<'a> }
    CreateStmt {
        relation: Name<'a>,
        tableElts: List<'a>,
        partspec: Option<Node<'a>>,
        options: List<'a, DefElem>,
        accessMethod: String,
        if_not_exists: bool,
    }
    CreateTableAsStmt { query: Node<'a>, into: Ref<'a, pg_sys::IntoClause>, if_not_exists: bool }
    DeclareCursorStmt { portalname: String, query: Ref<'a, pg_sys::Query> }
    DefElem { defaction: pg_sys::DefElemAction::Type, defnamespace: String, defname: String, arg: Option<Node<'a>> }
    DropStmt { removeType: ObjectType::Type, objects: List<'a> }
    ExplainStmt { query: Node<'a> }
    ImportForeignSchemaStmt { server_name: String, remote_schema: String, options: List<'a, DefElem> }
    IndexStmt { concurrent: bool, relation: Name<'a>, options: List<'a, DefElem> }
    IntoClause { rel: Name<'a>, options: List<'a, DefElem>, colNames: List<'a, pg_sys::String>, skipData: bool, accessMethod: String }
    RangeVar { schemaname: String, relname: String, relpersistence: c_char }
    RawStmt { stmt: Node<'a> }
    RefreshMatViewStmt { relation: Name<'a> }
    RenameStmt { renameType: ObjectType::Type, relationType: ObjectType::Type, relation: Option<Name<'a>>, object: Option<Node<'a>>, newname: String }
    ViewStmt { view: Name<'a> }
}

/// Gives handles a method that sets a field in place. Only a copy of a user's statement may be changed.
macro_rules! setters {
    ($($node:ident { $($setter:ident = $field:ident: $type:ty),* })*) => { $(
        impl<'a> Ref<'a, pg_sys::$node> { $(
            pub fn $setter(self, value: $type) {
                // SAFETY: the node is valid, and the value is what the field holds and lasts as long.
                unsafe { (*self.as_ptr()).$field = Raw::raw(value) };
            }
        )* }
    )* };
}

trait Raw<T> {
    fn raw(self) -> T;
}

impl<T: Copy> Raw<T> for T {
    fn raw(self) -> T {
        self
    }
}

impl<T> Raw<*mut pg_sys::List> for List<'_, T> {
    fn raw(self) -> *mut pg_sys::List {
        self.as_ptr()
    }
}

impl<T> Raw<*mut pg_sys::Node> for List<'_, T> {
    fn raw(self) -> *mut pg_sys::Node {
        self.as_ptr().cast()
    }
}

/// A string in PostgreSQL's memory.
impl Raw<*mut c_char> for (Memory<'_>, &str) {
    fn raw(self) -> *mut c_char {
        self.0.c_text(self.1)
    }
}

setters! {
    AlterObjectSchemaStmt { set_kind = objectType: ObjectType::Type }
    AlterTableCmd { set_parameters = def: List<'a, DefElem> }
    AlterTableStmt { set_kind = objtype: ObjectType::Type, set_commands = cmds: List<'a, pg_sys::AlterTableCmd> }
    ColumnDef { set_options = fdwoptions: List<'a, DefElem> }
    CommentStmt { set_kind = objtype: ObjectType::Type }
    Constraint { set_unvalidated = skip_validation: bool }
    CreateStmt { set_options = options: List<'a, DefElem>, set_method = accessMethod: (Memory<'a>, &str) }
    DropStmt { set_kind = removeType: ObjectType::Type, set_concurrent = concurrent: bool }
    IndexStmt { set_concurrent = concurrent: bool, set_options = options: List<'a, DefElem> }
    IntoClause { set_options = options: List<'a, DefElem>, set_method = accessMethod: (Memory<'a>, &str) }
    RefreshMatViewStmt { set_concurrent = concurrent: bool }
    RenameStmt { set_kind = renameType: ObjectType::Type, set_relation_kind = relationType: ObjectType::Type }
}

impl Node<'_> {
    /// Whether this utility statement is DDL, as `log_statement` has it.
    pub fn is_definition(self) -> bool {
        // SAFETY: the node is valid. This reads no catalog.
        unsafe { pg_sys::GetCommandLogLevel(self.as_ptr()) == pg_sys::LogStmtLevel::LOGSTMT_DDL }
    }

    /// The parts of a qualified name. PostgreSQL gives a temporary table's schema as NULL, which is left out.
    pub fn name_parts(self) -> Vec<String> {
        let parts = self.items().into_iter().filter_map(Node::cast::<pg_sys::String>).map(|part| part.sval());
        parts.filter(|part| !part.is_empty()).collect()
    }
}

impl<'a> Name<'a> {
    pub fn of_parts(memory: Memory<'a>, parts: &[String]) -> Self {
        let parts = List::of(memory, parts.iter().map(|part| string(memory, part)));
        // SAFETY: the list holds strings in `memory`. A wrong number of them raises an error.
        memory.run(|| unsafe { Ref::new(pg_sys::makeRangeVarFromNameList(parts.as_ptr())) })
    }

    /// The relation of this name, without a lock.
    pub fn look_up(self) -> Option<Oid> {
        let (lock, flags) = (pg_sys::NoLock as i32, pg_sys::RVROption::RVR_MISSING_OK);
        // SAFETY: the name is valid, and there is no callback.
        valid(unsafe { pg_sys::RangeVarGetRelidExtended(self.as_ptr(), lock, flags, None, null_mut()) })
    }

    /// The relation of this name, with a lock that keeps the name its own. Fails unless the user owns it.
    pub fn lock_as_owner(self, mode: u32) -> Option<Oid> {
        unsafe extern "C-unwind" {
            fn RangeVarCallbackOwnsRelation(
                name: *const RangeVar,
                found: Oid,
                earlier: Oid,
                argument: *mut std::ffi::c_void,
            );
        }
        let flags = pg_sys::RVROption::RVR_MISSING_OK;
        // SAFETY: the name is valid, and the callback does not use its argument.
        valid(unsafe {
            pg_sys::RangeVarGetRelidExtended(
                self.as_ptr(),
                mode as i32,
                flags,
                Some(RangeVarCallbackOwnsRelation),
                null_mut(),
            )
        })
    }

    /// The schema in which a relation of this name would be created.
    pub fn creation_schema(self) -> Oid {
        // SAFETY: the name is valid.
        unsafe { pg_sys::RangeVarGetCreationNamespace(self.as_ptr()) }
    }
}

impl Ref<'_, pg_sys::AlterTableStmt> {
    /// The lock that PostgreSQL takes for it.
    pub fn lock_mode(self) -> u32 {
        // SAFETY: the list holds the statement's commands.
        unsafe { pg_sys::AlterTableGetLockLevel(self.cmds().as_ptr()) as u32 }
    }
}

impl Ref<'_, pg_sys::TypeName> {
    fn look_up(self) -> Option<Oid> {
        // SAFETY: the name is valid, and the parser's state may be NULL.
        valid(unsafe { pg_sys::LookupTypeNameOid(null_mut(), self.as_ptr(), true) })
    }
}

/// The type with this qualified name.
pub fn type_named(name: List<'_, pg_sys::String>) -> Option<Oid> {
    // SAFETY: the list holds strings, and the new node is not kept.
    unsafe { Ref::new(pg_sys::makeTypeNameFromNameList(name.as_ptr())) }.look_up()
}

impl<'a> Ref<'a, DefElem> {
    pub fn value(self) -> String {
        // SAFETY: the option is valid. The result is a string, or an error is raised.
        unsafe { text(pg_sys::defGetString(self.as_ptr())) }
    }

    pub fn is_true(self) -> bool {
        // SAFETY: the option is valid.
        unsafe { pg_sys::defGetBoolean(self.as_ptr()) }
    }

    /// Changes the option in place.
    pub fn rename(self, memory: Memory<'a>, namespace: &str, name: &str) {
        let option = self.as_ptr();
        // SAFETY: the option is valid, and the strings last as long.
        unsafe { ((*option).defnamespace, (*option).defname) = (memory.c_text(namespace), memory.c_text(name)) };
    }
}

impl List<'_, DefElem> {
    pub fn to_options(self) -> Options {
        self.iter().map(|option| (option.defname(), option.value())).collect()
    }
}

impl Ref<'_, CreateForeignTableStmt> {
    /// The CREATE TABLE with the same name, columns and constraints.
    pub fn base<'m>(self, memory: Memory<'m>) -> Ref<'m, CreateStmt> {
        let copy = self.copy(memory).as_ptr().cast::<CreateStmt>();
        // SAFETY: the copy begins with a `CreateStmt`, which lacks only its own tag.
        unsafe {
            (*copy).type_ = pg_sys::NodeTag::T_CreateStmt;
            Ref::new(copy)
        }
    }
}

impl<'a> Ref<'a, pg_sys::Query> {
    /// The types of its result, also if it executes a prepared statement.
    pub fn result_types(self) -> Vec<Oid> {
        let targets = match self.utilityStmt().and_then(Node::cast::<pg_sys::ExecuteStmt>) {
            // SAFETY: the look-up gives a statement or raises an error, and the list is a copy of its targets.
            Some(execute) => unsafe {
                let prepared = pg_sys::FetchPreparedStatement((*execute.as_ptr()).name, true);
                List::new(pg_sys::FetchPreparedStatementTargetList(prepared))
            },
            None => self.targetList(),
        };
        targets.iter().filter(|entry| !entry.resjunk()).map(|entry| entry.expr().result_type()).collect()
    }

    /// As SQL that means the same under any `search_path`.
    pub fn to_sql(self, memory: Memory<'a>) -> String {
        let copy = self.copy(memory).as_ptr();
        // SAFETY: the query is valid, and the result is a string.
        super::with_settings(&[(c"search_path", c"pg_catalog")], || unsafe {
            text(pg_sys::pg_get_querydef(copy, false))
        })
    }

    /// Gives it the condition `WHERE false`.
    pub fn make_false(self, memory: Memory<'a>) {
        // SAFETY: the query is valid, and gets a constant that lasts as long.
        memory.run(|| unsafe { (*self.jointree().as_ptr()).quals = pg_sys::makeBoolConst(false, false) });
    }
}

impl Node<'_> {
    /// An expression without columns as SQL.
    pub fn to_sql(self) -> String {
        // SAFETY: the node is valid, and the result is a string. A column would raise an error.
        unsafe { text(pg_sys::deparse_expression(self.as_ptr(), null_mut(), false, false)) }
    }
}

impl<'a> Ref<'a, CopyStmt> {
    /// The same COPY of a query in place of a table.
    pub fn of_query(self, memory: Memory<'a>, sql: &str) -> Self {
        // SAFETY: the parser gives a list of `RawStmt`s in `memory`, or raises an error.
        let parsed = memory.run(|| unsafe { List::<pg_sys::RawStmt>::new(pg_sys::pg_parse_query(memory.c_text(sql))) });
        let (query, copy) = (parsed.get(0).expect("the query is empty").stmt(), self.copy(memory));
        // SAFETY: the copy is valid, and the query lasts as long.
        unsafe {
            (*copy.as_ptr()).query = query.as_ptr();
            ((*copy.as_ptr()).relation, (*copy.as_ptr()).attlist) = (null_mut(), null_mut());
        }
        copy
    }
}

impl Ref<'_, pg_sys::ImportForeignSchemaStmt> {
    pub fn target_schema(self) -> Oid {
        // SAFETY: the statement is valid, and names a schema.
        unsafe { pg_sys::get_namespace_oid((*self.as_ptr()).local_schema, false) }
    }

    /// Whether LIMIT TO and EXCEPT let a table of this name pass.
    pub fn includes(self, table: &str) -> bool {
        let table = c_string(table);
        // SAFETY: the statement is valid, and the name ends in a NUL.
        unsafe { pg_sys::IsImportableForeignTable(table.as_ptr(), self.as_ptr()) }
    }
}

/// A list of C strings, as IMPORT FOREIGN SCHEMA takes its commands.
pub fn text_list<'a>(memory: Memory<'a>, texts: &[String]) -> List<'a, c_char> {
    // SAFETY: each string is in `memory`.
    List::of(memory, texts.iter().map(|text| unsafe { Ref::new(memory.c_text(text)) }))
}
