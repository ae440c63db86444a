//! The store's part in oblivious queries: answering a batch of keys from an image's pages.

use crate::error::OrRaise;
use crate::read::layout::Layout;
use crate::spi::{Argument, Plan};
use pgrx::prelude::*;
use timecrypt_core::oblivious::batch::Shares;
use timecrypt_core::oblivious::image::PAGE_BYTES;

/// PostgreSQL copies a value several times on its way out, which costs little while it fits the cache.
const ROW_BYTES: usize = 4 * PAGE_BYTES;

#[pg_extern(sql = false)]
fn read_shares(table_id: &[u8], root: &[u8], batch: &[u8]) -> SetOfIterator<'static, Vec<u8>> {
    let (layout, mut id, mut pages) = (Layout::load(table_id), 0_i64, 0);
    let sql = format!(
        "SELECT id, pages FROM timecrypt._image(timecrypt._table($1), $2) JOIN {} USING (id)",
        layout.relation("images")
    );
    Plan::Kept.for_all_rows(&sql, &[table_id, root].map(Argument::new), |row| {
        (id, pages) = row.get(0).zip(row.get(1)).unwrap_or_default();
    });

    let index = |number: i32| number.try_into().unwrap_or(usize::MAX);
    let mut shares = Shares::new(batch, index(pages)).or_raise("batch");
    let limit = if shares.pages() < index(pages) { "AND number < $2" } else { "" };
    let sql = format!("SELECT number, page FROM {} WHERE image = $1 {limit}", layout.relation("pages"));
    Plan::Kept.for_all_rows(&sql, &[id, shares.pages() as i64].map(Argument::new), |row| {
        shares.add(index(row.get(0).unwrap_or(-1)), row.bytes(1)).or_raise("image");
    });
    let starts = (0..shares.bytes().len()).step_by(ROW_BYTES);
    SetOfIterator::new(starts.map(move |start| shares.bytes()[start..][..ROW_BYTES].to_vec()))
}
