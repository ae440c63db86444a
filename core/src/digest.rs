//! The digest: statistics under additive encryption, with HoMAC tags.
//!
//! A digest is a list of *groups*, one for each stream, column and scheme that went into it. A
//! group has the lanes and tag of each of its parts, and the runs of records that were summed.
//! Each run carries one wrapped seed for each part.

use crate::codec::{Format, FormatError, Reader, Result, Writer, require};
use crate::field::Element;
use crate::ids::{ColumnId, Scheme, StreamId};
use crate::link::Run;
use smallvec::SmallVec;

/// A predecessor's seed, hidden under the key of a run's first window.
pub type Wrap = [u8; 16];

/// In text, a digest is this and then its bytes in hexadecimal.
pub const TEXT_PREFIX: &str = "digest:";

/// The most parts in a group.
pub(crate) const MAX_PARTS: usize = 64;

/// What the records of a group have in common. Only groups with equal keys add up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupKey {
    /// Their stream.
    pub stream: StreamId,
    /// The column that they summarise.
    pub column: ColumnId,
    /// Their generation and schema version.
    pub scheme: Scheme,
}

/// A group within an encoded digest.
#[derive(Debug, Clone, Copy)]
pub struct Group<'a> {
    /// What its records have in common.
    pub key: GroupKey,
    /// The number of lanes in each part.
    pub shape: &'a [u8],
    elements: &'a [[u8; Element::BYTES]],
    first_run: (Run, &'a [Wrap]),
    other_runs: &'a [u8],
}

// Runs and groups are too large to be returned in registers, and copying them costs more than reading them.
#[inline(always)]
fn read_run<'a>(reader: &mut Reader<'a>, parts: usize) -> Result<(Run, &'a [Wrap])> {
    Ok((Run::read(reader)?, reader.take(parts * size_of::<Wrap>())?.as_chunks().0))
}

impl<'a> Group<'a> {
    #[inline(always)]
    fn read(reader: &mut Reader<'a>) -> Result<Self> {
        let key = GroupKey {
            stream: StreamId(reader.array()?),
            column: ColumnId(reader.number()?),
            scheme: Scheme { generation: reader.number()?, schema: reader.number()? },
        };
        let shape = reader.bytes()?;
        require((1..=MAX_PARTS).contains(&shape.len()) && !shape.contains(&0), "list of parts")?;
        let count: usize = shape.iter().map(|&lanes| usize::from(lanes) + 1).sum();
        let elements = reader.take(count * Element::BYTES)?.as_chunks().0;
        require(elements.iter().all(|&bytes| Element::is_canonical(bytes)), "lane")?;

        let runs = reader.count()?;
        require(runs > 0, "list of runs")?;
        let first_run = read_run(reader, shape.len())?;
        let rest = reader.rest();
        for _ in 1..runs {
            read_run(reader, shape.len())?;
        }
        Ok(Self { key, shape, elements, first_run, other_runs: &rest[..rest.len() - reader.rest().len()] })
    }

    /// Each part's lanes and then its tag, part after part.
    #[inline]
    pub fn elements(&self) -> impl ExactSizeIterator<Item = Element> + 'a {
        self.elements.iter().map(|&bytes| Element::from_bytes(bytes))
    }

    /// The first of its runs.
    #[inline]
    pub fn first_run(&self) -> Run {
        self.first_run.0
    }

    /// The runs, each with one wrap for each part.
    #[inline]
    pub fn runs(&self) -> impl Iterator<Item = (Run, &'a [Wrap])> + 'a {
        Runs { next: Some(self.first_run), others: Reader::new(self.other_runs) }
    }
}

struct Runs<'a> {
    next: Option<(Run, &'a [Wrap])>,
    others: Reader<'a>,
}

impl<'a> Iterator for Runs<'a> {
    type Item = (Run, &'a [Wrap]);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let run = self.next.take()?;
        if !self.others.rest().is_empty() {
            self.next = read_other_run(&mut self.others, run.1.len());
        }
        Some(run)
    }
}

#[inline(never)]
fn read_other_run<'a>(reader: &mut Reader<'a>, parts: usize) -> Option<(Run, &'a [Wrap])> {
    read_run(reader, parts).ok()
}

/// Calls `visit` with each group of an encoded digest, without allocating.
#[inline]
pub fn for_each_group<'a>(bytes: &'a [u8], visit: impl FnMut(&Group<'a>) -> Result<()>) -> Result<()> {
    try_each_group(bytes, visit)
}

/// Like [`for_each_group`], for a visitor with errors of its own.
#[inline]
pub fn try_each_group<'a, E: From<FormatError>>(
    bytes: &'a [u8],
    mut visit: impl FnMut(&Group<'a>) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let mut reader = Format::DIGEST.reader(bytes)?;
    let count = reader.count()?;
    require(count > 0, "list of groups")?;
    let mut previous = None;
    for _ in 0..count {
        let group = Group::read(&mut reader)?;
        require(previous.replace(group.key) < Some(group.key), "order of groups")?;
        visit(&group)?;
    }
    Ok(reader.finish()?)
}

/// The groups of an encoded digest.
pub fn groups(bytes: &[u8]) -> Result<SmallVec<[Group<'_>; 1]>> {
    let mut groups = SmallVec::new();
    for_each_group(bytes, |group| {
        groups.push(*group);
        Ok(())
    })?;
    Ok(groups)
}

/// The bytes of a well-formed digest, from its text form.
pub fn from_text(text: &[u8]) -> Result<Vec<u8>> {
    let digits = text.trim_ascii().strip_prefix(TEXT_PREFIX.as_bytes());
    let bytes = digits.and_then(|digits| hex::decode(digits).ok()).ok_or(FormatError::Invalid("text form"))?;
    for_each_group(&bytes, |_| Ok(())).map(|()| bytes)
}

/// Starts an encoded digest. Call [`write_group`] `groups` times, in the order of their keys.
pub fn begin(groups: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(256);
    out.push(Format::DIGEST.version());
    out.put_unsigned(groups as u64);
    out
}

/// Appends what comes before a group's lanes.
pub(crate) fn write_opening(out: &mut Vec<u8>, key: &GroupKey, shape: &[u8]) {
    out.extend(key.stream.0);
    out.put_unsigned(key.column.0.into());
    out.put_unsigned(key.scheme.generation.into());
    out.put_unsigned(key.scheme.schema.into());
    out.put_bytes(shape);
}

/// Appends one group.
pub fn write_group<'a>(
    out: &mut Vec<u8>,
    key: &GroupKey,
    shape: &[u8],
    elements: &[Element],
    runs: impl ExactSizeIterator<Item = (&'a Run, &'a [Wrap])>,
) {
    write_opening(out, key, shape);
    elements.iter().for_each(|element| out.extend(element.to_bytes()));
    out.put_list(runs, |out, (run, wraps)| {
        run.write(out);
        out.extend_from_slice(wraps.as_flattened());
    });
}
