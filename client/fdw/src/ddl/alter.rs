//! ALTER TABLE and COMMENT on encrypted tables.

use super::create::constraints;
use super::{Runner, checks, encrypted_table, timescale};
use crate::error::{self, report};
use crate::pg::{self, Name, Node, Ref};
use crate::shape::Shape;
use crate::transaction::{self, Change};
use crate::{life, options, version};
use pgrx::pg_sys::{self, AlterTableType, ConstrType, ObjectType, Oid};

fn refuse(what: &str, hint: &str) -> ! {
    report(error::NOT_SUPPORTED, format!("cannot {what} of an encrypted table")).hint(hint).raise()
}

/// Checks the table's columns now, and has them reach the store at commit. The caller holds a lock on the table.
fn changed(relation: Oid) {
    let shape = Shape::load(relation, pg::current_user());
    transaction::check_may_change(&shape.remote);
    shape.remote.check(shape.table.check_drafts(&shape.drafts));
    transaction::record(Change::Alter(relation));
}

/// A serial column gets its default and its NOT NULL only after the statement has passed here, and a domain has its own.
fn fills_itself(definition: Node<'_>) -> bool {
    let Some(name) = definition.cast::<pg_sys::ColumnDef>().and_then(|column| column.typeName()) else { return false };
    let is_serial = matches!(name.names().to_vec()[..], [name]
        if matches!(&*name.sval(), "smallserial" | "serial2" | "serial" | "serial4" | "bigserial" | "serial8"));
    is_serial || name.look_up().is_some_and(|oid| checks::ask::<bool>("_shuns_null", oid) == Some(true))
}

/// Until a table is in the store, a new column could take the place of its time.
fn keep_time(relation: Oid) {
    let sql = "SELECT timecrypt._set_option(t, 'time', (timecrypt._columns(t, 'time'))[1]) \
               FROM CAST($1 AS pg_catalog.regclass) AS t";
    pgrx::Spi::run_with_args(sql, &[relation.into()])
        .unwrap_or_else(|cause| pgrx::error!("cannot keep the time: {cause}"));
}

pub fn table(statement: Ref<'_, pg_sys::AlterTableStmt>, runner: Runner<'_>) -> bool {
    let commands = statement.cmds().to_vec();
    let mut attaching = commands.iter().filter(|command| command.subtype() == AlterTableType::AT_AttachPartition);
    let attached = attaching.find_map(|command| command.def()?.cast::<pg_sys::PartitionCmd>());
    let name = attached.map_or(statement.relation(), |attached| attached.name());
    let Some(relation) = encrypted_table(name) else { return false };
    if commands.iter().all(|command| command.subtype() == AlterTableType::AT_SetRelOptions) {
        life::owned(&pg::open(relation));
        timescale::set_parameters(relation, commands.into_iter().flat_map(timescale::parameters));
        return true;
    }
    let (mut adds_columns, mut options) = (false, Vec::new());
    // CREATE FOREIGN TABLE sets its columns' options this way.
    let may_constrain =
        commands.iter().any(|&command| command.subtype() != AlterTableType::AT_AlterColumnGenericOptions);
    for command in commands {
        match command.subtype() {
            AlterTableType::AT_AddColumn => {
                // The rows that exist would have to get the value, and would show NULL.
                let is_harmless = |&kind: &_| matches!(kind, ConstrType::CONSTR_NULL | ConstrType::CONSTR_CHECK);
                if command
                    .def()
                    .is_some_and(|column| fills_itself(column) || !constraints(column).iter().all(is_harmless))
                {
                    refuse(
                        "give a default or NOT NULL to a new column",
                        "Add the column, and then use ALTER COLUMN ... SET DEFAULT.",
                    );
                }
                adds_columns = true;
            }
            AlterTableType::AT_GenericOptions => {
                let given = command.def().into_iter().flat_map(Node::items);
                let names = given.filter_map(Node::cast::<pg_sys::DefElem>).map(|option| option.defname());
                options.extend(names.filter(|name| !options::NOTED.contains(&name.as_str())));
                // The store's parameters only say what the table was made with.
                if let Some(name) = options.iter().find(|name| checks::STORE_PARAMETERS.contains(&name.as_str())) {
                    refuse(
                        &format!("alter the option \"{name}\""),
                        "Call timecrypt.add_statistics or timecrypt.set_retention. The other options of the store never change.",
                    );
                }
            }
            AlterTableType::AT_DropColumn => refuse("drop a column", "Hide it with a view."),
            AlterTableType::AT_AlterColumnType => {
                refuse("change the type of a column", "Add a new column, or cast it in a view.")
            }
            // PostgreSQL would not compute the new expression for the rows that exist.
            kind if Some(kind) == pg::SET_EXPRESSION => {
                refuse("change the expression of a column", "Compute the new value in a view.")
            }
            _ => {}
        }
    }
    if adds_columns && transaction::creates(relation) {
        keep_time(relation);
    }
    // A dump is restored without the store.
    let known = (!pg::is_restoring() && may_constrain).then(|| checks::constraints_of(relation));
    runner.run(statement);
    pg::next_command();
    if adds_columns || options.iter().any(|name| name == "tags") {
        changed(relation);
    }
    if !options.is_empty() {
        checks::check_parameters(&Shape::load(relation, pg::current_user()), |name| {
            options.iter().any(|given| given == name)
        });
    }
    known.inspect(|known| checks::check_constraints(relation, known));
    true
}

/// A comment can make a column a tag, until its first write.
pub fn comment<'a>(statement: Ref<'a, pg_sys::CommentStmt>, runner: Runner<'a>) -> bool {
    let name = statement.object().name_parts();
    let table = |name: &[String]| encrypted_table(Name::of_parts(runner.memory, name));
    match (statement.objtype(), &name[..]) {
        (ObjectType::OBJECT_TABLE, name) if table(name).is_some() => {
            runner.run(statement.on_foreign_table(runner.memory));
        }
        (ObjectType::OBJECT_COLUMN, [name @ .., _]) if !name.is_empty() => {
            runner.run(statement);
            if let Some(relation) = table(name) {
                // Plans depend on roles. The store learns of a draft's role at the latest with its
                // first value, so a comment does not need the store, and a dump restores without it.
                pg::invalidate_plans_of(relation);
            } else if statement.comment() == "tag" {
                // Telegraf's schema is "public" unless it is told otherwise.
                let table = name.join(".");
                report(error::WARNING, format!("{table} is not an encrypted table, and keeps its rows in plaintext"))
                    .hint("In Telegraf, set schema = \"encrypted\".")
                    .warn();
            }
        }
        _ => return false,
    }
    true
}

pub fn refuse_renamed_column(statement: Node<'_>) {
    let rename =
        statement.cast::<pg_sys::RenameStmt>().filter(|rename| rename.renameType() == ObjectType::OBJECT_COLUMN);
    if rename.is_some_and(|rename| rename.relation().and_then(encrypted_table).is_some()) {
        refuse("rename a column", "Give it another name in a view.");
    }
}

/// Stored values are text, which a renamed label or another attribute would leave unreadable or wrong. And
/// PostgreSQL checks a domain's new constraint against no foreign table.
pub fn refuse_changed_type(statement: Node<'_>) {
    let changed = if let Some(alter) = statement.cast::<pg_sys::AlterEnumStmt>() {
        pg::type_named(alter.typeName()).filter(|_| !alter.oldVal().is_empty())
    } else if let Some(alter) = statement.cast::<pg_sys::AlterDomainStmt>() {
        pg::type_named(alter.typeName()).filter(|_| b"COV".contains(&(alter.subtype() as u8)) && !pg::is_restoring())
    } else if let Some(alter) = statement.cast::<pg_sys::AlterTableStmt>() {
        let kinds = [AlterTableType::AT_AddColumn, AlterTableType::AT_DropColumn, AlterTableType::AT_AlterColumnType];
        let changes_attributes = alter.cmds().iter().any(|command| kinds.contains(&command.subtype()));
        alter.relation().look_up().filter(|_| changes_attributes).map(pg::row_type)
    } else {
        None
    };
    let changed = changed.filter(|_| version::is_current());
    if let Some(table) = changed.and_then(|oid| checks::ask::<String>("_table_with_type", oid)) {
        report(error::NOT_SUPPORTED, format!("cannot change a type whose values encrypted table {table} holds"))
            .hint("Make a new type, and a new column of it.")
            .raise();
    }
}
