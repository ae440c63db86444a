//! Verifies what the store shows of some writers' feeds.
//!
//! Each slab has the hash of the one before, so only the last of a track needs its signature checked. An owner
//! who changes keys puts up a *fence* in the directory, which names each track's tip. What was written under
//! the entries before it then counts up to that tip and no further, so a revoked writer adds nothing.

use super::slab::Slab;
use crate::crypto::prf::{Label, hash};
use crate::directory::Directory;
use crate::error::{Result, verify};
use crate::verify::went_back;
use std::collections::BTreeMap;
use std::sync::Arc;
use timecrypt_core::feed::{Progress, Subscription, Tip, Track};
use timecrypt_core::ids::Hash;

/// For each track that has begun: genuine slabs without a gap, up to its tip.
#[derive(Default, Clone)]
pub struct Tracks(BTreeMap<Track, Vec<Arc<Slab>>>);

impl Tracks {
    /// Takes in a track of the store's state, whose directory has `length` entries. `slabs` end with its tip,
    /// and `verified` is a slab whose signature has been checked before.
    pub fn add(
        &mut self,
        (track, slabs): (Track, Vec<Arc<Slab>>),
        (directory, length): (&Directory, u64),
        verified: Option<Tip>,
    ) -> Result<()> {
        let follows = |a: &Arc<Slab>, b: &Arc<Slab>| a.tip == Tip { number: b.tip.number - 1, hash: b.previous };
        let last = slabs.last().filter(|last| last.track == track && slabs.is_sorted_by(follows));
        let last =
            last.ok_or_else(|| crate::error::Error::unverified("The slabs of a feed do not follow each other."))?;
        match directory.ledger.fence(length).filter(|fence| last.entries <= fence.position) {
            Some(fence) => {
                let is_named = fence.tips.get(&track) == Some(&last.tip);
                verify(is_named, "A feed does not end where its owner saw it end.")?;
            }
            None if verified == Some(last.tip) => {}
            None => last.check_signature(directory)?,
        }
        self.0.insert(track, slabs);
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (Track, &[Arc<Slab>])> {
        self.0.iter().map(|(track, slabs)| (*track, &slabs[..]))
    }

    /// The tracks of one feed, each with its tip's slab.
    pub fn of(&self, writer: u32) -> impl Iterator<Item = (Track, &Slab)> {
        let tracks = self.0.range(Track { writer, index: 0 }..=Track { writer, index: u8::MAX });
        tracks.filter_map(|(track, slabs)| Some((*track, &**slabs.last()?)))
    }

    pub fn slabs(&self, track: Track) -> &[Arc<Slab>] {
        self.0.get(&track).map_or(&[], Vec::as_slice)
    }

    pub fn tip(&self, track: Track) -> Tip {
        self.slabs(track).last().map(|slab| slab.tip).unwrap_or_default()
    }

    /// The slabs after the one with this number, unless some of them are not here.
    pub fn after(&self, track: Track, number: u64) -> Option<&[Arc<Slab>]> {
        let (slabs, count) = (self.slabs(track), self.tip(track).number.checked_sub(number)?);
        slabs.get(slabs.len().checked_sub(usize::try_from(count).ok()?)?..)
    }

    /// The hash of a slab, if it or the next is here.
    pub fn hash_at(&self, track: Track, number: u64) -> Option<Hash> {
        Some(self.after(track, number)?.first().map_or(self.tip(track).hash, |next| next.previous))
    }

    /// Whether a slab that was never acknowledged is on its track, if that can be told.
    pub fn has_unacknowledged(&self, track: Track, tip: Tip) -> Option<bool> {
        if self.tip(track).number < tip.number {
            return Some(false);
        }
        let by_hash = self.hash_at(track, tip.number).map(|hash| hash == tip.hash);
        by_hash.or_else(|| self.slabs(track).iter().any(|slab| slab.since <= tip.number).then_some(false))
    }

    /// Fails if a track is shorter than `tip`, or has another slab there.
    pub fn check_reaches(&self, track: Track, tip: Tip) -> Result<()> {
        let is_same = self.hash_at(track, tip.number).is_none_or(|hash| hash == tip.hash);
        if tip.number <= self.tip(track).number && is_same { Ok(()) } else { Err(went_back("a feed")) }
    }

    fn check_progress(&self, writer: u32, progress: &Progress) -> Result<()> {
        let is_there = progress.iter().all(|(index, number)| number <= self.tip(Track { writer, index }).number);
        verify(is_there, "A feed lacks slabs that a head or a later slab knows of.")
    }

    /// Call once all tracks of a feed have been added.
    pub fn check_feed(&self, writer: u32, (directory, length): (&Directory, u64)) -> Result<()> {
        let tips = directory.ledger.fence(length).into_iter().flat_map(|fence| &fence.tips);
        tips.filter(|(track, _)| track.writer == writer)
            .try_for_each(|(track, tip)| self.check_reaches(*track, *tip))?;
        self.of(writer).try_for_each(|(_, last)| self.check_progress(writer, &last.known))
    }

    fn hash_of(&self, writer: u32, progress: &Progress) -> Option<Hash> {
        let hashes = progress.iter().map(|(index, number)| self.hash_at(Track { writer, index }, number));
        Some(hash(Label::ABSORBED, &[hashes.collect::<Option<Vec<_>>>()?.as_flattened()]))
    }

    /// Fails unless all slabs that count for a head are here, and follow those that it has absorbed.
    pub fn check_subscription(&self, Subscription { writer, absorbed, hash, reached }: &Subscription) -> Result<()> {
        self.check_progress(*writer, reached)?;
        let is_whole = self.of(*writer).all(|(track, _)| self.after(track, absorbed.of(track.index)).is_some());
        verify(is_whole && self.hash_of(*writer, absorbed) == Some(*hash), "Slabs that a head calls live are missing.")
    }

    pub fn progress(&self, writer: u32) -> Progress {
        let mut progress = Progress::default();
        progress.extend(self.of(writer).map(|(track, last)| (track.index, last.tip.number)));
        progress
    }

    /// The subscription of a head that has absorbed all of a feed.
    pub fn subscription(&self, writer: u32) -> Subscription {
        let absorbed = self.progress(writer);
        let hash = self.hash_of(writer, &absorbed).unwrap_or_else(|| unreachable!("each tip is here"));
        Subscription { writer, reached: absorbed.clone(), absorbed, hash }
    }

    /// The slabs of a feed beyond `progress`, which a subscription that has been checked is not beyond.
    pub fn beyond<'a>(&'a self, writer: u32, progress: &'a Progress) -> impl Iterator<Item = &'a Arc<Slab>> {
        self.of(writer).flat_map(|(track, _)| self.after(track, progress.of(track.index)).unwrap_or_default())
    }
}
