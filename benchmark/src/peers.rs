//! What a plaintext hypertable can be given to make it fast, and an encrypted table beside one.

use timecrypt::Table;
use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::text;
use timecrypt_testkit::{Database, Store};

use crate::Result;
use crate::answers::Answer;
use crate::grid::Grid;
use crate::samples::{Samples, Unit, timed};
use crate::servers::{Plain, is_community, settle};

impl Plain {
    /// With the rows of `grid`, and no index.
    pub fn of(grid: &Grid) -> Result<Self> {
        let mut plain = Self::new(grid.table, &grid.columns())?;
        plain.fill_for_scans("FORMAT binary", &grid.binary(grid.steps())[..])?;
        Ok(plain)
    }

    pub fn execute(&self, sql: &str) -> Result {
        Ok(self.database.admin().batch_execute(sql)?)
    }

    /// Keeps the result of `select` as the relation `name` with an index: as a continuous aggregate,
    /// or as a table on the edition that has none.
    pub fn sum_up(&self, name: &str, select: &str, index: &str) -> Result {
        let relation = if is_community() {
            format!("MATERIALIZED VIEW {name} WITH (timescaledb.continuous, timescaledb.materialized_only) AS {select}")
        } else {
            format!("TABLE {name} AS {select} ORDER BY 1, 2")
        };
        self.execute(&format!("CREATE {relation}"))?;
        self.execute(&format!("CREATE INDEX ON {name} ({index})"))?;
        settle(&self.database)
    }

    /// Copies the hypertable `table` into the columnstore, as `copy`, and gives its bytes there.
    pub fn copy_to_columnstore(&self, table: &str, tag: &str, copy: &str) -> Result<f64> {
        self.execute(&format!(
            "CREATE TABLE {copy} (LIKE {table});
             SELECT create_hypertable('{copy}', 'time', create_default_indexes => false);
             INSERT INTO {copy} SELECT * FROM {table};
             ALTER TABLE {copy} SET (timescaledb.compress, timescaledb.compress_segmentby = '{tag}');
             SELECT compress_chunk(chunk) FROM show_chunks('{copy}') AS chunk"
        ))?;
        self.execute(&format!("VACUUM ANALYZE {copy}"))?;
        Ok(text(&mut self.database.admin(), &format!("SELECT hypertable_size('{copy}')")).parse()?)
    }
}

/// An encrypted table, open in the library and in a session of the gateway.
pub struct Encrypted {
    pub table: Table,
    session: postgres::Client,
    pub gateway: Gateway,
}

impl Encrypted {
    /// With the rows of `grid`, after the maintenance that the gateway's worker would do.
    pub fn of(grid: &Grid) -> Result<Self> {
        Self::within(Store::new(), grid)
    }

    pub fn within(store: Store, grid: &Grid) -> Result<Self> {
        let gateway = Gateway::within(Database::new("TIMECRYPT_TEST_GATEWAY"), store);
        let table = gateway.store.owner.client().create_table(&grid.spec())?;
        grid.write(&table, grid.steps())?;
        table.maintain()?;
        settle(&gateway.store.database)?;
        let mut session = gateway.sql();
        session.batch_execute("IMPORT FOREIGN SCHEMA timecrypt FROM SERVER store INTO encrypted")?;
        Ok(Self { table, session, gateway })
    }

    /// Through the gateway.
    pub fn answer(&mut self, sql: &str) -> Result<Answer> {
        Answer::of_sql(&mut self.session, sql)
    }

    /// Times each case in turn with its peer: with the gateway's cache on and empty, and then when it is asked for
    /// the third time. The first case only warms the servers.
    pub fn cold_and_warm(&mut self, plain: &mut Plain, cases: &[[&str; 2]]) -> Result<[[Samples; 2]; 2]> {
        self.cold_and_warm_with(plain, cases, |_, _| Ok(()))
    }

    /// Likewise, and calls `change` just before each warm run.
    pub fn cold_and_warm_with(
        &mut self,
        plain: &mut Plain,
        cases: &[[&str; 2]],
        mut change: impl FnMut(&Self, &mut Plain) -> Result,
    ) -> Result<[[Samples; 2]; 2]> {
        let mut all = [(); 2].map(|()| [Unit::Seconds; 2].map(Samples::new));
        let (table, tidy) =
            (self.table.name(), if cases[0][0].contains("ORDER BY") { |answer| answer } else { Answer::sorted });
        let emptying = format!("SET timecrypt.cache_size TO 0; SELECT FROM {table} LIMIT 0");
        for (index, &[sql, peer]) in cases.iter().enumerate() {
            self.session.batch_execute("SET timecrypt.cache_size TO '64MB'")?;
            for (both, is_warm) in all.iter_mut().zip([false, true]) {
                if is_warm {
                    self.answer(sql)?;
                    change(self, plain)?;
                }
                let ((ours, answer), (theirs, expected)) = (timed(|| self.answer(sql))?, timed(|| plain.answer(peer))?);
                tidy(answer).assert_agrees(&tidy(expected));
                both.iter_mut()
                    .zip([ours, theirs])
                    .filter(|_| index > 0)
                    .for_each(|(samples, seconds)| samples.add(seconds));
            }
            self.session.batch_execute(&emptying)?;
        }
        Ok(all)
    }
}

/// Times a query and its peer in turn on each case, and compares their answers. The first case
/// only warms the caches, and no case is repeated for its own sake.
pub fn in_turn<C>(
    cases: &[C],
    encrypted: impl FnMut(&C) -> Result<Answer>,
    peer: impl FnMut(&C) -> Result<Answer>,
) -> Result<[Samples; 2]> {
    in_turn_with(|answer| answer, cases, encrypted, peer)
}

/// Like [`in_turn`], and compares what `tidy` makes of the answers. That is not timed.
pub fn in_turn_with<C>(
    tidy: fn(Answer) -> Answer,
    cases: &[C],
    mut encrypted: impl FnMut(&C) -> Result<Answer>,
    mut peer: impl FnMut(&C) -> Result<Answer>,
) -> Result<[Samples; 2]> {
    let mut both = [Unit::Seconds; 2].map(Samples::new);
    for (index, case) in cases.iter().enumerate() {
        let ((ours, answer), (theirs, expected)) = (timed(|| encrypted(case))?, timed(|| peer(case))?);
        tidy(answer).assert_agrees(&tidy(expected));
        both.iter_mut().zip([ours, theirs]).filter(|_| index > 0).for_each(|(samples, seconds)| samples.add(seconds));
    }
    Ok(both)
}
