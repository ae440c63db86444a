//! Asking the store to pack old partitions. That changes no ciphertext, and so no answer.

use crate::error::Result;
use crate::session::Session;
use crate::table::Table;
use std::time::Duration;
use tokio_postgres::types::Type;

impl Table {
    /// Has the store move the partitions that ended at least `age` ago to TimescaleDB's columnstore,
    /// and gives their number. That takes the Community edition, and the role that owns the table there.
    pub fn move_to_columnstore(&self, age: Duration) -> Result<u64> {
        // One in each transaction, since readers and writers wait for it.
        let call = self.call("move_to_columnstore($1, make_interval(secs => $2), at_most => 1)");
        let (call, mut session, mut moved) =
            (call.bind(Type::FLOAT8, age.as_secs_f64()), Session::new(self.client()), 0);
        loop {
            let mut has_moved = false;
            session.query(call.clone(), |row| row.get(0).map(|count: i32| has_moved = count > 0))?;
            if !has_moved {
                return Ok(moved);
            }
            moved += 1;
        }
    }
}
