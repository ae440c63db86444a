//! Follows one stream's part of a reply down from the roots in its signed head. It takes no key.
//!
//! The request says which parts of which branches are *owed*. An item counts only if it is owed and has
//! the hash that its branch gives, and a reply is whole only once nothing is owed.

use crate::directory::log::VerifiedHead;
use crate::error::{Error, Result, verify};
use crate::record::proof::{check_cells, link_in};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::head::Span;
use timecrypt_core::ids::Window;
use timecrypt_core::link::Positions;
use timecrypt_core::reply::{Address, Shown};
use timecrypt_core::request::{Parts, Request};
use timecrypt_core::tree::{Branch, Part, Proof, part_hash};

/// Where the records that a request is for lie in one span.
#[derive(Clone)]
pub struct Extent {
    pub span: Span,
    /// Their number.
    pub records: u64,
    /// The first and the last of them, each as its position and window.
    ends: Option<[(u64, Window); 2]>,
    /// The branches that end with the span's last record before the plan, and begin with its first after it.
    pub before: Option<Branch>,
    pub after: Option<Branch>,
}

impl Extent {
    pub fn positions(&self) -> Option<Positions> {
        self.ends.map(|[(first, _), (last, _)]| (self.span.last.chain, first, last))
    }

    pub fn windows(&self) -> Option<Range<Window>> {
        self.ends.map(|[(_, first), (_, last)]| first..last.plus(1))
    }

    #[inline]
    fn add(&mut self, branch: &Branch) {
        let (first, last) = ((branch.first_seq, branch.first_window), (branch.last.seq, branch.last.window));
        self.ends = Some(self.ends.map_or([first, last], |ends| [ends[0].min(first), ends[1].max(last)]));
        self.records += branch.records();
    }

    fn pass_over(&mut self, branch: &Branch, windows: &Range<Window>) {
        let live = self.span.first_seq..=self.span.last.seq;
        if branch.last.window < windows.start && live.contains(&branch.last.seq) {
            self.before = self.before.filter(|known| known.last.seq > branch.last.seq).or(Some(*branch));
        } else if branch.first_window >= windows.end && live.contains(&branch.first_seq) {
            self.after = self.after.filter(|known| known.first_seq < branch.first_seq).or(Some(*branch));
        }
    }
}

/// A part of a branch, byte for byte as its writer signed it.
pub struct Genuine<'a> {
    pub span: &'a Span,
    pub branch: Branch,
    pub part: Part,
    /// That of its proof, or a node's children.
    pub context: &'a [u8],
    /// In the order of the request's columns, and empty where the branch has none.
    pub cells: &'a [&'a [u8]],
}

pub struct Walk<'a> {
    request: &'a Request,
    verified: Arc<VerifiedHead>,
    /// Only signed branches go in, so the store cannot choose keys that collide.
    owed: FxHashMap<Address, (Branch, Parts)>,
    /// For each span of the head.
    extents: Vec<Extent>,
}

impl<'a> Walk<'a> {
    pub fn new(request: &'a Request, verified: Arc<VerifiedHead>) -> Self {
        let untouched = |span: &Span| Extent { span: *span, records: 0, ends: None, before: None, after: None };
        let extents = verified.head.spans.iter().map(untouched).collect();
        let mut walk = Self { request, verified: verified.clone(), owed: FxHashMap::default(), extents };
        for (at, span) in verified.head.spans.iter().enumerate() {
            if request.reads(span) && span.overlaps(&request.plan.windows()) {
                walk.visit(at, span.root);
            }
        }
        walk
    }

    /// The number of branches that have parts to come.
    pub fn owed(&self) -> usize {
        self.owed.len()
    }

    #[inline]
    fn visit(&mut self, at: usize, branch: Branch) {
        let (extent, windows) = (&mut self.extents[at], self.request.plan.windows());
        let parts = match self.request.parts(&extent.span, &branch) {
            Some(parts) => {
                if branch.level == 0 || !parts[Part::Below as usize] {
                    extent.add(&branch);
                }
                parts
            }
            None => {
                extent.pass_over(&branch, &windows);
                // Only the later records of a tail lead to the earlier ones.
                [extent.span.tail && branch.last.window >= windows.start, false, false]
            }
        };
        if parts != [false; 3] {
            self.owed.insert((at, branch.level, branch.last.seq), (branch, parts));
        }
    }

    /// Checks an item. `None` for a record of the tail that only leads to others.
    #[inline]
    pub fn take<'s>(&'s mut self, shown: &'s Shown<'_>) -> Result<Option<Genuine<'s>>> {
        let (at, part) = (shown.address.0, shown.part);
        let unasked = || Error::unverified("A record was not asked for, or comes twice.");
        let Entry::Occupied(mut owed) = self.owed.entry(shown.address) else { return Err(unasked()) };
        let (branch, parts) = owed.get_mut();
        if !std::mem::take(&mut parts[part as usize]) {
            return Err(unasked());
        }
        let branch = if *parts == [false; 3] { owed.remove().0 } else { *branch };
        let is_signed = branch.has(part) && part_hash(branch.level, part, shown.bytes) == branch.hashes[part as usize];
        verify(is_signed, "A value is not the one that its writer signed.")?;

        let context = if branch.level > 0 && part == Part::Below {
            verify(shown.cells.is_empty(), "A row has other columns than were asked for.")?;
            let children = branch.children(shown.bytes)?;
            self.owed.reserve(children.len());
            children.into_iter().for_each(|child| self.visit(at, child));
            shown.bytes
        } else {
            let (proof, span) = (Proof::decode(shown.bytes)?, &self.extents[at].span);
            let (context, is_wanted) = (proof.context, !span.tail || self.request.parts(span, &branch).is_some());
            check_cells(proof, if is_wanted { self.request.columns(part) } else { &[] }, &shown.cells)?;
            if span.tail && branch.last.seq > span.first_seq {
                let (link, mut rest) = link_in(context, &branch)?;
                self.visit(at, Branch::in_tail(link.previous, rest.array()?));
            }
            if !is_wanted {
                return Ok(None);
            }
            context
        };
        Ok(Some(Genuine { span: &self.verified.head.spans[at], branch, part, context, cells: &shown.cells }))
    }

    /// Gives the extents in the spans that the request is for.
    pub fn finish(mut self) -> Result<Vec<Extent>> {
        self.extents.retain(|extent| self.request.reads(&extent.span));
        verify(self.owed.is_empty(), "Records that the head calls live are missing.").map(|()| self.extents)
    }
}
