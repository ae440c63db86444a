//! Where a writer's small commits go: the tracks of its feed, and what heads and directories say of them.

use crate::codec::{Reader, Result, Writer, require};
use crate::ids::Hash;

/// A feed has this many tracks, and so this many commits under way at once.
pub const TRACKS: u8 = 64;
/// Slabs are numbered from 1, and below this.
const NUMBER_LIMIT: u64 = 1 << 62;

/// One of a writer's sequences of slabs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Track {
    /// The writer's number.
    pub writer: u32,
    /// Below [`TRACKS`].
    pub index: u8,
}

impl Track {
    /// The number by which the store knows it.
    pub fn id(self) -> i64 {
        i64::from(self.writer) * i64::from(TRACKS) + i64::from(self.index)
    }

    /// The track with this [`Self::id`].
    pub fn of(id: i64) -> Option<Self> {
        let (writer, index) = (id.div_euclid(TRACKS.into()), id.rem_euclid(TRACKS.into()));
        Some(Self { writer: writer.try_into().ok()?, index: index as u8 })
    }

    /// Appends the stored form.
    pub fn write(self, out: &mut Vec<u8>) {
        out.put_unsigned(self.writer.into());
        out.push(self.index);
    }

    /// Reads the stored form.
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let track = Self { writer: reader.number()?, index: reader.byte()? };
        require(track.index < TRACKS, "track").map(|()| track)
    }
}

/// A track up to one of its slabs. The default is before the first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tip {
    /// That slab's number.
    pub number: u64,
    /// Its hash, which covers all before it.
    pub hash: Hash,
}

impl Tip {
    /// Appends the stored form.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.put_unsigned(self.number);
        out.extend(self.hash);
    }

    /// Reads the stored form.
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { number: read_number(reader)?, hash: reader.array()? })
    }
}

fn read_number(reader: &mut Reader<'_>) -> Result<u64> {
    let number = reader.unsigned()?;
    require(number < NUMBER_LIMIT, "number of a slab").map(|()| number)
}

/// A slab's number for each track of one feed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Progress(Vec<u64>);

impl Progress {
    /// That of the track with this index.
    #[inline]
    pub fn of(&self, index: u8) -> u64 {
        self.0.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// The tracks that have begun, each with its number.
    pub fn iter(&self) -> impl Iterator<Item = (u8, u64)> {
        (0..).zip(self.0.iter().copied()).filter(|&(_, number)| number > 0)
    }

    /// How much memory its numbers take.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }

    /// Moves a track to `number`, unless it is further.
    pub fn raise(&mut self, index: u8, number: u64) {
        if number > self.of(index) {
            self.0.resize(self.0.len().max(usize::from(index) + 1), 0);
            self.0[usize::from(index)] = number;
        }
    }

    /// Appends the stored form.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.put_list(&self.0, |out, &number| out.put_unsigned(number));
    }

    /// Reads the stored form.
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let numbers: Vec<u64> = reader.list(read_number)?;
        require(numbers.len() <= TRACKS.into() && numbers.last() != Some(&0), "progress").map(|()| Self(numbers))
    }
}

impl Extend<(u8, u64)> for Progress {
    fn extend<T: IntoIterator<Item = (u8, u64)>>(&mut self, numbers: T) {
        numbers.into_iter().for_each(|(index, number)| self.raise(index, number));
    }
}

/// A head's word that its stream also has the rows which one feed has for it, from some slabs on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subscription {
    /// Whose feed it is.
    pub writer: u32,
    /// The slabs up to here no longer count.
    pub absorbed: Progress,
    /// Of those slabs' hashes, so that no rival of theirs can stand in.
    pub hash: Hash,
    /// The feed had come at least this far when the head was signed.
    pub reached: Progress,
}

impl Subscription {
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.put_unsigned(self.writer.into());
        self.absorbed.write(out);
        out.extend(self.hash);
        self.reached.write(out);
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (writer, absorbed) = (reader.number()?, Progress::read(reader)?);
        Ok(Self { writer, absorbed, hash: reader.array()?, reached: Progress::read(reader)? })
    }
}
