//! Where a table's rows are, and how to fetch them by stream and time.

use crate::clock::Clock;
use crate::error::raise;
use crate::spi::{self, Argument, Row};
use pgrx::PgSqlErrorCode;
use pgrx::spi::quote_identifier;
use std::ops::{ControlFlow, Range};
use timecrypt_core::ids::{ColumnId, StreamId, Window};
use timecrypt_core::ladder;

const MAX_WANTED: usize = 1 << 24;

/// Windows of one stream to fetch.
pub type Wanted = (StreamId, Range<Window>);

/// Lists windows to fetch, as part of the last item where they carry on from it.
pub fn want(wanted: &mut Vec<Wanted>, stream: StreamId, windows: Range<Window>) {
    pgrx::check_for_interrupts!();
    match wanted.last_mut() {
        _ if windows.is_empty() => {}
        Some((id, last)) if *id == stream && last.end == windows.start => last.end = windows.end,
        _ => {
            // Rust aborts when it runs out of memory, and that would restart the whole server.
            if wanted.len() == MAX_WANTED {
                let detail = format!("It needs more than {MAX_WANTED} ranges of rows at once.");
                let hint = Some("Ask for a shorter range or fewer streams.");
                raise(PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED, "the read is too large".into(), detail, hint);
            }
            wanted.push((stream, windows));
        }
    }
}

pub struct Layout {
    schema: String,
    pub clock: Clock,
    /// The quoted name of each column id that is stored.
    columns: Vec<Option<String>>,
}

impl Layout {
    pub fn load(table_id: &[u8]) -> Self {
        let sql = "SELECT schema_name::text, window_seconds, columns FROM timecrypt.catalog WHERE id = $1";
        let mut layout = None;
        spi::for_all_rows(sql, &[Argument::new(table_id)], |row| {
            let columns: Vec<Option<String>> = row.get(2).unwrap_or_default();
            layout = Some(Self {
                schema: quote_identifier(row.get::<&str>(0).unwrap_or_default()),
                clock: Clock::new(row.get(1).unwrap_or_default()),
                columns: columns.into_iter().map(|name| name.map(quote_identifier)).collect(),
            });
        });
        layout.unwrap_or_else(|| {
            let detail = format!("No table has the id {}.", hex::encode(table_id));
            raise(PgSqlErrorCode::ERRCODE_UNDEFINED_TABLE, "encrypted table does not exist".into(), detail, None)
        })
    }

    /// Fails if partitions have moved to the columnstore since the snapshot was taken. None can
    /// once the heads have been read.
    pub fn check_snapshot(&self) {
        let sql = format!("SELECT time FROM {}", self.relation("placed"));
        if spi::for_each_row(&sql, &[], |_| ControlFlow::Break(())).is_continue() {
            let message = "a partition has moved to the columnstore since the snapshot was taken".into();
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

    /// The relations that hold digests, coarsest first, each with its width in windows.
    pub fn levels(&self) -> Vec<(String, i64)> {
        let window = self.clock.seconds();
        let rollups = ladder::ladder(window).into_iter().enumerate().rev();
        rollups
            .map(|(level, width)| (format!("rollup_{}", level + 1), (width / u64::from(window)) as i64))
            .chain([("digests".to_owned(), 1)])
            .collect()
    }

    /// Visits each wanted row of `relation` once. Its first column is the stream; `select` follows.
    ///
    /// Planning takes time for every partition within a query's bounds, and so does each turn of
    /// a lateral join. So there is one query for each cluster of ranges, bounded by constants.
    pub fn fetch(
        &self,
        relation: &str,
        select: &str,
        wanted: Vec<Wanted>,
        visit: impl FnMut(&Row<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.fetch_where(relation, "true", select, wanted, visit)
    }

    pub fn fetch_where(
        &self,
        relation: &str,
        condition: &str,
        select: &str,
        wanted: Vec<Wanted>,
        mut visit: impl FnMut(&Row<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let mut wanted = join_overlaps(wanted);
        wanted.sort_by_key(|(stream, windows)| (windows.start, *stream));
        let partition = (ladder::partition(self.clock.seconds()) / u64::from(self.clock.seconds())) as i64;
        let query = format!(
            "SELECT stream{select} FROM {} WHERE {condition} AND time >= $1 AND time < $2",
            self.relation(relation)
        );
        let mut rest = &wanted[..];
        while let Some((_, first)) = rest.first() {
            let cluster;
            (cluster, rest) = rest.split_at(rest.partition_point(|(_, w)| w.start < first.start.plus(partition)));
            let starts = cluster.iter().map(|(_, windows)| self.clock.start(windows.start));
            let ends = cluster.iter().map(|(_, windows)| self.clock.start(windows.end));
            let mut arguments = vec![
                Argument::new(self.clock.start(first.start)),
                Argument::new(self.clock.start(cluster.iter().fold(first.end, |end, (_, w)| end.max(w.end)))),
                Argument::streams(cluster.iter().map(|(stream, _)| *stream)),
            ];
            let sql = if cluster.iter().all(|(_, windows)| windows == first) {
                format!("{query} AND stream = ANY ($3)")
            } else {
                arguments.extend([starts.collect::<Vec<_>>(), ends.collect()].map(Argument::new));
                format!(
                    "SELECT found.* FROM unnest($3, $4, $5) AS \"-\"(stream, a, b), LATERAL ({query} \
                     AND stream = \"-\".stream AND time >= \"-\".a AND time < \"-\".b OFFSET 0) AS found"
                )
            };
            spi::for_each_row(&sql, &arguments, &mut visit)?;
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
