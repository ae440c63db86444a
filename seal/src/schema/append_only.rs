//! Append-only tables: once a window is older than a grace period, its records never change.

use super::{Attribute, Definition};
use crate::data::buckets::describe_seconds;
use crate::data::time::{SECOND, Timestamp};
use crate::error::{Error, ErrorKind, Result};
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
    pub fn can_rewrite_from(&self, window: Window, now: Timestamp) -> bool {
        self.frozen_before(Timestamp(now.0 + MARGIN)).is_none_or(|frozen| frozen <= window)
    }

    /// The spans whose whole chains can be written again.
    pub fn rewritable(&self, head: &Head, now: Timestamp) -> Vec<Span> {
        let is_frozen = |span: &Span| !self.can_rewrite_from(span.first_window, now);
        let frozen: Vec<_> = head.spans.iter().filter(|span| self.append_only.is_some() && is_frozen(span)).collect();
        let is_free = |span: &&Span| {
            span.downsampled_width == 0 && frozen.iter().all(|other| other.last.chain != span.last.chain)
        };
        head.spans.iter().filter(is_free).copied().collect()
    }

    /// Fails if `new` drops a record of `old` that may be frozen at `time`. A head does not say
    /// where a dropped record was, only which kept one came before it.
    pub fn check_thawed(&self, old: &Head, new: &Head, time: Timestamp) -> Result<()> {
        match (self.frozen_before(time), self.append_only) {
            (Some(frozen), Some(seconds))
                if old
                    .dead_in(new)
                    .iter()
                    .map(|dead| &dead.windows)
                    .chain(&new.unfed)
                    .any(|dead| dead.start < frozen) =>
            {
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
        let keeps_name = |old: &Attribute| self.attribute(&old.column.name).is_ok_and(|new| new.id == old.id);
        let keeps_names = promised.is_none()
            || earlier.into_iter().flat_map(Self::settled).all(|old| old.is_dropped || keeps_name(old));
        keeps_names
            && self.append_only.map_or(promised.is_none(), |seconds| {
                promised.is_none_or(|promised| seconds <= promised)
                    && self.retention.is_none()
                    && earlier.is_none_or(|earlier| earlier.downsampled == self.downsampled)
            })
    }
}
