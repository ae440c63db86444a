//! The nodes of utility statements, and changed copies of them. The originals may belong to a cached plan.

use super::node::fields;
use super::{List, Memory, Node, Options, Ref, c_string, string, text, valid};
use pgrx::pg_sys::{
    self, CommentStmt, CopyStmt, CreateForeignTableStmt, CreateStmt, DefElem, DropStmt, ObjectType, Oid, RangeVar,
};
use std::ffi::c_char;
use std::ptr::null_mut;

/// A relation's name, as a statement gives it.
pub type Name<'a> = Ref<'a, RangeVar>;

fields! {
    AlterDomainStmt { subtype: c_char, typeName: List<'a, pg_sys::String> }
    AlterEnumStmt { oldVal: String, typeName: List<'a, pg_sys::String> }
    AlterTableCmd { subtype: pg_sys::AlterTableType::Type, def: Option<Node<'a>> }
    AlterTableStmt { relation: Name<'a>, cmds: List<'a, pg_sys::AlterTableCmd> }
    ColumnDef { typeName: Option<Ref<'a, pg_sys::TypeName>>, constraints: List<'a> }
    CommentStmt { objtype: ObjectType::Type, object: Node<'a>, comment: String }
    Constraint { contype: pg_sys::ConstrType::Type }
    CopyStmt { relation: Option<Name<'a>>, attlist: List<'a, pg_sys::String>, is_from: bool }
    CreateForeignTableStmt { relation in base: Name<'a>, servername: String, options: List<'a, DefElem> }
    CreateStmt {
        relation: Name<'a>,
        tableElts: List<'a>,
        inhRelations: List<'a>,
        partspec: Option<Node<'a>>,
        ofTypename: Option<Node<'a>>,
        options: List<'a, DefElem>,
        tablespacename: String,
        accessMethod: String,
        if_not_exists: bool,
    }
    CreateTableAsStmt { query: Node<'a>, into: Ref<'a, pg_sys::IntoClause> }
    DefElem { defnamespace: String, defname: String, arg: Option<Node<'a>> }
    DropStmt { removeType: ObjectType::Type, objects: List<'a> }
    ExplainStmt { query: Node<'a> }
    ImportForeignSchemaStmt { server_name: String, remote_schema: String, options: List<'a, DefElem> }
    IntoClause { rel: Name<'a> }
    PartitionCmd { name: Name<'a> }
    RangeVar { relname: String, relpersistence: c_char }
    RawStmt { stmt: Node<'a> }
    RenameStmt { renameType: ObjectType::Type, relation: Option<Name<'a>> }
    TypeName { names: List<'a, pg_sys::String> }
}

impl Node<'_> {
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

    /// The schema in which a relation of this name would be created.
    pub fn creation_schema(self) -> Oid {
        // SAFETY: the name is valid.
        unsafe { pg_sys::RangeVarGetCreationNamespace(self.as_ptr()) }
    }

    pub fn in_creation_schema(self, memory: Memory<'a>) -> Self {
        let copy = self.copy(memory);
        // SAFETY: the copy is valid, and the schema's name is NULL or in `memory`.
        memory.run(|| unsafe { (*copy.as_ptr()).schemaname = pg_sys::get_namespace_name(self.creation_schema()) });
        copy
    }
}

impl Ref<'_, pg_sys::TypeName> {
    pub fn look_up(self) -> Option<Oid> {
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

fn new_option<'a>(memory: Memory<'a>, name: &str, value: &str) -> Ref<'a, DefElem> {
    let (name, value) = (memory.c_text(name), string(memory, value).as_ptr());
    // SAFETY: the option, its name and its value are all in `memory`.
    memory.run(|| unsafe { Ref::new(pg_sys::makeDefElem(name, value.cast(), -1)) })
}

impl List<'_, DefElem> {
    pub fn to_options(self) -> Options {
        self.iter().map(|option| (option.defname(), option.value())).collect()
    }
}

impl<'a> Ref<'a, CreateStmt> {
    pub fn without_options(self, memory: Memory<'a>) -> Self {
        let copy = self.copy(memory);
        // SAFETY: the copy is valid, and NULL is the empty list.
        unsafe { (*copy.as_ptr()).options = null_mut() };
        copy
    }

    /// The CREATE FOREIGN TABLE with the same name, columns and constraints.
    pub fn on_server(self, memory: Memory<'a>, server: &str, options: &Options) -> Ref<'a, CreateForeignTableStmt> {
        let options = List::of(memory, options.iter().map(|(name, value)| new_option(memory, name, value)));
        let (base, foreign) = (self.without_options(memory), Ref::<CreateForeignTableStmt>::zeroed(memory));
        // SAFETY: both nodes are valid, and all that the new one points to is in `memory`.
        unsafe {
            (*foreign.as_ptr()).base = CreateStmt { type_: foreign.node().type_(), ..*base.as_ptr() };
            (*foreign.as_ptr()).servername = memory.c_text(server);
            (*foreign.as_ptr()).options = options.as_ptr();
        }
        foreign
    }
}

impl<'a> Ref<'a, CreateForeignTableStmt> {
    pub fn with_option(self, memory: Memory<'a>, name: &str, value: &str) -> Self {
        let copy = self.copy(memory);
        let options = List::of(memory, copy.options().iter().chain([new_option(memory, name, value)]));
        // SAFETY: the copy is valid, and the list lasts as long.
        unsafe { (*copy.as_ptr()).options = options.as_ptr() };
        copy
    }
}

impl<'a> Ref<'a, DropStmt> {
    /// The same DROP of other relations. Each name is a list of strings, as in `objects`.
    pub fn of_relations(self, memory: Memory<'a>, kind: ObjectType::Type, names: Vec<Node<'a>>) -> Self {
        let (copy, names) = (self.copy(memory), List::of(memory, names));
        // SAFETY: the copy is valid, and the list lasts as long.
        unsafe { ((*copy.as_ptr()).removeType, (*copy.as_ptr()).objects) = (kind, names.as_ptr()) };
        copy
    }
}

impl<'a> Ref<'a, CommentStmt> {
    /// For a COMMENT ON TABLE, the COMMENT ON FOREIGN TABLE.
    pub fn on_foreign_table(self, memory: Memory<'a>) -> Self {
        assert_eq!(self.objtype(), ObjectType::OBJECT_TABLE);
        let copy = self.copy(memory);
        // SAFETY: the copy is valid, and both kinds of table are named alike.
        unsafe { (*copy.as_ptr()).objtype = ObjectType::OBJECT_FOREIGN_TABLE };
        copy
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
