//! ALTER TABLE and COMMENT on encrypted tables.

use super::create::constraints;
use super::{Run, encrypted_table, parameters};
use crate::error::{self, report};
use crate::shape::Shape;
use crate::transaction::{self, Change};
use crate::{major, pg};
use pgrx::pg_sys::{self, AlterTableType, ConstrType, Node, ObjectType, Oid};

fn refuse(what: &str, hint: &str) -> ! {
    report(error::NOT_SUPPORTED, format!("cannot {what} of an encrypted table")).hint(hint).raise()
}

/// Checks the table's columns now, and has them reach the store at commit. The caller holds a lock on it.
unsafe fn changed(relation: Oid) {
    let shape = Shape::load(relation, pg::current_user());
    transaction::check_may_change(&shape.remote);
    shape.remote.check(shape.table.check_drafts(&shape.drafts));
    transaction::record(Change::Alter(relation));
}

/// Such a column gets its default and its NOT NULL only after the statement has passed here.
unsafe fn is_serial(definition: *mut Node) -> bool {
    let name = pg::node::<pg_sys::ColumnDef>(definition).and_then(|column| column.typeName.as_ref());
    let name = name.map(|name| pg::text(pg_sys::NameListToString(name.names))).unwrap_or_default();
    matches!(&*name, "smallserial" | "serial2" | "serial" | "serial4" | "bigserial" | "serial8")
}

pub unsafe fn table(statement: &mut pg_sys::AlterTableStmt, run: Run<'_>) -> bool {
    let commands = pg::items::<pg_sys::AlterTableCmd>(statement.cmds);
    let attached = commands.iter().filter(|&&command| (*command).subtype == AlterTableType::AT_AttachPartition);
    let attached = attached
        .filter_map(|&command| pg::node::<pg_sys::PartitionCmd>((*command).def))
        .map(|attach| attach.name)
        .next();
    let Some(relation) = encrypted_table(attached.unwrap_or(statement.relation)) else { return false };
    let (mut adds_columns, mut options) = (false, Vec::new());
    // CREATE FOREIGN TABLE sets its columns' options this way.
    let may_constrain =
        commands.iter().any(|&command| (*command).subtype != AlterTableType::AT_AlterColumnGenericOptions);
    for command in commands {
        match (*command).subtype {
            AlterTableType::AT_AddColumn => {
                // The rows that exist would have to get the value, and would show NULL.
                let is_harmless = |&kind: &_| matches!(kind, ConstrType::CONSTR_NULL | ConstrType::CONSTR_CHECK);
                if is_serial((*command).def) || !constraints((*command).def).iter().all(is_harmless) {
                    refuse(
                        "give a default or NOT NULL to a new column",
                        "Add the column, and then use ALTER COLUMN ... SET DEFAULT.",
                    );
                }
                adds_columns = true;
            }
            AlterTableType::AT_GenericOptions => {
                let names = pg::items::<pg_sys::DefElem>((*command).def.cast())
                    .into_iter()
                    .map(|option| pg::text((*option).defname));
                options.extend(names.filter(|name| name != crate::origin::OPTION));
                // They only say what the table was made with.
                if let Some(name) = options.iter().find(|name| parameters::OF_STORE.contains(&name.as_str())) {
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
            // PostgreSQL would not compute it for the rows that exist.
            kind if Some(kind) == major::SET_EXPRESSION => {
                refuse("change the expression of a column", "Compute the new value in a view.")
            }
            _ => {}
        }
    }
    // A dump, which turns off the check of functions, is restored without the store.
    let known = (pg_sys::check_function_bodies && may_constrain).then(|| super::constraints::of(relation));
    run(std::ptr::from_mut(statement).cast());
    pg_sys::CommandCounterIncrement();
    if adds_columns {
        changed(relation);
    }
    if !options.is_empty() {
        parameters::check(&Shape::load(relation, pg::current_user()), |name| options.iter().any(|given| given == name));
    }
    known.inspect(|known| super::constraints::validate(relation, known));
    true
}

/// A comment can make a column a tag, until its first write.
pub unsafe fn comment(statement: &mut pg_sys::CommentStmt, run: Run<'_>) -> bool {
    let name = pg::node::<pg_sys::List>(statement.object).map(|name| pg::items::<Node>(name)).unwrap_or_default();
    let table = |name: &[*mut Node]| encrypted_table(pg_sys::makeRangeVarFromNameList(pg::list(name.iter().copied())));
    match (statement.objtype, &name[..]) {
        (ObjectType::OBJECT_TABLE, name) if table(name).is_some() => {
            let foreign = pg::copy(statement);
            (*foreign).objtype = ObjectType::OBJECT_FOREIGN_TABLE;
            run(foreign.cast());
        }
        (ObjectType::OBJECT_COLUMN, [name @ .., _]) if !name.is_empty() => {
            run(std::ptr::from_mut(statement).cast());
            if let Some(relation) = table(name) {
                // Plans depend on roles. The store learns of a draft's role at the latest with its
                // first value, so a comment does not need the store, and a dump restores without it.
                pg_sys::CacheInvalidateRelcacheByRelid(relation);
            } else if pg::text(statement.comment) == "tag" {
                // Telegraf's schema is "public" unless it is told otherwise.
                let table = pg::text(pg_sys::NameListToString(pg::list(name.iter().copied())));
                report(error::WARNING, format!("{table} is not an encrypted table, and keeps its rows in plaintext"))
                    .hint("In Telegraf, set schema = \"encrypted\".")
                    .warn();
            }
        }
        _ => return false,
    }
    true
}

pub unsafe fn refuse_renamed_column(statement: *mut Node) {
    let rename =
        pg::node::<pg_sys::RenameStmt>(statement).filter(|rename| rename.renameType == ObjectType::OBJECT_COLUMN);
    if rename.is_some_and(|rename| encrypted_table(rename.relation).is_some()) {
        refuse("rename a column", "Give it another name in a view.");
    }
}
