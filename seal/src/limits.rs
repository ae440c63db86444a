//! Limits. Past one, a call fails with [`ErrorKind::Limit`](crate::error::ErrorKind::Limit). A later release may raise them.

/// Fields and declared statistics in a table. A row of the store must fit a page even when each is a pointer.
pub const FIELDS: usize = 400;
/// Declared statistics of a table.
pub const STATISTICS: usize = 100;
/// Bins between the edges of a histogram.
pub const BINS: usize = 512;
/// Tags in a table.
pub const TAGS: usize = 100;
/// Bytes in the name of a table or column.
pub const NAME_BYTES: usize = 1024;
/// Bytes in all tags of one stream.
pub const TAG_BYTES: usize = 16 << 10;
/// Bytes of text in one row.
pub const ROW_BYTES: usize = 16 << 20;
/// The values that a query holds for exact quantiles, or to put overlapping rows in order.
pub const HELD_VALUES: u64 = 1 << 27;
/// Streams in a table.
pub const STREAMS: usize = 1_000_000;
/// Times that an identity can be rotated, and times that it can be recovered.
pub const SUCCESSIONS: usize = 500;
/// Owners that a table has had.
pub const OWNERS: usize = 100;
/// Erasures of a table.
pub const ERASURES: u32 = 1_000_000;
/// Rows of one stream with the same time, in one write.
pub const EQUAL_TIMES: usize = 1_000_000;
/// Bytes of points that a scan holds of one window, over all the streams that it merges.
pub const WINDOW_BYTES: usize = 1 << 30;
/// Rows in the answer to a query: buckets times groups.
pub const ANSWER_ROWS: usize = 5_000_000;
/// The sizes that the batch of an oblivious query can have, in pages.
pub const BATCH_PAGES: &[usize] = &[16, 64, 256, 1024, 4096];

#[cfg(test)]
mod tests {
    use timecrypt_core::oblivious::batch::Class;

    #[test]
    fn the_batches_are_those_that_a_store_answers() {
        assert_eq!(super::BATCH_PAGES, Class::ALL.map(Class::pages));
    }
}
