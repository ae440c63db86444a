//! ALTER TABLE, CREATE INDEX, renaming and COMMENT.

use super::{Plan, aggregates, checks, create, encrypt, encrypted_table, timescale};
use crate::access::reshape::{self, Need};
use crate::access::rewrite;
use crate::error::{self, report};
use crate::pg::{self, List, Memory, Name, Node, Options, Ref};
use crate::shape::Shape;
use crate::{declared, label, origin, sql};
use pgrx::pg_sys::{
    self, AlterTableCmd, AlterTableStmt, AlterTableType, ConstrType, DefElem, DefElemAction, ObjectType, Oid,
};
use timecrypt::Role;

/// What follows a statement that may change some tables' columns or keys.
pub struct Watch {
    encrypted: Vec<Oid>,
    /// Those that are no series yet.
    ordinary: Vec<Oid>,
}

impl Watch {
    /// Of `relation` with its children and partitions. Unless the user owns it, the statement is about to fail.
    pub fn begin(relation: Oid, need: impl Fn(Oid) -> Need, may_make_series: bool) -> Self {
        let family =
            if pg::owns(relation) && !reshape::is_altering(relation) { pg::family(relation) } else { Vec::new() };
        let (mut encrypted, mut ordinary): (Vec<_>, Vec<_>) =
            family.into_iter().partition(|&table| label::is_encrypted(table));
        encrypted.retain(|&table| !reshape::is_altering(table));
        for &table in &encrypted {
            let need = if origin::is_restored(table) { Need::Nothing } else { need(table) };
            if need == Need::Columns {
                pg::lock_exclusively(table, true);
            }
            reshape::begin(table, need);
        }
        ordinary.retain(|&table| may_make_series && !encrypt::is_plaintext_series(table));
        Self { encrypted, ordinary }
    }

    pub fn end(self) {
        self.encrypted.into_iter().for_each(|table| reshape::end(table, || encrypt::give_up(table)));
        self.ordinary.into_iter().filter(|&table| encrypt::is_plaintext_series(table)).for_each(encrypt::when_due);
    }
}

fn changes_columns(command: Ref<'_, AlterTableCmd>) -> bool {
    use AlterTableType::*;
    let kinds = [AT_AddColumn, AT_DropColumn, AT_AlterColumnType, AT_SetLogged, AT_SetUnLogged];
    kinds.contains(&command.subtype()) || Some(command.subtype()) == pg::SET_EXPRESSION
}

fn options_in(command: Ref<'_, AlterTableCmd>) -> Vec<Ref<'_, DefElem>> {
    command.def().into_iter().flat_map(Node::items).filter_map(Node::cast).collect()
}

/// What a statement sets in a table's label.
#[derive(Default)]
struct Settings {
    options: Vec<(String, Option<String>)>,
    /// Those of new columns, which the statement itself needs.
    of_columns: Options,
    /// Whether the parameter `timecrypt.tags` is among the options, which rewrites the rows if it must.
    names_tags: bool,
    hypertable: Options,
}

impl Settings {
    /// Says whether anything is left of `command` for PostgreSQL.
    fn take<'a>(&mut self, command: Ref<'a, AlterTableCmd>, memory: Memory<'a>) -> bool {
        let value =
            |option: Ref<'_, DefElem>| (option.defaction() != DefElemAction::DEFELEM_DROP).then(|| option.value());
        let given = || options_in(command).into_iter();
        match command.subtype() {
            AlterTableType::AT_GenericOptions => {
                self.options.extend(given().map(|option| (option.defname(), value(option))))
            }
            AlterTableType::AT_AlterColumnGenericOptions => {
                self.options
                    .extend(given().map(|of| (create::column_option(&command.name(), &of.defname()), value(of))));
            }
            AlterTableType::AT_SetRelOptions => {
                let own = create::options_of(given());
                self.names_tags |= pg::option(&own, "tags").is_some();
                self.options.extend(own.into_iter().map(|(name, value)| (name, Some(value))));
                self.hypertable.extend(timescale::parameters(given()));
                let others = List::of(memory, given().filter(|parameter| !create::is_own(parameter)));
                command.set_parameters(others);
                return !others.is_empty();
            }
            AlterTableType::AT_AddColumn => {
                let column = command.def().and_then(Node::cast);
                self.of_columns
                    .extend(column.into_iter().flat_map(|column| create::take_column_options(column, memory)));
                return true;
            }
            _ => return true,
        }
        false
    }

    fn apply(self, relation: Oid) {
        let is_given = |name: &str| self.options.iter().any(|(given, _)| given == name);
        // The store's parameters only say what the table was made with.
        if let Some(name) = checks::STORE_PARAMETERS.into_iter().chain(["unit"]).find(|name| is_given(name)) {
            report(error::NOT_SUPPORTED, format!("cannot alter the option \"{name}\" of an encrypted table"))
                .hint("Call timecrypt.add_statistics or timecrypt.set_retention. The other options of the store never change.")
                .raise();
        }
        if self.names_tags {
            pg::lock_exclusively(relation, true);
        }
        let before = self.names_tags.then(|| Shape::load(relation, pg::current_user()));
        label::change(relation, self.options.iter().map(|(name, value)| (name.as_str(), value.clone())));
        if let Some(before) = before {
            let tags = label::get(relation, "tags").unwrap_or_default();
            let is_listed = |number| declared::listed(&tags).any(|tag| tag == pg::column_name(relation, number));
            let after = Shape::load(relation, before.user);
            let is_wrong = |of: &&declared::Attribute| {
                after.role(of.number) == Some(if is_listed(of.number) { Role::Field } else { Role::Tag })
            };
            let changed: Vec<_> = before.attributes.iter().filter(is_wrong).collect();
            if !changed.is_empty() {
                rewrite::change_roles(&before, &changed, pg::writing_command());
            }
        }
        if ["tags", "time", "table_name"].into_iter().any(is_given) && !origin::is_restored(relation) {
            let shape = Shape::load(relation, pg::current_user());
            reshape::check(&shape, &shape.keys.iter().map(|(_, key)| key.clone()).collect::<Vec<_>>());
            checks::check_parameters(&shape, is_given);
        }
        timescale::set_parameters(relation, self.hypertable);
    }
}

pub fn table<'a>(statement: Ref<'a, AlterTableStmt>, is_part: bool, memory: Memory<'a>) -> Option<Plan<'a>> {
    let (relation, commands) = (statement.relation().lock_as_owner(statement.lock_mode())?, statement.cmds().to_vec());
    if commands.iter().any(|&command| changes_columns(command)) && !reshape::is_altering(relation) {
        refuse_changed_type(pg::row_type(relation));
    }
    if label::is_aggregate(relation) {
        return aggregates::alter(statement, relation, memory);
    } else if let Some(command) =
        commands.iter().find(|command| command.subtype() == AlterTableType::AT_SetAccessMethod)
    {
        // The gateway sets a table's label before its access method.
        let is_labelled = label::has(relation, "server");
        if (command.name() == "timecrypt") != is_labelled || (commands.len() > 1 && label::is_encrypted(relation)) {
            report(error::NOT_SUPPORTED, "cannot change whether a table is encrypted by its access method")
                .hint("create_hypertable encrypts a table. For a copy in plaintext, use CREATE TABLE AS in the schema \"local\".")
                .raise();
        } else if commands.len() == 1 {
            return None;
        }
    }
    let (copy, mut settings) = (statement.copy(memory), Settings::default());
    if label::is_encrypted(relation) {
        if copy.objtype() == ObjectType::OBJECT_FOREIGN_TABLE {
            copy.set_kind(ObjectType::OBJECT_TABLE);
        }
        let left: Vec<_> = copy.cmds().iter().filter(|&command| settings.take(command, memory)).collect();
        let constraints = left.iter().filter_map(|command| command.def()?.cast::<pg_sys::Constraint>());
        let foreign_keys = constraints.filter(|constraint| constraint.contype() == ConstrType::CONSTR_FOREIGN);
        foreign_keys.filter(|_| origin::is_restored(relation)).for_each(|key| key.set_unvalidated(true));
        copy.set_commands(List::of(memory, left));
    }
    // Every row has a time, and a reader of statistics could not look.
    let is_sure = |table: Oid, command: Ref<'_, AlterTableCmd>| {
        command.subtype() == AlterTableType::AT_SetNotNull && label::get(table, "time") == Some(command.name())
    };
    let need = |table: Oid| match () {
        () if commands.iter().any(|&command| changes_columns(command)) => Need::Columns,
        () if commands.iter().all(|&command| is_sure(table, command)) => Need::Nothing,
        () => Need::Rows,
    };
    let may_make_series = commands
        .iter()
        .any(|&command| changes_columns(command) || command.subtype() == AlterTableType::AT_DropConstraint);
    let watch = Watch::begin(relation, need, may_make_series && !is_part);
    if !settings.of_columns.is_empty() {
        label::change(relation, settings.of_columns.iter().map(|(name, value)| (name.as_str(), Some(value.clone()))));
    }
    Plan::run(copy).then(move || {
        watch.end();
        if label::is_encrypted(relation) && (!settings.options.is_empty() || !settings.hypertable.is_empty()) {
            settings.apply(relation);
        }
    })
}

/// No index of an encrypted table has anything to build, so none is built concurrently or chunk by chunk.
pub fn index<'a>(statement: Ref<'a, pg_sys::IndexStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    let mode = if statement.concurrent() { pg_sys::ShareUpdateExclusiveLock } else { pg_sys::ShareLock };
    let (relation, copy) = (statement.relation().lock_as_owner(mode)?, statement.copy(memory));
    let watch = Some(Watch::begin(relation, |_| Need::Rows, false)).filter(|watch| !watch.encrypted.is_empty())?;
    copy.set_concurrent(false);
    copy.set_options(List::of(memory, copy.options().iter().filter(|option| !timescale::is_of_timescaledb(option))));
    Plan::run(copy).then(|| watch.end())
}

/// What PostgreSQL has a relation for that a statement calls `kind`.
pub fn real_kind(kind: ObjectType::Type, relation: Oid) -> ObjectType::Type {
    match kind {
        ObjectType::OBJECT_FOREIGN_TABLE if label::is_encrypted(relation) => match pg::class(relation) {
            Some(class) if class.relkind as u8 == pg_sys::RELKIND_MATVIEW => ObjectType::OBJECT_MATVIEW,
            _ => ObjectType::OBJECT_TABLE,
        },
        ObjectType::OBJECT_MATVIEW if label::is_aggregate(relation) => ObjectType::OBJECT_VIEW,
        kind => kind,
    }
}

pub fn rename<'a>(statement: Ref<'a, pg_sys::RenameStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    if statement.renameType() == ObjectType::OBJECT_FOREIGN_SERVER {
        let (server, name) = (pg::server_named(&statement.object()?.name_parts().concat())?, statement.newname());
        let tables = sql::query::<Oid>(
            "SELECT id FROM timecrypt._tables WHERE server OPERATOR(pg_catalog.=) $1",
            &[server.into()],
        );
        return Plan::run(statement).then(move || {
            for table in tables {
                let renamed = |(option, value): (String, String)| {
                    if option == "server" { (option, name.clone()) } else { (option, value) }
                };
                label::put(table, &label::options(table).into_iter().map(renamed).collect());
            }
        });
    }
    let (name, copy) = (statement.relation()?, statement.copy(memory));
    let relation = match copy.renameType() {
        ObjectType::OBJECT_COLUMN => name.lock_as_owner(pg_sys::AccessExclusiveLock)?,
        _ => name.look_up()?,
    };
    if copy.renameType() == ObjectType::OBJECT_ATTRIBUTE {
        refuse_changed_type(pg::row_type(relation));
    }
    copy.set_kind(real_kind(copy.renameType(), relation));
    copy.set_relation_kind(real_kind(copy.relationType(), relation));
    let watch =
        (copy.renameType() == ObjectType::OBJECT_COLUMN).then(|| Watch::begin(relation, |_| Need::Columns, false));
    Plan::run(copy).then(|| watch.into_iter().for_each(Watch::end))
}

pub fn schema<'a>(statement: Ref<'a, pg_sys::AlterObjectSchemaStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    let (relation, copy) = (statement.relation()?.lock_as_owner(pg_sys::AccessExclusiveLock)?, statement.copy(memory));
    copy.set_kind(real_kind(copy.objectType(), relation));
    let watch = Watch::begin(relation, |_| Need::Nothing, true);
    Plan::run(copy).then(|| watch.end())
}

/// A comment can make a column a tag, until its first write.
pub fn comment<'a>(statement: Ref<'a, pg_sys::CommentStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    let name = statement.object().name_parts();
    match (statement.objtype(), &name[..]) {
        (kind @ (ObjectType::OBJECT_FOREIGN_TABLE | ObjectType::OBJECT_MATVIEW), name) => {
            let copy = statement.copy(memory);
            copy.set_kind(real_kind(kind, Name::of_parts(memory, name).look_up()?));
            Some(Plan::run(copy))
        }
        (ObjectType::OBJECT_COLUMN, [name @ .., _]) if !name.is_empty() => {
            let (table, name, is_tag) =
                (encrypted_table(Name::of_parts(memory, name)), name.join("."), statement.comment() == "tag");
            Plan::run(statement).then(move || match table {
                // Plans depend on roles. The store learns of a draft's role at the latest with its
                // first value, so a comment does not need the store, and a dump restores without it.
                Some(relation) => pg::invalidate_plans_of(relation),
                // Telegraf's schema is "public" unless it is told otherwise.
                None if is_tag => {
                    report(error::WARNING, format!("{name} is not an encrypted table, and keeps its rows in plaintext"))
                        .hint("In Telegraf, set schema = \"encrypted\".")
                        .warn()
                }
                None => {}
            })
        }
        _ => None,
    }
}

pub fn labels<'a>(statement: Ref<'a, pg_sys::AlterEnumStmt>) -> Option<Plan<'a>> {
    pg::type_named(statement.typeName())
        .filter(|_| !statement.oldVal().is_empty())
        .inspect(|&oid| refuse_changed_type(oid));
    None
}

/// Stored values are text, which a renamed label or another attribute would leave unreadable or wrong.
fn refuse_changed_type(oid: Oid) {
    if let Some(table) = sql::query::<String>("SELECT timecrypt._table_with_type($1)", &[oid.into()]).pop() {
        report(error::NOT_SUPPORTED, format!("cannot change a type whose values encrypted table {table} holds"))
            .hint("Make a new type, and change the column to it.")
            .raise();
    }
}
