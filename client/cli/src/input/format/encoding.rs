//! Recognises a file's encoding and decodes it piece by piece.

use std::io::{self, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::source::read_error;
use crate::error::{Error, Result};

/// Stands for bytes that could not be decoded. Unicode reserves it for such internal use.
pub const DAMAGE: char = '\u{ffff}';

const PIECE: usize = 256 << 10;

/// The encoding that was `named`, or else the one that the first bytes show, by a byte-order mark or
/// by the zeros of UTF-16.
pub fn choose(head: &[u8], named: Option<&'static Encoding>) -> Result<Option<&'static Encoding>> {
    if head.starts_with(b"\xff\xfe\0\0") || head.starts_with(b"\0\0\xfe\xff") {
        return Err(Error::failed("the input is UTF-32").hint("Pipe it in through `iconv -f utf-32 -t utf-8`."));
    }
    // The name "utf-16" does not say which order is meant.
    let is_utf16 = |encoding| [UTF_16LE, UTF_16BE].contains(&encoding);
    match (Encoding::for_bom(head).map(|(marked, _)| marked), named) {
        (Some(marked), Some(named)) if marked != named && !(is_utf16(marked) && is_utf16(named)) => {
            let message = format!("the input's byte-order mark says {}, not {}", marked.name(), named.name());
            return Err(Error::failed(message).hint("Leave out --encoding."));
        }
        (Some(encoding), _) | (_, Some(encoding)) => return Ok(Some(encoding)),
        (None, None) => {}
    }
    let head = &head[..head.len().min(4096)];
    let zeros = |offset| head.iter().skip(offset).step_by(2).filter(|byte| **byte == 0).count();
    let (even, odd) = (zeros(0), zeros(1));
    Ok([(odd, even, UTF_16LE), (even, odd, UTF_16BE)]
        .into_iter()
        .find(|&(high, low, _)| high > head.len() / 4 && high > low * 4)
        .map(|(.., encoding)| encoding))
}

/// The encoding of input that is not UTF-8: Windows-1252, unless something speaks against it.
///
/// Western text has its accented letters mostly alone among ASCII ones, while other scripts fill
/// whole words with them. Well-formed UTF-8 is unlikely to appear in either by chance.
pub fn legacy(mut input: impl Read) -> Result<&'static Encoding> {
    let (mut western, mut foreign, mut utf8) = (0, 0, 0);
    let mut run = Vec::new();
    let mut piece = vec![0; PIECE];
    loop {
        let length = input.read(&mut piece).map_err(read_error)?;
        // One ASCII byte after the end closes the last run.
        for &byte in if length == 0 { b"\n" } else { &piece[..length] } {
            if !byte.is_ascii() && run.len() < PIECE {
                run.push(byte);
            } else if !run.is_empty() {
                match run.len() {
                    _ if str::from_utf8(&run).is_ok() => utf8 += 1,
                    1 | 2 => western += 1,
                    length => foreign += length,
                }
                run.clear();
            }
        }
        if length == 0 {
            break;
        }
    }
    if foreign > western {
        Err(Error::failed("the input is not UTF-8, and does not look like Windows-1252")
            .hint("Name its encoding, as in --encoding windows-1251, shift_jis or gbk."))
    } else if utf8 * 20 > western {
        Err(Error::failed("the input is partly UTF-8 and partly something else")
            .hint("--encoding utf-8 reports the other rows as bad; --encoding windows-1252 reads all as that."))
    } else {
        Ok(WINDOWS_1252)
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
    pub fn new(input: Box<dyn Read>, encoding: Option<&'static Encoding>) -> Self {
        let decoder = encoding.unwrap_or(UTF_8).new_decoder();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utf16_is_recognised_without_a_mark() {
        assert_eq!(choose(b"t\0,\0v\0\n\0", None).unwrap(), Some(UTF_16LE));
        assert_eq!(choose(b"\0t\0,\0v\0\n", None).unwrap(), Some(UTF_16BE));
        assert_eq!(choose(b"t,v\n", None).unwrap(), None);
    }

    #[test]
    fn only_western_text_is_taken_for_windows_1252() {
        assert_eq!(legacy(&b"Gr\xf6\xdfe in \xb0C"[..]).unwrap(), WINDOWS_1252);
        assert!(legacy(&b"city,\xcc\xee\xf1\xea\xe2\xe0"[..]).is_err());
        assert!(legacy(&b"caf\xc3\xa9 caf\xe9"[..]).is_err());
    }
}
