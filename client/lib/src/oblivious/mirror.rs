//! Copies a table's newest image to the second store.
//!
//! Each page is checked against the hashes that the owner signed, for which no key is needed. So the
//! first store cannot plant a bad page in both images, and watch for the reader who trips on it.

use super::image::PAGES_AT_ONCE;
use super::stand_in::{Image, StandIn};
use super::{no_image, of_second};
use crate::handle::Table;
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::store::Access;
use crate::store::conninfo::StoreAddress;
use crate::store::images::NextImage;
use std::sync::Arc;
use std::time::Duration;
use timecrypt_core::head::Span;
use timecrypt_core::oblivious::image::page_hash;
use timecrypt_seal::data::buckets::describe_seconds;
use timecrypt_seal::directory::listing::Listing;
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::verify::went_back;

/// How [`Client::mirror`] is to go about it.
#[derive(Debug, Clone, Default)]
pub struct MirrorOptions {
    readers: Vec<String>,
    takes_new_scope: bool,
}

impl MirrorOptions {
    /// Gives nobody access, and keeps the scope.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets this role of the second store read the copy.
    #[must_use]
    pub fn reader(mut self, role: &str) -> Self {
        self.readers.push(role.to_owned());
        self
    }

    /// Accepts an image whose resolution or points differ from the last one's, which is otherwise
    /// [`ErrorKind::Unconfirmed`]. They decide which queries fail.
    #[must_use]
    pub fn new_scope(self) -> Self {
        Self { takes_new_scope: true, ..self }
    }
}

/// What [`Client::mirror`] did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mirrored {
    /// The records in the image that it copied; 0 if the second store had that already.
    pub records: u64,
    /// The image's resolution.
    pub resolution: Duration,
    /// Whether the image has all points.
    pub has_points: bool,
}

/// Makes the table in the second store unless it is there, and begins an image.
fn begin(table: &Table, [first, second]: [&mut Session; 2]) -> Result<NextImage> {
    if second.store.extension()?.read_salt(table.id()).map_err(of_second)?.is_none() {
        let salt = first.store.extension()?.read_salt(table.id())?.unwrap_or_default();
        let listing = Listing::new(table.creator(), table.name(), &salt);
        verify(listing.id == table.id(), "The table's salt has changed.")?;
        second.store.queue_table(&listing, &table.state().definition).map_err(of_second)?;
    }
    second.store.extension()?.begin_image(table.id(), true).map_err(of_second)
}

fn copy(table: &Table, image: &Image, [first, second]: [&mut Session; 2], mut next: NextImage) -> Result<()> {
    let second = second.store.extension()?;
    for hashes in image.hashes.chunks(PAGES_AT_ONCE) {
        let (numbers, mut pages) = ((next.pages as i32..).take(hashes.len()).collect(), Vec::new());
        first.store.extension()?.read_pages(table.id(), image.root, numbers, &mut |page| {
            let is_signed = hashes.get(pages.len()) == Some(&page_hash(page));
            verify(is_signed, "A page of the image is not the one that the owner signed.")
                .map(|()| pages.push(page.to_vec()))
        })?;
        verify(pages.len() == hashes.len(), "Pages of an image are missing.")?;
        second.put_pages(table.id(), &mut next, pages).map_err(of_second)?;
    }
    second.end_image(table.id(), next, image.manifest.state.scope, image.signed.clone()).map_err(of_second)
}

impl Client {
    /// Copies the newest image of a table to `second`. It takes no key of the table, only trust in its
    /// owner. The role at `second` comes to own the copy.
    pub fn mirror(&self, name: &str, second: StoreAddress, options: &MirrorOptions) -> Result<Mirrored> {
        let (second, table) = (self.at_second(second)?, self.table_without_keys(name)?);
        let mut first = Session::new(self);
        first.isolate();
        first.memory()?;
        let root = *first.roots(&table)?.first().ok_or_else(|| no_image("the first store has no image to mirror"))?;
        let image = Arc::new(first.image(&table, root)?);
        Session::new(self).heads(&table, Vec::new())?;
        StandIn::new(image.clone(), format!("mirror {}", second.store_name())).check_heads(&table, &mut first)?;

        let (mut second, state) = (Session::writing(&second), &image.manifest.state);
        let next = begin(&table, [&mut first, &mut second])?;
        let resolution = Duration::from_secs(table.window().as_secs().saturating_mul(state.scope.width.unsigned_abs()));
        let mut mirrored = Mirrored { records: 0, resolution, has_points: state.scope.has_points };
        if next.scope.is_some_and(|scope| scope != (state.scope.width, state.scope.has_points))
            && !options.takes_new_scope
        {
            let (every, points) =
                (describe_seconds(resolution.as_secs()), if mirrored.has_points { "all" } else { "no" });
            return Err(Error::new(ErrorKind::Unconfirmed, "the image has another scope than the last one")
                .with_detail(format!(
                    "It has totals per {every} and {points} points. Its owner should confirm that."
                )));
        }
        if next.newest != Some(root) {
            // This home may be new, and remember less than the second store.
            let last = next.newest.and_then(|root| second.image(&table, root).ok());
            if last.is_some_and(|last| last.manifest.state.time > state.time) {
                return Err(went_back("an image"));
            }
            copy(&table, &image, [&mut first, &mut second], next)?;
            let spans = image.streams.iter().flat_map(|(head, _)| &head.spans);
            mirrored.records = spans.map(Span::records).fold(0, u64::saturating_add);
        }
        for role in &options.readers {
            second.store.set_access(table.id(), role, Access::Read, false).map_err(of_second)?;
        }
        second.commit().map_err(of_second).map(|()| mirrored)
    }
}
