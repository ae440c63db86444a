//! Which of a store's servers gets the next read, by the latencies that earlier ones have met. It has no clock.
//!
//! Reads go to the nearest replica. While that is over its threshold, a growing share goes to the quickest other
//! server, and comes back once it is well under. In between the share stays, which is what keeps it from flapping.

use std::time::{Duration, Instant};

/// This share of reads always goes elsewhere, or stays, so that every latency keeps being measured.
const SAMPLED: f64 = 0.01;
/// So many latencies in a row must be over the threshold, or well under it, before the share moves.
const STREAK: i32 = 3;
const STEP_AWAY: f64 = 1.0 / 3.0;
const STEP_BACK: f64 = 1.0 / 8.0;
/// "Well under", of the threshold or of another server's usual latency.
const WELL_UNDER: f64 = 0.75;
/// Latencies this close are noise.
const NOISE: f64 = 0.001;
/// The usual latency is the least so far, and rises by this factor with each read, since networks change.
const DRIFT: f64 = 1.002;
const FIRST_ABSENCE: Duration = Duration::from_secs(1);
const LONGEST_ABSENCE: Duration = Duration::from_secs(32);

#[derive(Clone, Default)]
struct Server {
    /// In seconds: the usual latency, and the recent one.
    latency: Option<(f64, f64)>,
    /// Until when it is passed over, and for how long that was.
    absence: Option<(Instant, Duration)>,
}

pub struct Balance {
    /// The replicas, and then the primary.
    servers: Vec<Server>,
    threshold: Option<Duration>,
    pub nearest: Option<usize>,
    /// The share of reads that goes elsewhere, and how much of a read is due to.
    share: f64,
    credit: f64,
    /// Positive while latencies are over the threshold, and negative while they are well under.
    streak: i32,
    turn: usize,
}

impl Balance {
    /// Without a threshold, it is twice the nearest's usual latency and a millisecond.
    pub fn new(replicas: usize, threshold: Option<Duration>) -> Self {
        let servers = vec![Server::default(); replicas + 1];
        Self { servers, threshold, nearest: None, share: 0.0, credit: 0.0, streak: 0, turn: 0 }
    }

    fn is_present(&self, at: usize, now: Instant) -> bool {
        self.servers[at].absence.is_none_or(|(until, _)| until <= now)
    }

    /// The replicas that are not being passed over.
    pub fn present(&self, now: Instant) -> Vec<usize> {
        (0..self.servers.len() - 1).filter(|&at| self.is_present(at, now)).collect()
    }

    /// One that has not been measured comes first.
    fn quickest(&self, among: impl Iterator<Item = usize>) -> Option<usize> {
        let recent = |at: &usize| self.servers[*at].latency.map_or(0.0, |(_, recent)| recent);
        among.min_by(|a, b| recent(a).total_cmp(&recent(b)))
    }

    fn others(&self, now: Instant) -> Vec<usize> {
        (0..self.servers.len()).filter(|&at| Some(at) != self.nearest && self.is_present(at, now)).collect()
    }

    /// Whether another than the nearest may answer within `latency`.
    fn has_quicker(&self, latency: f64, now: Instant) -> bool {
        self.others(now).iter().any(|&at| self.servers[at].latency.is_none_or(|(_, recent)| recent < latency))
    }

    /// `None` if no replica is present.
    pub fn choose(&mut self, now: Instant) -> Option<usize> {
        let Some(nearest) = self.nearest.filter(|&at| self.is_present(at, now)) else {
            return self.quickest(self.present(now).into_iter());
        };
        self.credit += self.share.clamp(SAMPLED, 1.0 - SAMPLED);
        if self.credit < 1.0 {
            return Some(nearest);
        }
        (self.credit, self.turn) = (self.credit - 1.0, self.turn + 1);
        let (others, rarely) = (self.others(now), (1.0 / SAMPLED) as usize);
        let sampled = match self.share > 0.0 {
            true => self.turn.is_multiple_of(rarely).then_some(self.turn / rarely),
            false => Some(self.turn),
        };
        let sampled = sampled.and_then(|turn| others.get(turn.checked_rem(others.len())?).copied());
        sampled.or(self.quickest(others.into_iter())).or(Some(nearest))
    }

    /// Takes the latency that a read has met at a server that was up to date.
    pub fn observe(&mut self, at: usize, latency: Duration, now: Instant) {
        let (latency, server) = (latency.as_secs_f64(), &mut self.servers[at]);
        let (usual, recent) = server.latency.unwrap_or((latency, latency));
        let usual = latency.min(usual * DRIFT);
        *server = Server { latency: Some((usual, recent.midpoint(latency))), absence: None };
        if self.nearest != Some(at) {
            let of_nearest = self.nearest.and_then(|nearest| self.servers[nearest].latency);
            if at + 1 < self.servers.len() && of_nearest.is_none_or(|(other, _)| usual + NOISE < other * WELL_UNDER) {
                (self.nearest, self.share, self.streak) = (Some(at), 0.0, 0);
            } else if of_nearest.is_some_and(|(_, recent)| !self.has_quicker(recent, now)) {
                self.share = (self.share - STEP_BACK).max(0.0);
            }
            return;
        }
        let threshold = self.threshold.map_or(2.0 * usual + NOISE, |threshold| threshold.as_secs_f64());
        self.streak = match () {
            () if !self.has_quicker(latency, now) || latency < threshold * WELL_UNDER => {
                (self.streak.min(0) - 1).max(-STREAK)
            }
            () if latency > threshold => (self.streak.max(0) + 1).min(STREAK),
            () => 0,
        };
        match self.streak {
            STREAK => self.share = (self.share + STEP_AWAY).min(1.0),
            streak if streak == -STREAK => self.share = (self.share - STEP_BACK).max(0.0),
            _ => {}
        }
    }

    /// For twice as long each time, until it has answered well again.
    pub fn pass_over(&mut self, at: usize, now: Instant) {
        if self.is_present(at, now) {
            let time = self.servers[at].absence.map_or(FIRST_ABSENCE, |(_, time)| LONGEST_ABSENCE.min(2 * time));
            self.servers[at].absence = Some((now + time, time));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 reads each server gets, where `latency` gives milliseconds by server and by its count.
    fn shares(balance: &mut Balance, now: Instant, latency: impl Fn(usize, u32) -> u64) -> [u32; 3] {
        let mut counts = [0; 3];
        for _ in 0..1000 {
            let at = balance.choose(now).unwrap_or(2);
            balance.observe(at, Duration::from_millis(latency(at, counts[at])), now);
            counts[at] += 1;
        }
        counts
    }

    #[test]
    fn reads_leave_the_nearest_while_it_is_slow_and_then_come_back() {
        let (mut balance, now) = (Balance::new(2, None), Instant::now());
        assert!(shares(&mut balance, now, |at, _| [8, 2, 20][at])[1] > 700);
        assert!(shares(&mut balance, now, |at, _| [8, 2, 20][at])[1] >= 989);
        let slowed = shares(&mut balance, now, |at, _| [8, 20, 20][at]);
        assert!(slowed[0] > 960 && slowed[1] < 25, "{slowed:?}");
        assert!(shares(&mut balance, now, |at, _| [8, 2, 20][at])[1] > 600);
        assert!(shares(&mut balance, now, |at, _| [8, 2, 20][at])[1] >= 989);
    }

    #[test]
    fn spikes_and_a_latency_around_the_threshold_move_nothing() {
        let (mut balance, now) = (Balance::new(2, Some(Duration::from_millis(10))), Instant::now());
        for latencies in [[2, 2, 2, 90, 90], [9, 11, 9, 11, 11]] {
            assert!(shares(&mut balance, now, |at, read| [latencies[read as usize % 5], 8, 8][at])[0] >= 980);
        }
    }

    #[test]
    fn nothing_overflows_to_a_slower_server() {
        let (mut balance, now) = (Balance::new(2, Some(Duration::from_millis(1))), Instant::now());
        assert!(shares(&mut balance, now, |at, _| [5, 50, 50][at])[0] > 950);
    }

    #[test]
    fn a_replica_is_passed_over_for_ever_longer() {
        let (mut balance, now) = (Balance::new(2, None), Instant::now());
        balance.observe(0, Duration::from_millis(1), now);
        balance.pass_over(0, now);
        assert_eq!(balance.choose(now), Some(1));
        balance.pass_over(1, now);
        assert_eq!([0, 1].map(|seconds| balance.choose(now + seconds * FIRST_ABSENCE)), [None, Some(0)]);
        balance.pass_over(0, now + FIRST_ABSENCE);
        assert_eq!([2, 3].map(|seconds| balance.choose(now + seconds * FIRST_ABSENCE)), [Some(1), Some(0)]);
    }
}
