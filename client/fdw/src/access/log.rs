//! The rows that have a `ctid` in this transaction, and which of them it has changed.

use crate::error::OrRaise;
use crate::pg;
use crate::rows::{Layout, Record};
use pgrx::pg_sys::{CommandId, Oid, SubTransactionId};
use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use timecrypt::{RowLog, Value};

/// How a row came to be in the log.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// A scan has read it from the store.
    Stored,
    /// A scan has read it from the spool.
    Pending,
    /// A scan has read only some of its columns.
    Partial,
    /// It has the key of a row that is to be inserted.
    Found,
    /// It was read from the store while its lock was held.
    Latest,
    Written,
}

const ORIGINS: [Origin; 6] =
    [Origin::Stored, Origin::Pending, Origin::Partial, Origin::Found, Origin::Latest, Origin::Written];

pub struct Entry {
    pub layout: Rc<Layout>,
    pub record: Record<'static>,
    pub origin: Origin,
    /// How many equal rows its scan had given before it.
    pub copy: u32,
    /// The first command that could change it.
    pub since: CommandId,
}

/// A hash of a row's table, its values and its copy.
pub type Fingerprint = [u32; 3];

pub fn fingerprint(relation: Oid, record: &[Value<'_>], copy: u32) -> Fingerprint {
    let (mut bytes, mut hasher) = (Vec::new(), DefaultHasher::new());
    record.iter().for_each(|value| RowLog::encode(value, &mut bytes));
    (relation.to_u32(), copy, bytes).hash(&mut hasher);
    let first = hasher.finish();
    hasher.write_u8(0);
    [first as u32, (first >> 32) as u32, hasher.finish() as u32]
}

/// A row that `SELECT … FOR UPDATE` has locked.
#[derive(Clone, Copy)]
pub struct Held {
    pub relation: Oid,
    pub user: Oid,
    pub number: u64,
}

#[derive(Default)]
struct Log {
    rows: RowLog,
    layouts: Vec<Rc<Layout>>,
    /// The command that has last changed each row.
    changed: HashMap<Fingerprint, CommandId>,
    /// The commands that have changed rows, each with its subtransaction.
    commands: Vec<(SubTransactionId, CommandId)>,
    held: Vec<(SubTransactionId, Held)>,
}

thread_local! {
    static LOG: RefCell<Log> = RefCell::default();
}

/// Gives the row's number.
pub fn add(layout: &Rc<Layout>, record: &[Value<'_>], origin: Origin, (copy, since): (u32, CommandId)) -> u64 {
    let pushed = LOG.with_borrow_mut(|Log { rows, layouts, .. }| {
        // A long transaction has a layout for each statement, and few that differ.
        let is_it = |known: &Rc<Layout>| Rc::ptr_eq(known, layout) || known == layout;
        let index = layouts.iter().rposition(is_it).unwrap_or_else(|| (layouts.len(), layouts.push(layout.clone())).0);
        layouts[index] = layout.clone();
        let head = [index as i64, origin as i64, copy.into(), since.into()].map(Value::Int);
        rows.push(head.iter().chain(record))
    });
    pushed.or_raise()
}

pub fn get(number: u64) -> Entry {
    let mut record = LOG.with_borrow_mut(|log| log.rows.get(number & !pg::WAS_LOCKED)).or_raise();
    let [Value::Int(layout), Value::Int(origin), Value::Int(copy), Value::Int(since), ..] = record[..] else {
        pgrx::error!("no row of an encrypted table has this ctid")
    };
    record.drain(..4);
    let layout = LOG.with_borrow(|log| log.layouts[layout as usize].clone());
    Entry { layout, record, origin: ORIGINS[origin as usize], copy: copy as u32, since: since as CommandId }
}

impl Entry {
    /// The command that has updated or deleted it since it was logged.
    pub fn changed_by(&self, relation: Oid) -> Option<CommandId> {
        let find = |log: &Log| log.changed.get(&fingerprint(relation, &self.record, self.copy)).copied();
        LOG.with_borrow(|log| (!log.changed.is_empty()).then(|| find(log))?).filter(|&command| command >= self.since)
    }

    pub fn note_change(&self, relation: Oid, by: (SubTransactionId, CommandId)) {
        LOG.with_borrow_mut(|log| {
            log.changed.insert(fingerprint(relation, &self.record, self.copy), by.1);
            log.commands.extend((log.commands.last() != Some(&by)).then_some(by));
        });
    }
}

pub fn hold(held: Held) {
    let subtransaction = pg::subtransaction();
    LOG.with_borrow_mut(|log| log.held.push((subtransaction, held)));
}

pub fn take_held() -> Vec<Held> {
    LOG.with_borrow_mut(|log| log.held.drain(..).map(|(_, held)| held).collect())
}

pub fn roll_back(aborted: SubTransactionId) {
    if aborted == 0 {
        return drop(LOG.take());
    }
    LOG.with_borrow_mut(|log| {
        log.held.retain(|(subtransaction, _)| *subtransaction < aborted);
        let undone = log.commands.extract_if(.., |(subtransaction, _)| *subtransaction >= aborted);
        if let Some(first) = undone.map(|(_, command)| command).min() {
            log.changed.retain(|_, command| *command < first);
        }
    });
}
