//! Fuzzes the decoder that `DECODER` names. See `scripts/fuzz.sh`.

#![no_main]

use std::sync::LazyLock;
use timecrypt::fuzzing::{Decoder, decoder};

static DECODER: LazyLock<Decoder> =
    LazyLock::new(|| decoder(&std::env::var("DECODER").unwrap_or_default()).expect("DECODER names no decoder"));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    DECODER(bytes);
});
