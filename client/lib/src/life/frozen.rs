//! Append-only tables: once a window is older than a grace period, its records never change.

use crate::data::cut::describe_seconds;
use crate::data::time::{SECOND, Timestamp};
use crate::error::{Error, ErrorKind, Result};
use crate::table::Table;
use crate::table::definition::Definition;
use std::time::Duration;
use timecrypt_core::head::{Head, Span};
use timecrypt_core::ids::Window;

/// Upkeep leaves records alone this long before they freeze, so that it ends in time.
pub const MARGIN: i64 = 60 * SECOND;

impl Definition {
    /// The first window whose records may still be dropped at `time`.
    pub fn frozen_before(&self, time: Timestamp) -> Option<Window> {
        self.append_only
            .map(|seconds| self.window.window(Timestamp(time.0.saturating_sub(i64::from(seconds) * SECOND))))
    }

    /// Whether records from this window on can be compacted for a while yet.
    pub fn can_rewrite_from(&self, window: Window) -> bool {
        self.frozen_before(Timestamp(Timestamp::now().0 + MARGIN)).is_none_or(|frozen| frozen <= window)
    }

    /// The spans whose whole chains can be written again.
    pub fn rewritable(&self, head: &Head) -> Vec<Span> {
        let is_frozen = |span: &Span| !self.can_rewrite_from(span.first_window);
        let frozen: Vec<_> = head.spans.iter().filter(|span| self.append_only.is_some() && is_frozen(span)).collect();
        let is_free = |span: &&Span| span.fold == 0 && frozen.iter().all(|other| other.last.chain != span.last.chain);
        head.spans.iter().filter(is_free).copied().collect()
    }

    /// Fails if `new` drops a record of `old` that may be frozen at `time`. A head does not say
    /// where a dropped record was, only which kept one came before it.
    pub fn check_thawed(&self, old: &Head, new: &Head, time: Timestamp) -> Result<()> {
        match (self.frozen_before(time), self.append_only) {
            (Some(frozen), Some(seconds)) if old.dead_in(new).iter().any(|dead| dead.windows.start < frozen) => {
                Err(Error::new(
                    ErrorKind::NotGranted,
                    format!("the table is append-only after {}", describe_seconds(seconds.into())),
                )
                .with_detail(format!(
                    "Rows before {}, and the first that follow them, can no longer change.",
                    self.window.start(frozen)
                )))
            }
            _ => Ok(()),
        }
    }

    /// Whether this definition keeps the promise of `earlier`, and makes none that it contradicts.
    pub fn keeps_promises(&self, earlier: Option<&Self>) -> bool {
        let promised = earlier.and_then(|earlier| earlier.append_only);
        self.append_only.map_or(promised.is_none(), |seconds| {
            promised.is_none_or(|promised| seconds <= promised)
                && self.retention.is_none()
                && earlier.is_none_or(|earlier| earlier.tiers == self.tiers)
        })
    }
}

impl Table {
    /// The grace period of an append-only table.
    pub fn append_only(&self) -> Option<Duration> {
        self.state().definition.append_only.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// Promises for good that rows older than `grace` are never changed, deleted, rolled up or even
    /// compacted. Writers refuse to, and an audit calls it a fault. The period can only be shortened.
    pub fn make_append_only(&self, grace: Duration) -> Result<()> {
        let seconds = u32::try_from(grace.as_secs()).map_err(|_| Error::usage("the grace period is too long"))?;
        self.refresh()?;
        self.change_definition("make it append-only", |definition| {
            Ok(Definition { append_only: Some(seconds), ..definition.clone() })
        })?;
        // New heads, so that no later batch can name a directory without the promise.
        self.sign_heads_older_than(Duration::ZERO)
    }
}
