//! The rows of a CSV file, as tools, spreadsheets and people write them.
//!
//! The header may come after a title or a program's output, and it decides the delimiter. The file is read a row at a
//! time, so its size does not matter.

use std::{
    collections::VecDeque,
    io::{self, BufRead, BufReader, Read},
};

use csv_core::ReadRecordResult;
use encoding_rs_io::DecodeReaderBytes;
use itertools::Itertools;

use crate::files::decoded;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// No row is this long, so a file without line ends is not read whole.
const LONGEST_LINE: usize = 16 << 20;
/// A quote that is still open after this many lines was not the start of a cell.
const MOST_LINES_PER_ROW: usize = 64;

/// Splits text into cells.
struct Splitter {
    parser: csv_core::Reader,
    delimiter: u8,
    /// Whether a space follows each delimiter, as in a file that was typed.
    is_padded: bool,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    cells: usize,
}

impl Splitter {
    fn new(delimiter: u8, is_padded: bool) -> Self {
        let parser = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
        Self { parser, delimiter, is_padded, bytes: Vec::new(), ends: Vec::new(), cells: 0 }
    }

    /// Returns whether every quoted cell is closed.
    fn split(&mut self, text: &str) -> bool {
        let delimiter = char::from(self.delimiter);
        // A quote opens a cell only directly after the delimiter.
        let unpadded =
            self.is_padded.then(|| text.replace(&format!("{delimiter} \""), &format!("{delimiter}\"")));
        let text = unpadded.as_deref().unwrap_or(text);
        self.parser.reset();
        if self.bytes.len() < text.len() + 2 {
            self.bytes.resize(text.len() + 2, 0);
            self.ends.resize(text.len() + 2, 0);
        }
        let (_, _, written, cells) =
            self.parser.read_record(text.as_bytes(), &mut self.bytes, &mut self.ends);
        let (state, _, _, last) =
            self.parser.read_record(b"\n", &mut self.bytes[written..], &mut self.ends[cells..]);
        self.cells = cells + last;
        state == ReadRecordResult::Record || text.is_empty()
    }

    fn cells(&self) -> Vec<&str> {
        let bounds = [0].iter().chain(&self.ends[..self.cells]).tuple_windows();
        bounds
            .map(|(&start, &end)| str::from_utf8(&self.bytes[start..end]).unwrap_or_default().trim())
            .collect()
    }

    /// Whether `line` can go on from an open quote: if it closes the quote, the cell ends there.
    fn can_continue(&self, line: &str) -> bool {
        let unescaped = line.replace("\"\"", "");
        unescaped
            .split_once('"')
            .is_none_or(|(_, rest)| rest.bytes().next().is_none_or(|next| next == self.delimiter))
    }
}

/// A table's column names, in lower case.
#[derive(Clone, Debug)]
pub struct Header {
    pub names: Vec<String>,
    pub delimiter: u8,
    is_padded: bool,
}

impl Header {
    /// Reads `text` as a header, if under some delimiter it has a column for each of `required`, which are in lower case.
    pub fn parse(text: &str, required: &[&str]) -> Option<Self> {
        let lower = text.to_lowercase();
        if !required.iter().all(|name| lower.contains(name)) {
            return None;
        }
        DELIMITERS.into_iter().find_map(|delimiter| {
            let is_padded = lower.contains(&format!("{} ", char::from(delimiter)));
            let mut splitter = Splitter::new(delimiter, is_padded);
            splitter.split(&lower);
            let names = splitter.cells().into_iter().map(str::to_owned).collect();
            Some(Self { names, delimiter, is_padded })
                .filter(|header| required.iter().all(|name| header.column(name).is_some()))
        })
    }

    pub fn column(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|own| own == name)
    }
}

/// One row, or one line of other text.
pub struct Row<'a> {
    /// The number of its first line, from 1.
    pub line: usize,
    pub text: &'a str,
    /// Without the white space around them. There are none before the first header.
    pub cells: Vec<&'a str>,
    /// Whether a quoted cell never ends.
    pub has_open_quote: bool,
    pub has_line_end: bool,
}

#[derive(Default)]
struct Line {
    number: usize,
    text: String,
    has_end: bool,
}

/// Takes UTF-8, or UTF-16 with its byte-order mark, and lines that end in LF, CRLF or CR.
pub struct Reader<R> {
    source: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    lines_read: usize,
    /// Lines that were read in search of a closing quote.
    ahead: VecDeque<Line>,
    current: Line,
    splitter: Option<Splitter>,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Self {
        Self {
            source: BufReader::with_capacity(1 << 16, decoded(source)),
            lines_read: 0,
            ahead: VecDeque::new(),
            current: Line::default(),
            splitter: None,
        }
    }

    /// Splits the rows from here on as `header` was split.
    pub fn follow(&mut self, header: &Header) {
        self.splitter = Some(Splitter::new(header.delimiter, header.is_padded));
    }

    pub fn next_row(&mut self) -> io::Result<Option<Row<'_>>> {
        self.read_ahead(1)?;
        let Some(line) = self.ahead.pop_front() else { return Ok(None) };
        self.current = line;
        let is_closed = self.splitter.as_mut().is_none_or(|splitter| splitter.split(&self.current.text));
        let has_open_quote = !is_closed && !self.join_lines()?;
        Ok(Some(Row {
            line: self.current.number,
            text: &self.current.text,
            cells: self.splitter.as_ref().map(Splitter::cells).unwrap_or_default(),
            has_open_quote,
            has_line_end: self.current.has_end,
        }))
    }

    /// Extends the current row over the line breaks in its cells, and returns whether that closed its quotes. If not,
    /// the next lines stay unread: a stray quote in a program's output must not swallow rows.
    fn join_lines(&mut self) -> io::Result<bool> {
        self.read_ahead(MOST_LINES_PER_ROW)?;
        let Some(splitter) = &mut self.splitter else { return Ok(false) };
        let mut text = self.current.text.clone();
        for (index, line) in self.ahead.iter().enumerate() {
            if !splitter.can_continue(&line.text) {
                break;
            }
            text.extend(["\n", &line.text]);
            if splitter.split(&text) {
                self.current = Line { number: self.current.number, text, has_end: line.has_end };
                self.ahead.drain(..=index);
                return Ok(true);
            }
        }
        Ok(splitter.split(&self.current.text))
    }

    fn read_ahead(&mut self, lines: usize) -> io::Result<()> {
        while self.ahead.len() < lines {
            let Some(line) = self.read_line()? else { break };
            self.ahead.push_back(line);
        }
        Ok(())
    }

    fn read_line(&mut self) -> io::Result<Option<Line>> {
        let mut bytes = Vec::new();
        let end = loop {
            let buffer = self.source.fill_buf()?;
            let length = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r')).unwrap_or(buffer.len());
            let end = buffer.get(length).copied();
            bytes.extend_from_slice(&buffer[..length]);
            self.source.consume(length + usize::from(end.is_some()));
            if bytes.len() > LONGEST_LINE {
                return Err(io::Error::other(format!(
                    "line {} is over the limit of 16 MiB",
                    self.lines_read + 1
                )));
            } else if end.is_some() || length == 0 {
                break end;
            }
        };
        if end == Some(b'\r') && self.source.fill_buf()?.first() == Some(&b'\n') {
            self.source.consume(1);
        }
        if end.is_none() && bytes.is_empty() {
            return Ok(None);
        }
        self.lines_read += 1;
        let mut text =
            String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into());
        // Files that were joined keep their byte-order marks.
        if text.starts_with('\u{feff}') {
            text.remove(0);
        }
        Ok(Some(Line { number: self.lines_read, text, has_end: end.is_some() }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    /// The rows of three cells after the header.
    fn rows(text: &[u8]) -> Vec<Vec<String>> {
        let mut reader = Reader::new(text);
        let mut rows = Vec::new();
        while let Some(row) = reader.next_row().unwrap() {
            if let Some(header) = Header::parse(row.text, &["first", "third"]) {
                reader.follow(&header);
            } else if row.cells.len() == 3 && !row.has_open_quote {
                rows.push(row.cells.iter().map(|&cell| cell.to_owned()).collect());
            }
        }
        rows
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn what_a_csv_writer_wrote_is_read_back(
            cells in prop::collection::vec(prop::collection::vec("(x[a,;\t|\"\né ]{0,6}x)?", 3), 0..5),
            delimiter in select(&DELIMITERS[..]),
            quotes in select(&[csv::QuoteStyle::Always, csv::QuoteStyle::Necessary][..]),
            line_end in select(&["\n", "\r\n", "\r"][..]),
        ) {
            let mut writer =
                csv::WriterBuilder::new().delimiter(delimiter).quote_style(quotes).from_writer(b"a 5\" title\n\n".to_vec());
            writer.write_record(["First", "second", "THIRD"]).unwrap();
            cells.iter().for_each(|row| writer.write_record(row).unwrap());
            let text = String::from_utf8(writer.into_inner().unwrap()).unwrap().replace('\n', line_end);
            prop_assert_eq!(rows(text.as_bytes()), cells);
        }
    }

    #[test]
    fn a_stray_quote_swallows_no_row() {
        let text = b"first,second,third\nsaid,\"hello\n1,2,3\n\"4\",\"5\",\"6\"\n\"7\",\"8\",\"9";
        assert_eq!(rows(text), [["1", "2", "3"], ["4", "5", "6"]]);
    }

    #[test]
    fn a_typed_space_before_a_quote_is_no_part_of_the_cell() {
        assert_eq!(rows(b"first, second, third\n1, 2, \"a, b\""), [["1", "2", "a, b"]]);
    }
}
