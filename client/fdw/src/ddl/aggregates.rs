//! The statements for continuous aggregates of encrypted tables. `aggregates.sql` has what they do.

use super::{Plan, timescale};
use crate::error::{self, report};
use crate::pg::{self, Call, List, Memory, Node, Ref};
use crate::{label, life, sql};
use pgrx::pg_sys::{self, AlterTableStmt, AlterTableType, CreateTableAsStmt, ObjectType, Oid};

/// The encrypted table or aggregate that a query reads.
pub fn source_of(statement: Ref<'_, CreateTableAsStmt>) -> Option<Oid> {
    let mut tables = statement.query().cast::<pg_sys::Query>()?.rtable().iter().map(|entry| entry.relid());
    tables.find(|&table| label::is_encrypted(table) || label::is_aggregate(table))
}

/// The width of a call of `time_bucket` and its zone, as SQL.
fn bucket(expression: Node<'_>) -> Option<(String, Option<String>)> {
    let Call { arguments, .. } =
        expression.call().filter(|call| pg::known_function(call.function).as_deref() == Some("time_bucket"))?;
    let mut arguments =
        arguments.into_iter().map(|of| of.cast::<pg_sys::NamedArgExpr>().map_or(of, |named| named.arg()));
    Some((arguments.next()?.to_sql(), arguments.find(|of| of.result_type() == pg_sys::TEXTOID).map(Node::to_sql)))
}

pub fn create<'a>(statement: Ref<'a, CreateTableAsStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    let (into, query) = (statement.into(), statement.query().cast::<pg_sys::Query>()?);
    let mut parameters = timescale::parameters(into.options().iter());
    let (_, is_continuous) = parameters.extract_if(.., |(name, _)| name == "continuous").next()?;
    let source = source_of(statement).filter(|_| !matches!(&*is_continuous.to_lowercase(), "false" | "off" | "0"))?;
    let (schema, name) = (into.rel().creation_schema(), into.rel().relname());
    if statement.if_not_exists() && pg::relation_named(schema, &name).is_some() {
        pgrx::notice!("continuous aggregate \"{name}\" already exists, skipping");
        return Some(Plan::NOTHING);
    }
    let is_grouped = |target: &Ref<'_, pg_sys::TargetEntry>| {
        query.groupClause().iter().any(|key| key.tleSortGroupRef() == target.ressortgroupref())
    };
    let keys: Vec<_> = query.targetList().iter().filter(|target| !target.resjunk()).filter(is_grouped).collect();
    let Some((time, (width, zone))) =
        keys.iter().find_map(|key| Some((key.resno(), bucket(query.ungrouped(key.expr()))?)))
    else {
        report(error::NOT_SUPPORTED, "continuous aggregate view must include a valid time bucket function")
            .hint("Select a time_bucket, and group by it.")
            .raise()
    };
    let (keys, columns): (Vec<_>, Vec<_>) =
        (keys.iter().map(|key| key.resno()).collect(), into.colNames().iter().map(|name| name.sval()).collect());
    let has_all_keys = keys.len() == query.groupClause().iter().count();
    let (definition, has_data) = (query.to_sql(memory), !into.skipData());
    Plan::NOTHING.then(move || {
        pg::check_may_write("CREATE MATERIALIZED VIEW");
        let (names, values): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
        let arguments = [
            source.into(),
            schema.into(),
            name.into(),
            columns.into(),
            definition.into(),
            keys.into(),
            time.into(),
            width.into(),
            zone.into(),
            names.into(),
            values.into(),
            has_data.into(),
            has_all_keys.into(),
        ];
        sql::run(
            "SELECT timecrypt._create_aggregate($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)",
            &arguments,
        );
    })
}

pub fn alter<'a>(statement: Ref<'a, AlterTableStmt>, view: Oid, memory: Memory<'a>) -> Option<Plan<'a>> {
    let (copy, mut parameters) = (statement.copy(memory), Vec::new());
    let is_left = |command: &Ref<'a, pg_sys::AlterTableCmd>| {
        let given = command.def().filter(|_| command.subtype() == AlterTableType::AT_SetRelOptions);
        let own = timescale::parameters(given.into_iter().flat_map(Node::items).filter_map(Node::cast));
        (own.is_empty(), parameters.extend(own)).0
    };
    copy.set_commands(List::of(memory, copy.cmds().iter().filter(is_left).collect::<Vec<_>>()));
    copy.set_kind(ObjectType::OBJECT_VIEW);
    life::check_owner(view);
    Plan::run(copy).then(move || {
        let (names, values): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
        sql::run(
            "SELECT timecrypt._alter_aggregate($1::pg_catalog.regclass, $2, $3)",
            &[view.into(), names.into(), values.into()],
        );
    })
}
