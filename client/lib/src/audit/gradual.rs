//! An audit in parts, for a table that nobody attends to.

use crate::handle::Table;
use crate::home::health::Audits;
use std::time::{Duration, Instant};
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::error::{ErrorKind, Result};

/// A part takes on no further stream after this long.
const PART: Duration = Duration::from_secs(2);
/// The next part waits this many times as long as the last one took.
const REST: u32 = 20;

fn after(time: Timestamp, length: Duration) -> Timestamp {
    Timestamp(time.0.saturating_add(length.as_micros().try_into().unwrap_or(i64::MAX)))
}

impl Table {
    /// How long maintenance waits between one audit of a table and the next: a day.
    pub const AUDIT_INTERVAL: Duration = Duration::from_secs(86_400);

    /// Whether [`audit_some`](Self::audit_some) would do anything now. It asks nothing of the store.
    pub fn is_audit_due(&self, interval: Duration) -> Result<bool> {
        if !self.is_own() {
            return Ok(false);
        }
        let (audits, now) = (self.client().home().health().audits(&self.id())?, Timestamp::now());
        // A time that is far ahead was noted by a wrong clock.
        let is_within = |until: Timestamp| now < until && until <= after(now, interval);
        let is_recent = audits.next.is_none() && audits.ended.is_some_and(|ended| is_within(after(ended, interval)));
        Ok(!is_recent && !is_within(audits.rests_until))
    }

    /// Does the next part of an audit, if one is under way or the last ended `interval` ago. Call it with each round
    /// of maintenance: it takes at most a twentieth of the time, and a part is at least one stream. It does nothing
    /// for another owner's table.
    ///
    /// A fault is an error. The next call goes on after it, so that one fault hides no other.
    pub fn audit_some(&self, interval: Duration) -> Result<()> {
        if !self.is_audit_due(interval)? {
            return Ok(());
        }
        let (health, began, now) = (self.client().home().health(), Instant::now(), Timestamp::now());
        let mut audits = health.audits(&self.id())?;
        let part = self.client().auditor(self.name()).and_then(|auditor| auditor.check(None, audits.next, PART));
        match &part {
            Ok((_, next)) => audits = Audits { next: *next, ended: next.map_or(Some(now), |_| audits.ended), ..audits },
            Err(error) if error.kind() != ErrorKind::Unverified => return Err(error.clone()),
            Err(_) => {}
        }
        audits.rests_until = after(Timestamp::now(), (began.elapsed() * REST).min(interval));
        health.set_audits(&self.id(), audits)?;
        part.and_then(|(report, _)| report.check_sound()).map_err(|error| error.in_table(self.name()))
    }
}
