//! The setting `timecrypt.max_age`.

use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::time::Duration;
use timecrypt::Selection;

static MAX_AGE: GucSetting<i32> = GucSetting::<i32>::new(0);

pub fn register() {
    GucRegistry::define_int_guc(
        c"timecrypt.max_age",
        c"Fails a read of a stream that was last signed longer ago than this.",
        c"0 allows any age.",
        &MAX_AGE,
        0,
        i32::MAX,
        GucContext::Userset,
        GucFlags::UNIT_S,
    );
}

pub fn limit(selection: Selection<'_>) -> Selection<'_> {
    match MAX_AGE.get() {
        0 => selection,
        seconds => selection.max_age(Duration::from_secs(seconds.unsigned_abs().into())),
    }
}
