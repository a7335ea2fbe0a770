//! A table of expected rates: the built-in one, or a site's own from `--expected`.

use std::io::Read;

use anyhow::{Context, Result, anyhow, bail, ensure};
use glob::Pattern;
use itertools::Itertools;

use super::{
    number::{Mark, Reading},
    table::{self, Header},
};
use crate::{
    files::open_input,
    types::{SLOWEST_BARE_RATE, one_line, rate_in, split_unit},
};

const LARGEST_TABLE: u64 = 1 << 20;
const COLUMNS: &str = "device,case,threads,published,floor,source";

/// One expected rate.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Its line in the file.
    pub line: usize,
    pub device: Pattern,
    pub case: Pattern,
    /// The fewest threads that it holds for.
    pub threads: Option<usize>,
    pub published: f64,
    /// The share of it that is still normal.
    pub floor: f64,
    pub source: String,
}

/// A table of expected rates.
#[derive(Clone, Debug)]
pub struct Expected {
    pub rows: Vec<Row>,
    /// The site's file. The built-in table has none.
    pub file: Option<String>,
}

impl Expected {
    pub fn load(path: &str) -> Result<Self, String> {
        let read = || {
            let mut bytes = Vec::new();
            open_input(path.as_ref())?.take(LARGEST_TABLE + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= LARGEST_TABLE, "it is over the limit of 1 MiB");
            Ok(Self { file: Some(path.to_owned()), ..Self::parse(&bytes[..])? })
        };
        read().map_err(|error| format!("{error:#}"))
    }

    pub fn parse(source: impl Read) -> Result<Self> {
        let mut reader = table::Reader::new(source);
        let mut header = None;
        let mut all = Vec::new();
        while let Some(row) = reader.next_row()? {
            let is_comment = row.cells.first().unwrap_or(&row.text).trim_start().starts_with('#')
                || row.text.trim_start().starts_with('#');
            if let Some(new) = Header::parse(row.text, &["device", "case"]).filter(|_| !is_comment) {
                require_columns(&new)?;
                reader.follow(&new);
                header = Some(new);
            } else if let Some(header) = header.as_ref().filter(|_| !is_comment)
                && (row.has_open_quote || row.cells.iter().any(|cell| !cell.is_empty()))
            {
                all.push(Cells::of(&row, header).with_context(|| format!("line {}", row.line))?);
            }
        }
        let header = header
            .with_context(|| format!("no line is a header: give a CSV file with the columns {COLUMNS}"))?;
        let marks = Marks {
            shown: all.iter().flat_map(Cells::numbers).filter_map(Reading::only_mark).unique().collect(),
            is_comma_delimited: header.delimiter == b',',
        };
        let rows =
            all.iter().map(|cells| cells.parse(&marks).with_context(|| format!("line {}", cells.line)));
        Ok(Self { rows: rows.try_collect()?, file: None })
    }
}

fn require_columns(header: &Header) -> Result<()> {
    for name in COLUMNS.split(',') {
        let count = header.names.iter().filter(|own| *own == name).count();
        ensure!(count < 2, "it has {count} columns named `{name}`: keep one");
        ensure!(
            count == 1 || matches!(name, "threads" | "source"),
            "it has no column `{name}`: the columns are {COLUMNS}"
        );
    }
    // Without its threads, a row would judge ranks that it is not meant for.
    match header.names.iter().find(|name| name.contains("thread")) {
        Some(name) if header.column("threads").is_none() => {
            bail!("it has a column `{name}`: name it `threads`")
        }
        _ => Ok(()),
    }
}

/// What a table shows of its decimal mark.
struct Marks {
    /// The marks of the numbers that can be read only one way.
    shown: Vec<Mark>,
    is_comma_delimited: bool,
}

impl Marks {
    /// A spreadsheet localises `0.9` but not `828.6T`, so each number may have its own mark. The others decide only
    /// where it can be read both ways, as `1.402` can.
    fn value(&self, number: &str) -> Result<f64> {
        let reading = Reading::of(number);
        let Some(value) = reading.any() else { bail!("is not a number") };
        if !reading.is_ambiguous() {
            return Ok(value);
        }
        match self.shown[..] {
            [Mark::Point] if self.is_comma_delimited || number.contains('.') => Ok(reading.with(Mark::Point)),
            [Mark::Comma] if number.contains(',') => Ok(reading.with(Mark::Comma)),
            [] if self.is_comma_delimited && number.contains('.') => Ok(reading.with(Mark::Point)),
            _ => bail!(
                "could be {} or {}: leave out the separator of thousands, or add a fourth decimal",
                reading.with(Mark::Point),
                reading.with(Mark::Comma)
            ),
        }
    }
}

/// A row's text.
struct Cells {
    line: usize,
    device: String,
    case: String,
    threads: String,
    published: String,
    floor: String,
    source: String,
}

impl Cells {
    fn of(row: &table::Row, header: &Header) -> Result<Self> {
        ensure!(!row.has_open_quote, "a quote is not closed");
        ensure!(!row.text.contains('\u{fffd}'), "it is not UTF-8: save the file as CSV UTF-8");
        ensure!(
            row.cells.iter().skip(header.names.len()).all(|cell| cell.is_empty()),
            "it has {} cells, and the header {}: put quotes around a cell that holds a '{}'",
            row.cells.len(),
            header.names.len(),
            header.delimiter.escape_ascii()
        );
        let optional = |name: &str| {
            header.column(name).and_then(|column| row.cells.get(column)).unwrap_or(&"").to_string()
        };
        let required = |name: &str| {
            let cell = Some(optional(name)).filter(|cell| !cell.is_empty());
            cell.with_context(|| {
                format!("`{name}` is empty: fill it in, or begin the line with # if it is a note")
            })
        };
        Ok(Self {
            line: row.line,
            device: required("device")?,
            case: required("case")?,
            threads: optional("threads"),
            published: required("published")?,
            floor: required("floor")?,
            source: optional("source"),
        })
    }

    fn numbers(&self) -> [Reading; 3] {
        [&self.threads, &self.published, &self.floor].map(|cell| Reading::of(split_unit(cell).0))
    }

    /// Messages of a few bytes really move under 1 MB/s, and `--format expected` names each such case in full.
    fn slowest_bare_rate(&self) -> f64 {
        let sends_messages = ["p2p/", "collective/"].iter().any(|start| self.case.starts_with(start));
        if sends_messages && !self.case.contains('*') { 1e3 } else { SLOWEST_BARE_RATE }
    }

    fn parse(&self, marks: &Marks) -> Result<Row> {
        fn cell<T>(name: &str, text: &str, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
            parse(text).map_err(|fault| anyhow!("`{name}` is '{text}', which {fault}"))
        }
        let source = one_line(self.source.trim());
        Ok(Row {
            line: self.line,
            device: cell("device", &self.device, pattern)?,
            case: cell("case", &self.case, pattern)?,
            threads: cell("threads", &self.threads, |text| threads(text, marks))?,
            published: cell("published", &self.published, |text| {
                rate(text, marks, self.slowest_bare_rate())
            })?,
            floor: cell("floor", &self.floor, |text| floor(text, marks))?,
            source: if source.is_empty() {
                format!("line {} of the site's table", self.line)
            } else {
                source
            },
        })
    }
}

fn pattern(text: &str) -> Result<Pattern> {
    text.parse().map_err(|_| anyhow!("is not a pattern: write one * for any text, and [[] for a bracket"))
}

fn threads(text: &str, marks: &Marks) -> Result<Option<usize>> {
    if ["", "-", "*", "na", "n/a", "#n/a", "nan", "null", "none"].contains(&text.to_lowercase().as_str()) {
        return Ok(None);
    }
    let count = marks.value(text)?;
    ensure!(count.fract() == 0.0, "is not a whole number");
    Ok(Some(count as usize))
}

fn rate(text: &str, marks: &Marks, slowest_bare: f64) -> Result<f64> {
    let (number, unit) = split_unit(text);
    let value = marks.value(number)?;
    ensure!(
        !unit.is_empty() || value >= slowest_bare,
        "has no unit, and {value} FLOP/s or bytes/s cannot be meant: write {value}TFLOP/s or {value}GB/s"
    );
    rate_in(value, unit).map_err(anyhow::Error::msg)
}

fn floor(text: &str, marks: &Marks) -> Result<f64> {
    let share = match text.strip_suffix('%') {
        Some(percent) => marks.value(percent)? / 100.0,
        None => marks.value(text)?,
    };
    ensure!(share > 0.0 && share <= 1.0, "is not a share above 0 and up to 1: write 0.9 or 90%");
    Ok(share)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    fn parse(rows: &str) -> Result<Vec<Row>, String> {
        let table = Expected::parse(format!("{COLUMNS}\n{rows}").as_bytes());
        table.map(|table| table.rows).map_err(|error| format!("{error:#}"))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_saved_form_gives_the_clean_row(
            tenths in 1..20_000_u32,
            percent in 1..=100_u32,
            order in Just([0, 1, 2, 3, 4, 5]).prop_shuffle(),
            delimiter in select(&[",", ";", "\t", ", "][..]),
            mark in select(&[".", ","][..]),
            unit in select(&["T", " TFLOPS", "TFLOP/s", "E+12"][..]),
            [capitals, title, as_percent] in any::<[bool; 3]>(),
        ) {
            let names = if capitals { COLUMNS.to_uppercase() } else { COLUMNS.to_owned() };
            let floor = if as_percent { format!("{percent}%") } else { format!("{}{mark}{:02}", percent / 100, percent % 100) };
            let published = format!("{}{mark}{}{unit}", tenths / 10, tenths % 10);
            let threads = format!("64{mark}0");
            let line = |cells: Vec<&str>| order.iter().map(|&column| format!("\"{}\"", cells[column])).join(delimiter);
            let lines = [
                if title { line(vec!["Our devices", "", "", "", "", ""]) } else { String::new() },
                line(names.split(',').collect()),
                line(vec![""; 6]),
                line(vec!["*H200*", "gemm/*", &threads, &published, &floor, "ours, in May"]),
            ];
            let [row] = &Expected::parse(lines.join("\r\n").as_bytes()).unwrap().rows[..] else { panic!() };
            prop_assert!((row.published / (f64::from(tenths) * 1e11) - 1.0).abs() < 1e-12);
            prop_assert!((row.floor - f64::from(percent) / 100.0).abs() < 1e-12);
            prop_assert_eq!((row.line, row.threads, row.source.as_str()), (4, Some(64), "ours, in May"));
            prop_assert_eq!([row.device.as_str(), row.case.as_str()], ["*H200*", "gemm/*"]);
        }
    }

    #[test]
    fn a_bad_row_is_named_with_its_cause() {
        for (row, cause) in [
            ("*,*,,fast,0.9,s", "'fast'"),
            ("*,*,,900,0.9,s", "900 FLOP/s or bytes/s cannot be meant"),
            ("*,*,,200Gb/s,0.9,s", "bits"),
            ("*,*,,\"1,402T\",1,s", "could be 1402 or 1.402"),
            ("*,*,,1T,90,s", "share"),
            ("*,*,,1T,0,9,s", "put quotes"),
            ("*,*,1.5,1T,1,s", "whole number"),
            ("*,*,,1T,1,\"s", "quote"),
            ("[,*,,1T,1,s", "not a pattern"),
            ("GPU nodes", "begin the line with #"),
        ] {
            let error = parse(&format!("*,*,,1T,1,s\n{row}")).unwrap_err();
            assert!(error.starts_with("line 3") && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn only_a_named_case_of_messages_may_have_a_low_rate_without_a_unit() {
        let case = "p2p/cpu/latency/hh/inter-node/8";
        assert_eq!(parse(&format!("*,{case},,400000,1,s")).unwrap()[0].published, 4e5);
        assert!(parse(&format!("*,{case},,24,1,s")).is_err() && parse("*,p2p/*,,24000,1,s").is_err());
    }

    #[test]
    fn what_the_first_release_read_keeps_its_value() {
        let rows = parse("# a note, with \"a quote\n*,*,,1.402P,1,s\n*,*,,4e11,.5,s").unwrap();
        assert_eq!(
            rows.iter().map(|row| [row.published, row.floor]).collect_vec(),
            [[1.402e15, 1.0], [4e11, 0.5]]
        );
    }
}
