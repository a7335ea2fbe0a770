//! A JSON document of any size, read value by value.
//!
//! serde_json is several times as fast on a slice as on a reader, so each value is parsed from a window of the text.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use super::events::label;
use crate::types::format_bytes;

/// How much is read at a time. It fits a core's cache.
const WINDOW_BYTES: usize = 256 << 10;
const LARGEST_VALUE_BYTES: usize = 16 << 20;

pub struct Stream<R> {
    source: R,
    window: Vec<u8>,
    /// The first byte of the window that has not been used.
    at: usize,
    /// The bytes before the window.
    passed: u64,
    most_bytes: u64,
}

impl<R: Read> Stream<R> {
    pub fn new(source: R, most_bytes: u64) -> Self {
        Self { source, window: Vec::new(), at: 0, passed: 0, most_bytes }
    }

    /// Moves the window on, and says whether there was more to read.
    fn advance(&mut self) -> Result<bool> {
        self.window.drain(..self.at);
        self.passed += std::mem::take(&mut self.at) as u64;
        let kept = self.window.len();
        ensure!(
            kept < LARGEST_VALUE_BYTES,
            "one of its values passes the limit of {}",
            format_bytes(LARGEST_VALUE_BYTES)
        );
        ensure!(
            self.passed <= self.most_bytes,
            "it unpacks to more than its limit of {}",
            format_bytes(self.most_bytes as usize)
        );
        let mut more = self.source.by_ref().take(kept.max(WINDOW_BYTES) as u64);
        Ok(more.read_to_end(&mut self.window).context("it is cut short or damaged")? > 0)
    }

    /// The next byte that is not white space, if the text has one.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            self.at = self.window.len() - self.window[self.at..].trim_ascii_start().len();
            if self.at < self.window.len() || !self.advance()? {
                return Ok(self.window.get(self.at).copied());
            }
        }
    }

    /// Passes `mark` if it comes next.
    pub fn take(&mut self, mark: u8) -> Result<bool> {
        let is_next = self.peek()?.context("it is cut short")? == mark;
        self.at += usize::from(is_next);
        Ok(is_next)
    }

    pub fn expect(&mut self, mark: u8) -> Result<()> {
        ensure!(
            self.take(mark)?,
            "it lacks a '{}' at byte {}",
            char::from(mark),
            self.passed + self.at as u64
        );
        Ok(())
    }

    /// Calls `item` for each item of a list or an object that has been opened.
    pub fn items(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        while !self.take(close)? {
            item(self)?;
            if !self.take(b',')? {
                return self.expect(close);
            }
        }
        Ok(())
    }

    /// The next value, and its text for a second look.
    pub fn value<T: DeserializeOwned>(&mut self) -> Result<(T, &[u8])> {
        loop {
            let text = &self.window[self.at..];
            let mut values = serde_json::Deserializer::from_slice(text).into_iter();
            match values.next() {
                // A number that ends with the window may go on.
                Some(Ok(value)) if values.byte_offset() < text.len() => {
                    let length = values.byte_offset();
                    self.at += length;
                    return Ok((value, &self.window[self.at - length..self.at]));
                }
                Some(Err(error)) if !error.is_eof() => {
                    // The window may end inside a number, or before the end of a broken name.
                    let may_be_cut =
                        text.len() < WINDOW_BYTES || text.last().is_some_and(|last| b".eE+-".contains(last));
                    let has_changed = (may_be_cut && self.advance()?) || self.mend_name();
                    let at = self.passed + self.at as u64;
                    ensure!(
                        has_changed,
                        "its value at byte {at} is wrong: {} of that value",
                        label(&error.to_string())
                    );
                }
                _ => ensure!(self.advance()?, "it is cut short"),
            }
        }
    }

    /// Old versions of PyTorch's profiler did not escape an event's name, which they wrote between `"name": "` and
    /// `", "pid"` on one line. Replaces what JSON forbids there, and says whether there was any.
    fn mend_name(&mut self) -> bool {
        let after = |text: &[u8], mark: &[u8]| text.windows(mark.len()).position(|part| part == mark);
        let (open, close) = (br#""name": ""#, br#"", "pid""#);
        let text = &mut self.window[self.at..];
        let Some(start) = after(text, open).map(|at| at + open.len()) else { return false };
        let Some(length) = after(&text[start..], close) else { return false };
        let name = &mut text[start..start + length];
        let is_forbidden = |byte: u8| matches!(byte, b'"' | b'\\' | ..b' ' | 0x80..);
        if after(name, br#"": "#).is_some() || !name.iter().copied().any(is_forbidden) {
            return false;
        }
        for byte in name.iter_mut().filter(|byte| is_forbidden(**byte)) {
            *byte = b'?';
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_window_may_end_anywhere_in_a_value() {
        let items = r#"{"time": -1.5e+3, "name": "é\u00e9", "more": [-2.5E-1, true]}, 1234.5]"#;
        for inside in 0..items.len() {
            let text = " ".repeat(WINDOW_BYTES - inside) + items;
            let mut stream = Stream::new(text.as_bytes(), u64::MAX);
            stream.peek().unwrap();
            stream.value::<serde::de::IgnoredAny>().unwrap();
            stream.expect(b',').unwrap();
            assert_eq!(stream.value::<Value>().unwrap().0, json!(1234.5), "{inside}");
        }
    }
}
