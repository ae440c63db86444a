//! Decodes a file piece by piece. Its encoding is never guessed, since a wrong guess would store wrong text.

use std::io::{self, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::error::{Error, Result};

/// Stands for bytes that could not be decoded. Unicode reserves it for such internal use.
pub const DAMAGE: char = '\u{ffff}';

const PIECE: usize = 256 << 10;

/// The encoding of the input's byte-order mark, or else the one that was `named`, or else UTF-8.
pub fn choose(head: &[u8], named: Option<&'static Encoding>) -> Result<&'static Encoding> {
    // The name "utf-16" does not say which order is meant.
    let is_utf16 = |encoding| [UTF_16LE, UTF_16BE].contains(&encoding);
    match (Encoding::for_bom(head).map(|(marked, _)| marked), named) {
        (Some(marked), Some(named)) if marked != named && !(is_utf16(marked) && is_utf16(named)) => {
            let message = format!("the input's byte-order mark says {}, not {}", marked.name(), named.name());
            Err(Error::failed(message).hint("Leave out --encoding."))
        }
        (marked, named) => Ok(marked.or(named).unwrap_or(UTF_8)),
    }
}

/// Decoded input, of which a reader takes as much as makes a whole row.
pub struct Text {
    input: Box<dyn Read>,
    decoder: Decoder,
    piece: Vec<u8>,
    text: String,
    taken: usize,
    pub ended: bool,
    /// Whether [`DAMAGE`] has been put in anywhere so far.
    pub damaged: bool,
}

impl Text {
    pub fn new(input: Box<dyn Read>, encoding: &'static Encoding) -> Self {
        let decoder = encoding.new_decoder();
        Self { input, decoder, piece: vec![0; PIECE], text: String::new(), taken: 0, ended: false, damaged: false }
    }

    pub fn rest(&self) -> &str {
        &self.text[self.taken..]
    }

    pub fn take(&mut self, length: usize) {
        self.taken += length;
    }

    /// Adds the next piece of input to the rest.
    pub fn fill(&mut self) -> io::Result<()> {
        let length = self.input.read(&mut self.piece)?;
        self.ended = length == 0;
        self.text.drain(..self.taken);
        self.taken = 0;
        let mut bytes = &self.piece[..length];
        loop {
            self.text.reserve(bytes.len() + 16);
            let (result, read) = self.decoder.decode_to_string_without_replacement(bytes, &mut self.text, self.ended);
            bytes = &bytes[read..];
            match result {
                DecoderResult::InputEmpty => return Ok(()),
                DecoderResult::OutputFull => {}
                DecoderResult::Malformed(..) => {
                    self.damaged = true;
                    self.text.push(DAMAGE);
                }
            }
        }
    }
}
