//! Fetches any set of pages in one scan, with a probabilistic batch code (Angel, Chen, Laine and
//! Setty, S&P 2018).
//!
//! A public random seed puts each page in one bucket of each of four tables. The reader matches the
//! pages that it wants to distinct buckets, and sends a key for every bucket: for that page, or
//! for a place past the bucket's end. A store's *share* of a bucket is the XOR of the pages that its
//! key selects, so the two shares XOR to the page, or to zeros.
//!
//! What a store sees depends on the [`Class`] and the number of pages that it is to scan, and on nothing else.

use super::dpf::{self, Key};
use super::image::{MAX_PAGES, PAGE_BYTES};
use crate::codec::{Format, FormatError, Result, Writer, require};
use aes::Aes128Enc;
use aes::cipher::{Array, BlockCipherEncrypt, KeyInit};
use smallvec::SmallVec;
use std::collections::{BTreeSet, VecDeque};

const TABLES: usize = 4;
const BLOCK_BYTES: usize = 128;
const _: () = assert!(PAGE_BYTES.is_multiple_of(BLOCK_BYTES));

/// The most pages that a batch fetches. Every batch is padded to one of a few.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Class(usize);

impl Class {
    /// Smallest first.
    pub const ALL: [Self; 5] = [Self(16), Self(64), Self(256), Self(1024), Self(4096)];

    /// The class of exactly this many pages.
    pub fn of(pages: usize) -> Option<Self> {
        Self::ALL.into_iter().find(|class| class.0 == pages)
    }

    /// Its number of pages.
    pub fn pages(self) -> usize {
        self.0
    }

    /// Buckets in each table. With so many, pages have no matching with a probability below 2^-40.
    fn width(self) -> usize {
        self.0 / 2 + 3
    }

    /// The length of a store's answer.
    pub fn share_bytes(self) -> usize {
        TABLES * self.width() * PAGE_BYTES
    }
}

#[derive(Clone, Copy, Default)]
struct Seat {
    bucket: u32,
    /// Among the bucket's pages, in the order of their numbers.
    rank: u32,
}

/// Which pages are in which buckets.
struct Layout {
    seats: Vec<[Seat; TABLES]>,
    sizes: Vec<u32>,
    /// That of all keys. It has a place past the end of every bucket.
    domain: usize,
}

impl Layout {
    fn new(seed: &[u8; 16], class: Class, pages: usize) -> Self {
        let mut blocks: Vec<_> = (0..pages as u128).map(u128::to_le_bytes).collect();
        Aes128Enc::new(seed.into()).encrypt_blocks(Array::cast_slice_from_core_mut(&mut blocks));
        let (width, mut sizes) = (class.width(), vec![0; TABLES * class.width()]);
        let seats = blocks.iter().map(|block| {
            std::array::from_fn(|table| {
                let random = u64::from(u32::from_le_bytes(block.as_chunks().0[table]));
                let bucket = table * width + ((random * width as u64) >> 32) as usize;
                sizes[bucket] += 1;
                Seat { bucket: bucket as u32, rank: sizes[bucket] - 1 }
            })
        });
        let seats = seats.collect();
        Self { seats, domain: sizes.iter().max().map_or(0, |&size| size as usize) + 1, sizes }
    }

    /// Each bucket's page, such that every wanted page has a bucket.
    fn matching(&self, wanted: &BTreeSet<u32>) -> Option<Vec<Option<u32>>> {
        let buckets = |page: u32| self.seats[page as usize].map(|seat| seat.bucket as usize);
        let mut held = vec![None; self.sizes.len()];
        // For each bucket: the page whose search last reached it, and the bucket that it came from.
        let mut reached = vec![(None, None); held.len()];
        for &page in wanted {
            let mut queue: VecDeque<_> = buckets(page).map(|bucket| (bucket, None)).into();
            let mut free = loop {
                let (bucket, from) = queue.pop_front()?;
                if reached[bucket].0 != Some(page) {
                    reached[bucket] = (Some(page), from);
                    let Some(other) = held[bucket] else { break bucket };
                    queue.extend(buckets(other).map(|next| (next, Some(bucket))));
                }
            };
            while let Some(from) = reached[free].1 {
                (held[free], free) = (held[from], from);
            }
            held[free] = Some(page);
        }
        Some(held)
    }
}

/// What a reader sends, and what it must get back.
pub struct Batch {
    /// One for each store.
    pub requests: [Vec<u8>; 2],
    /// The page that each bucket's shares give. `None` gives zeros.
    pub buckets: Vec<Option<u32>>,
}

impl Batch {
    /// Asks for `wanted`, which fit `class`, of an image of `pages`. `random` fills bytes from a
    /// secure generator.
    pub fn new<E>(
        class: Class,
        pages: usize,
        wanted: &BTreeSet<u32>,
        mut random: impl FnMut(&mut [u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<Self, E> {
        assert!(wanted.len() <= class.pages() && wanted.last().is_none_or(|&last| (last as usize) < pages));
        let mut seed = [0; 16];
        let (layout, buckets) = loop {
            random(&mut seed)?;
            let layout = Layout::new(&seed, class, pages);
            if let Some(buckets) = layout.matching(wanted) {
                break (layout, buckets);
            }
        };
        let mut start = Format::PAGE_REQUEST.begin();
        start.put_unsigned(class.pages() as u64);
        start.extend(seed);
        let (mut requests, mut roots) = ([start.clone(), start], vec![[[0; 16]; 2]; buckets.len()]);
        random(roots.as_flattened_mut().as_flattened_mut())?;
        for (bucket, (page, roots)) in buckets.iter().zip(roots).enumerate() {
            let rank = |page: u32| layout.seats[page as usize][bucket / class.width()].rank;
            let keys = Key::pair(layout.domain, page.map_or(layout.sizes[bucket], rank) as usize, roots);
            keys.iter().zip(&mut requests).for_each(|(key, request)| key.write(request));
        }
        Ok(Self { requests, buckets })
    }
}

impl Batch {
    /// The same for a batch that was made for only the first `pages` of an image.
    #[must_use]
    pub fn of_first(mut self, pages: usize) -> Self {
        let mut limit = vec![0];
        limit.put_unsigned(pages as u64);
        self.requests.iter_mut().for_each(|request| drop(request.splice(1..1, limit.iter().copied())));
        self
    }
}

/// XORs `other` into `bytes`.
#[inline]
pub fn xor(bytes: &mut [u8], other: &[u8]) {
    bytes.iter_mut().zip(other).for_each(|(byte, other)| *byte ^= other);
}

/// A store's answer to a request, as it grows.
pub struct Shares {
    seats: Vec<[Seat; TABLES]>,
    /// Each bucket's expanded key.
    selected: Vec<Vec<u128>>,
    shares: Vec<u8>,
}

impl Shares {
    /// Expands a request for an image of `pages`.
    pub fn new(request: &[u8], pages: usize) -> Result<Self> {
        require(pages <= MAX_PAGES, "number of pages")?;
        Format::PAGE_REQUEST.whole(request, |reader| {
            let (pages, class) = match reader.number()? {
                0 => (reader.number::<usize>()?.min(pages), reader.number()?),
                class => (pages, class),
            };
            let class = Class::of(class).ok_or(FormatError::Invalid("size class"))?;
            let Layout { seats, sizes, domain } = Layout::new(&reader.array()?, class, pages);
            let selected = sizes.iter().map(|_| Ok(Key::read(reader, domain)?.expand())).collect::<Result<_>>()?;
            Ok(Self { seats, selected, shares: vec![0; class.share_bytes()] })
        })
    }

    /// How many of the image's first pages it takes.
    pub fn pages(&self) -> usize {
        self.seats.len()
    }

    /// Takes in a page. Each must come once, in any order.
    #[inline]
    pub fn add(&mut self, number: usize, page: &[u8]) -> Result<()> {
        let seats = self.seats.get(number).filter(|_| page.len() == PAGE_BYTES).ok_or(FormatError::Invalid("page"))?;
        let is_selected = |seat: &&Seat| dpf::output(&self.selected[seat.bucket as usize], seat.rank as usize);
        let buckets: SmallVec<[usize; TABLES]> =
            seats.iter().filter(is_selected).map(|seat| seat.bucket as usize).collect();
        // A block goes to all its buckets while the next is on its way from memory.
        let (buckets, (shares, _)) = (&buckets[..], self.shares.as_chunks_mut::<BLOCK_BYTES>());
        for (index, &block) in page.as_chunks::<BLOCK_BYTES>().0.iter().enumerate() {
            for bucket in buckets {
                xor(&mut shares[bucket * (PAGE_BYTES / BLOCK_BYTES) + index], &block);
            }
        }
        Ok(())
    }

    /// Each bucket's share, one after the other.
    pub fn bytes(&self) -> &[u8] {
        &self.shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, RngCore, SeedableRng, rngs::StdRng, seq::index::sample};
    use std::convert::Infallible;

    fn batch(class: Class, pages: usize, wanted: &BTreeSet<u32>, rng: &mut StdRng) -> Batch {
        let fill = |bytes: &mut [u8]| {
            rng.fill_bytes(bytes);
            Ok::<_, Infallible>(())
        };
        Batch::new(class, pages, wanted, fill).unwrap()
    }

    #[test]
    fn shares_give_the_wanted_pages_and_zeros() {
        let mut rng = StdRng::seed_from_u64(1);
        for (class, pages, count) in [(16, 1, 1), (16, 16, 16), (16, 1500, 0), (16, 1500, 16), (256, 300, 256)] {
            let image: Vec<_> = (0..pages).map(|_| rng.random::<[u8; 32]>().repeat(PAGE_BYTES / 32)).collect();
            let wanted = sample(&mut rng, pages, count).iter().map(|page| page as u32).collect();
            let Batch { requests, buckets } = batch(Class(class), pages, &wanted, &mut rng);
            let [mut joined, other] = requests.map(|request| {
                let mut shares = Shares::new(&request, pages).unwrap();
                image.iter().enumerate().rev().for_each(|(number, page)| shares.add(number, page).unwrap());
                shares.shares
            });
            xor(&mut joined, &other);
            assert_eq!(buckets.iter().flatten().copied().collect::<BTreeSet<_>>(), wanted);
            for (got, page) in joined.chunks(PAGE_BYTES).zip(buckets) {
                assert!(got == page.map_or(&[0; PAGE_BYTES][..], |page| &image[page as usize]));
            }
        }
    }

    #[test]
    fn with_the_same_randomness_a_request_has_the_same_layout_and_length_whatever_is_wanted() {
        let request = |wanted: &[u32]| {
            let wanted = wanted.iter().copied().collect();
            batch(Class(16), 5000, &wanted, &mut StdRng::seed_from_u64(2)).requests.map(|r| (r.len(), r[..18].to_vec()))
        };
        assert_eq!(request(&[]), request(&[0, 1, 2, 4999]));
    }

    #[test]
    fn a_matching_moves_pages_aside_and_fails_only_where_there_is_none() {
        let layout = |pages: &[[u32; TABLES]]| Layout {
            seats: pages.iter().map(|buckets| buckets.map(|bucket| Seat { bucket, rank: 0 })).collect(),
            sizes: vec![0; 6],
            domain: 1,
        };
        let pages = [[0, 1, 2, 4], [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3]];
        let held = layout(&pages).matching(&(0..5).collect()).unwrap();
        assert_eq!((held[4], held.iter().flatten().sum::<u32>(), held[5]), (Some(0), 10, None));
        assert_eq!(layout(&pages).matching(&(1..6).collect()), None);
    }

    /// By Hall's theorem there is a matching unless some k pages lie within k − 1 buckets. This adds
    /// up the chances of all such sets. Spreading those buckets evenly over the tables is the worst case.
    #[test]
    fn a_seed_is_drawn_again_with_a_probability_below_two_to_the_minus_forty() {
        let ln_choose = |n: usize, k: usize| (0..k).map(|i| ((n - i) as f64 / (i + 1) as f64).ln()).sum::<f64>();
        for class in Class::ALL {
            let (pages, width) = (class.pages(), class.width());
            let chance = |k: usize| {
                let spread = (0..TABLES).map(|table| (k - 1 + table) / TABLES);
                let within = spread.map(|buckets| k as f64 * (buckets as f64 / width as f64).ln()).sum::<f64>();
                // With four buckets, each table must give one.
                let sets = if k == 5 { 4.0 * (width as f64).ln() } else { ln_choose(TABLES * width, k - 1) };
                (ln_choose(pages, k) + sets + within).exp()
            };
            let bound = (TABLES + 1..=pages).map(chance).sum::<f64>().log2();
            assert!(bound < -40.0, "{class:?}: {bound}");
        }
    }
}
