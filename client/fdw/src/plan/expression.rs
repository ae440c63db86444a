//! What the planner's parts ask of any expression.

use crate::pg::Node;
use crate::shape::Shape;
use pgrx::pg_sys::{self, AttrNumber, Oid};
use timecrypt::Role;

/// PostgreSQL's B-tree families for dates and times, floats and integers.
pub const DATETIME_OPS: Oid = Oid::from_u32(434);
pub const FLOAT_OPS: Oid = Oid::from_u32(1970);
pub const INTEGER_OPS: Oid = Oid::from_u32(1976);

/// The columns that `expression` uses, if it gives one result for the same values throughout a scan.
pub fn stable_columns(expression: Node<'_>) -> Option<Vec<AttrNumber>> {
    let (mut columns, mut is_plain) = (Vec::new(), true);
    expression.walk(|node| {
        columns.extend(node.column());
        is_plain &= node.type_() != pg_sys::NodeTag::T_PlaceHolderVar;
        true
    });
    (is_plain && !expression.is_volatile_or_has_subplans()).then_some(columns)
}

pub fn is_constant(expression: Node<'_>) -> bool {
    stable_columns(expression).is_some_and(|columns| columns.is_empty())
}

pub fn uses_only_tags(expression: Node<'_>, shape: &Shape) -> bool {
    stable_columns(expression)
        .is_some_and(|columns| columns.iter().all(|&column| shape.role(column) == Some(Role::Tag)))
}

/// Expressions for the executor, each known by its index.
#[derive(Clone, Default)]
pub struct Expressions<'a>(pub Vec<Node<'a>>);

impl<'a> Expressions<'a> {
    pub fn add(&mut self, expression: Node<'a>) -> usize {
        self.0.push(expression);
        self.0.len() - 1
    }
}
