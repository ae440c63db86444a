//! Where a table's rows are, and how to fetch them by stream and time.

use crate::clock::{Clock, FIRST_SECOND};
use crate::error::raise;
use crate::spi::{Argument, Plan, Row};
use pgrx::PgSqlErrorCode;
use pgrx::spi::quote_identifier;
use std::ops::{ControlFlow, Range};
use timecrypt_core::ids::{ColumnId, StreamId, Window};
use timecrypt_core::ladder;

/// A plan for a rollup serves the time of this many partitions of the digests.
const ROLLUP_PARTITIONS: i64 = 10;
/// A plan takes memory for each partition, so a wider one is not kept.
const MOST_KEPT_PARTITIONS: i64 = 16;

/// Windows of one stream to fetch.
pub type Wanted = (StreamId, Range<Window>);

/// A query of a hypertable or a rollup.
#[derive(Clone, Copy)]
pub struct Fetch<'a> {
    pub relation: &'a str,
    /// What follows the stream in each row, with a comma before each value.
    pub select: &'a str,
    /// A snapshot can see a commit just before the news that it added a partition, so whoever keeps
    /// plans must check that nothing is missing.
    pub plan: Plan,
    /// Whether each stream's rows come from the last to the first.
    pub is_backward: bool,
}

pub struct Layout {
    schema: String,
    pub clock: Clock,
    /// The quoted name of each column id that is stored.
    columns: Vec<Option<String>>,
}

impl Layout {
    pub fn load(table_id: &[u8]) -> Self {
        // A call of a function with its own `search_path` costs a fifth of a small read, so it is made only to fail.
        let sql = "SELECT schema_name::text, window_seconds, columns FROM timecrypt.catalog WHERE id = $1 \
                   AND (current_setting('timescaledb.restoring', true) = 'off' OR timecrypt._is_ready())";
        let mut layout = None;
        Plan::Kept.for_all_rows(sql, &[Argument::new(table_id)], |row| {
            let columns: Vec<Option<String>> = row.get(2).unwrap_or_default();
            layout = Some(Self {
                schema: quote_identifier(row.get::<String>(0).unwrap_or_default()),
                clock: Clock::new(row.get(1).unwrap_or_default()),
                columns: columns.into_iter().map(|name| name.map(quote_identifier)).collect(),
            });
        });
        layout.unwrap_or_else(|| {
            let detail = format!("No table has the id {}.", hex::encode(table_id));
            raise(PgSqlErrorCode::ERRCODE_UNDEFINED_TABLE, "encrypted table does not exist".into(), detail, None)
        })
    }

    /// Fails if partitions have gone or moved to the columnstore since the snapshot was taken. None can
    /// once the heads have been read.
    pub fn check_snapshot(&self) {
        let sql = format!("SELECT time FROM {}", self.relation("placed"));
        if Plan::Kept.for_each_row(&sql, &[], |_| ControlFlow::Break(())).is_continue() {
            let message =
                "a partition has been dropped or has moved to the columnstore since the snapshot was taken".into();
            let detail = "The snapshot would miss its rows.".into();
            raise(PgSqlErrorCode::ERRCODE_T_R_SERIALIZATION_FAILURE, message, detail, Some("Read again."));
        }
    }

    pub fn relation(&self, name: &str) -> String {
        format!("{}.{name}", self.schema)
    }

    /// A select list of `bytea` values, with a comma before each. A column that was added after
    /// this snapshot was taken is NULL.
    pub fn select(&self, columns: &[ColumnId]) -> String {
        let name = |id: &ColumnId| self.columns.get(usize::from(id.0)).and_then(Option::as_deref).unwrap_or("NULL");
        columns.iter().map(|id| format!(", {}::bytea", name(id))).collect()
    }

    /// Like [`Self::select`], from an array by column id.
    pub fn select_from(array: &str, columns: &[ColumnId]) -> String {
        columns.iter().map(|id| format!(", {array}[{}]", u32::from(id.0) + 1)).collect()
    }

    /// A condition that holds in `windows` of `relation`, and that leaves out its other partitions.
    ///
    /// Planning takes time for every partition within a query's constant bounds, and so does each
    /// run. These bounds are the borders of partitions, so one plan serves all reads between them.
    /// It also gives how to plan the query.
    fn around(&self, Fetch { relation, plan, .. }: Fetch<'_>, windows: &Range<Window>) -> (String, Plan) {
        let width = match relation {
            "chunks" | "digests" => self.partition(),
            _ => ROLLUP_PARTITIONS * self.partition(),
        };
        let (start, end) = (self.clock.since_1970(windows.start), self.clock.since_1970(windows.end));
        let [from, to] =
            [start, end + width - 1].map(|seconds| (seconds - seconds.rem_euclid(width)).max(FIRST_SECOND));
        let plan = if (to - from) / width <= MOST_KEPT_PARTITIONS { plan } else { Plan::Once };
        (format!("time >= to_timestamp({from}) AND time < to_timestamp({to})"), plan)
    }

    /// In seconds.
    fn partition(&self) -> i64 {
        ladder::partition(self.clock.seconds()) as i64
    }

    /// Visits each wanted row once. Each turn of a lateral join takes time for every partition, so
    /// there is one query for each cluster of ranges.
    pub fn fetch(
        &self,
        fetch: Fetch<'_>,
        wanted: Vec<Wanted>,
        mut visit: impl FnMut(&Row<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let (Fetch { relation, select, .. }, backward) = (fetch, "ORDER BY stream DESC, time DESC, seq DESC");
        let mut wanted = join_overlaps(wanted);
        wanted.sort_by_key(|(stream, windows)| (windows.start, *stream));
        let reach = self.partition() / i64::from(self.clock.seconds());
        let mut rest = &wanted[..];
        while let Some((_, first)) = rest.first() {
            let cluster;
            (cluster, rest) = rest.split_at(rest.partition_point(|(_, w)| w.start < first.start.plus(reach)));
            let all = first.start..cluster.iter().fold(first.end, |end, (_, w)| end.max(w.end));
            let (table, (around, plan)) = (self.relation(relation), self.around(fetch, &all));
            let query = format!("SELECT stream{select} FROM {table} WHERE {around}");
            let (sql, [from, to]) = if cluster.iter().all(|(_, windows)| windows == first) {
                // Without the order, a generic plan may take the index on time alone, and pass over all other streams.
                let order = if fetch.is_backward { backward } else { "ORDER BY stream, time" };
                let sql = format!("{query} AND stream = ANY ($1) AND time >= $2 AND time < $3 {order}");
                (sql, [first.start, first.end].map(|window| Argument::new(self.clock.start(window))))
            } else {
                let order = if fetch.is_backward { backward } else { "" };
                let sql = format!(
                    "SELECT found.* FROM unnest($1, $2, $3) AS \"-\"(stream, a, b), LATERAL ({query} \
                     AND stream = \"-\".stream AND time >= \"-\".a AND time < \"-\".b {order} OFFSET 0) AS found"
                );
                let starts = cluster.iter().map(|(_, windows)| self.clock.start(windows.start));
                let ends = cluster.iter().map(|(_, windows)| self.clock.start(windows.end));
                (sql, [starts.collect::<Vec<_>>(), ends.collect()].map(Argument::new))
            };
            let streams = Argument::streams(cluster.iter().map(|(stream, _)| *stream));
            plan.for_each_row(&sql, &[streams, from, to], &mut visit)?;
        }
        ControlFlow::Continue(())
    }
}

fn join_overlaps(mut wanted: Vec<Wanted>) -> Vec<Wanted> {
    wanted.sort_by_key(|(stream, windows)| (*stream, windows.start));
    wanted.dedup_by(|(stream, next), (kept_stream, kept)| {
        let touches = stream == kept_stream && next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    wanted
}
