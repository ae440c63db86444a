//! The calls that keep and serve feeds. They are the same with the extension and without.

use super::calls::call;
use super::connection::Statement;
use super::{EachValue, Store};
use timecrypt_core::feed::{TRACKS, Track};
use timecrypt_core::ids::Hash;
use timecrypt_seal::error::Result;
use timecrypt_seal::feed::slab::NewSlab;
use tokio_postgres::types::Type;

/// A writer, and for each of its tracks the number of the first slab to send.
pub type Firsts = (u32, [i64; TRACKS as usize]);

fn append(table: Hash, entries: Option<u64>, slab: NewSlab) -> Statement {
    let of_others =
        |index: u8| Some(slab.known.of(index) as i64).filter(|&number| number > 0 && index != slab.track.index);
    let last = (0..TRACKS).rfind(|&index| of_others(index).is_some());
    let known = Vec::from_iter(last.into_iter().flat_map(|last| 0..=last).map(of_others));
    let append = Statement::new("SELECT timecrypt.append_slab($1, $2, $3, $4, $5, $6, $7, $8)").bytes(table);
    let append = append.bind(Type::INT8, entries.map(|entries| entries as i64)).bytes(slab.opening);
    let append = append.bind(Type::INT8_ARRAY, known).bind(Type::INT8, slab.track.id());
    append.bind(Type::INT8, slab.tip.number as i64).bytes(slab.signed).bind(Type::BYTEA_ARRAY, slab.sheets)
}

fn read(table: Hash, firsts: &[Firsts]) -> Statement {
    let writers: Vec<i64> = firsts.iter().map(|(writer, _)| (*writer).into()).collect();
    let firsts: Vec<i64> = firsts.iter().flat_map(|(_, numbers)| numbers).copied().collect();
    let read = Statement::new("SELECT timecrypt.read_feeds($1, $2, $3)").bytes(table);
    read.bind(Type::INT8_ARRAY, writers).bind(Type::INT8_ARRAY, firsts)
}

impl Store {
    /// Waits until nobody else can add to a track, or with `None` to any. It comes before the table's other locks.
    pub fn queue_feed_lock(&mut self, table: Hash, track: Option<Track>) -> Result<()> {
        self.0.queue(call(table, "lock_feeds($1, $2)").bind(Type::INT8, track.map(Track::id)))
    }

    /// For a transaction that has locked the slab's track.
    pub fn queue_slab(&mut self, table: Hash, slab: NewSlab) -> Result<()> {
        self.0.queue(append(table, None, slab))
    }

    /// False if the store says that the feed or the directory is not as the slab's writer saw it.
    pub fn append_slab(&mut self, table: Hash, slab: NewSlab) -> Result<bool> {
        self.0.one(append(table, Some(slab.entries), slab), |row| row.get(0))
    }

    /// Track by track, each in order. The last slab of each comes in any case.
    pub fn read_feeds(&mut self, table: Hash, firsts: &[Firsts], visit: EachValue<'_>) -> Result<()> {
        self.0.values(read(table, firsts), visit)
    }

    /// Asks for that along with the next exchange, which gives `take` the slabs unless it has had to connect again.
    pub fn ask_feeds(
        &mut self,
        table: Hash,
        firsts: &[Firsts],
        mut take: impl FnMut(&[u8]) + Send + 'static,
    ) -> Result<()> {
        self.0.connection()?.ask_all(read(table, firsts), move |row| take(row.get(0).unwrap_or_default()));
        Ok(())
    }

    /// Sheets by their track, their slab's number and their index, in that order.
    pub fn read_sheets(&mut self, table: Hash, sheets: &[(Track, u64, usize)], visit: EachValue<'_>) -> Result<()> {
        let read = Statement::new("SELECT timecrypt.read_sheets($1, $2, $3, $4)").bytes(table);
        let read = read.bind(Type::INT8_ARRAY, Vec::from_iter(sheets.iter().map(|(track, ..)| track.id())));
        let read = read.bind(Type::INT8_ARRAY, Vec::from_iter(sheets.iter().map(|&(_, number, _)| number as i64)));
        self.0
            .values(read.bind(Type::INT4_ARRAY, Vec::from_iter(sheets.iter().map(|&(.., index)| index as i32))), visit)
    }

    /// How many slabs of a writer the store says that it keeps.
    pub fn count_slabs(&mut self, table: Hash, writer: u32) -> Result<u64> {
        let count = call(table, "count_slabs($1, $2)").bind(Type::INT8, i64::from(writer));
        self.0.one(count, |row| Ok(row.get::<i64>(0)?.unsigned_abs()))
    }

    /// Deletes the slabs up to a number, or with `None` a whole track.
    pub fn queue_slab_deletion(&mut self, table: Hash, absorbed: &[(Track, Option<u64>)]) -> Result<()> {
        let number = |number: Option<u64>| number.map_or(i64::MAX, |number| number as i64);
        let (tracks, numbers): (Vec<_>, Vec<_>) = absorbed.iter().map(|&(track, at)| (track.id(), number(at))).unzip();
        self.0
            .queue(call(table, "drop_slabs($1, $2, $3)").bind(Type::INT8_ARRAY, tracks).bind(Type::INT8_ARRAY, numbers))
    }
}
