//! Nsight Compute's CSV export, long or wide, as launches. Only the useful counters are kept.

use std::{
    collections::{HashMap, HashSet},
    io::Read,
    rc::Rc,
};

use anyhow::{Result, bail};

use super::{counter::Counter, launch::Counters};
use crate::import::{
    number::{self, Mark, Reading},
    table::{self, Header, Row},
};

/// How ncu, C libraries and spreadsheets write a value that is missing.
const MISSING: &[&str] =
    &["", "-", "n/a", "#n/a", "na", "no data", "null", "nan", "-nan", "-nan(ind)", "inf", "-inf"];

pub struct Launch {
    pub id: u64,
    pub process: Rc<str>,
    pub kernel: Rc<str>,
    /// Whether its GPU has structured sparsity. One whose compute capability is not given is taken to have it.
    has_sparsity: bool,
    /// Each counter's index in the export, and its value in base units. NaN stands for `n/a`.
    pub readings: Vec<(usize, Reading)>,
    /// What is wrong with its first counter that cannot be read. That matters only if the launch then lacks one.
    pub fault: Option<String>,
}

/// A file's launches.
#[derive(Default)]
pub struct Export {
    pub launches: Vec<Launch>,
    /// Whether it ends in the middle of a row.
    pub is_cut: bool,
    /// Whether a spreadsheet has rounded some counter.
    pub is_rounded: bool,
    counters: Vec<Counter>,
    /// The first line with a number that only this decimal mark can read.
    shown_marks: HashMap<Mark, usize>,
}

impl Export {
    /// A launch's counters, under the file's decimal mark.
    pub fn counters(&self, launch: &Launch) -> Counters<'_> {
        let mark = if self.shown_marks.contains_key(&Mark::Comma) { Mark::Comma } else { Mark::Point };
        let values =
            launch.readings.iter().map(|&(index, reading)| (&self.counters[index], reading.with(mark)));
        Counters { values: values.collect(), has_sparsity: launch.has_sparsity }
    }

    fn require_one_mark(self) -> Result<Self> {
        let mut readings = self.launches.iter().flat_map(|launch| &launch.readings);
        match [Mark::Point, Mark::Comma].map(|mark| self.shown_marks.get(&mark)) {
            [Some(point), Some(comma)] => bail!(
                "line {point} has a decimal point and line {comma} a decimal comma: a spreadsheet may have changed it, so use ncu's own file"
            ),
            [None, None] if readings.any(|(_, reading)| reading.is_ambiguous()) => bail!(
                "nothing shows whether its decimal mark is a point or a comma: export it again under LC_ALL=C"
            ),
            _ => Ok(self),
        }
    }
}

/// Where a table has its metrics.
enum Layout {
    /// A row per metric, with these columns.
    Long { name: usize, unit: usize, value: usize },
    /// A column per metric. The units are in the row after the header.
    Wide { units: Option<Vec<String>> },
}

/// The columns of one table. A file may hold several.
struct Columns {
    header: Header,
    id: usize,
    kernel: usize,
    process: Option<usize>,
    capability: Option<usize>,
    layout: Layout,
}

/// One cell with a metric's value.
struct Metric<'a> {
    name: &'a str,
    unit: &'a str,
    text: &'a str,
}

impl Columns {
    fn parse(text: &str) -> Option<Self> {
        // Output that lacks its last line end runs into the header.
        let texts = [text].into_iter().chain(text.find("\"ID\",\"Process ID\"").map(|start| &text[start..]));
        let (header, kernel) = itertools::iproduct!(texts, ["kernel name", "function name"])
            .find_map(|(text, kernel)| Some((Header::parse(text, &["id", kernel])?, kernel)))?;
        let layout = match ["metric name", "metric unit", "metric value"].map(|name| header.column(name)) {
            [Some(name), Some(unit), Some(value)] => Layout::Long { name, unit, value },
            _ => Layout::Wide { units: None },
        };
        Some(Self {
            id: header.column("id")?,
            kernel: header.column(kernel)?,
            process: header.column("process id"),
            capability: header.column("cc"),
            layout,
            header,
        })
    }

    /// A launch's ID, if the row is one of a launch.
    fn launch_id(&self, row: &Row) -> Option<u64> {
        let cell = row.cells.get(self.id).filter(|_| row.cells.len() > self.kernel)?;
        cell.parse()
            .ok()
            .or_else(|| Reading::of(cell).whole().any().filter(|id| id.fract() == 0.0).map(|id| id as u64))
    }

    /// Keeps the row if it is the first with units.
    fn note_units(&mut self, row: &Row) {
        if let Layout::Wide { units: units @ None } = &mut self.layout
            && row.cells.get(self.id) == Some(&"")
            && row.cells.iter().any(|cell| !cell.is_empty() && scale(cell).is_some())
        {
            *units = Some(row.cells.iter().map(|&unit| unit.to_owned()).collect());
        }
    }

    /// None if the row is too short to be anything but the program's own output.
    fn metrics<'a>(&'a self, row: &'a Row) -> Result<Vec<Metric<'a>>> {
        let cells = &row.cells;
        let names = &self.header.names;
        Ok(match &self.layout {
            &Layout::Long { name, unit, value } if name.max(unit).max(value) < cells.len() => {
                vec![Metric { name: cells[name], unit: cells[unit], text: cells[value] }]
            }
            Layout::Wide { units: Some(units) } if cells.len() > names.len() / 2 => {
                let units = units.iter().map(String::as_str).chain(std::iter::repeat(""));
                itertools::izip!(names, units, cells)
                    .map(|(name, unit, text)| Metric { name, unit, text })
                    .collect()
            }
            Layout::Wide { units: None } if cells.len() == names.len() => bail!(
                "line {} is not the row of units that follows the header: export the profile again",
                row.line
            ),
            _ => Vec::new(),
        })
    }
}

#[derive(Default)]
struct Builder {
    export: Export,
    /// The present table's launches, by process and ID.
    positions: HashMap<(Rc<str>, u64), usize>,
    /// Each metric's index among the export's counters, if it is of use.
    indices: HashMap<String, Option<usize>>,
    names: HashSet<Rc<str>>,
}

impl Builder {
    fn intern(&mut self, name: &str) -> Rc<str> {
        if !self.names.contains(name) {
            self.names.insert(name.into());
        }
        self.names.get(name).map_or_else(|| name.into(), Rc::clone)
    }

    fn counter_index(&mut self, name: &str) -> Option<usize> {
        if let Some(&known) = self.indices.get(name) {
            return known;
        }
        let counters = &mut self.export.counters;
        let counter = Counter::named(&name.to_lowercase());
        let index = counter.is_some().then_some(counters.len());
        counters.extend(counter);
        self.indices.insert(name.to_owned(), index);
        index
    }

    fn add_row(&mut self, columns: &Columns, row: &Row, id: u64) -> Result<()> {
        let metrics = columns.metrics(row)?;
        if metrics.is_empty() {
            return Ok(());
        }
        let cell =
            |column: Option<usize>| column.and_then(|column| row.cells.get(column).copied()).unwrap_or("");
        let process = self.intern(cell(columns.process));
        let position = *self.positions.entry((Rc::clone(&process), id)).or_insert(self.export.launches.len());
        if position == self.export.launches.len() {
            let kernel = self.intern(row.cells[columns.kernel]);
            let has_sparsity =
                Reading::of(cell(columns.capability)).any().is_none_or(|capability| capability >= 8.0);
            if let Some(last) = self.export.launches.last_mut() {
                last.readings.shrink_to_fit();
            }
            self.export.launches.push(Launch {
                id,
                process,
                kernel,
                has_sparsity,
                readings: Vec::new(),
                fault: None,
            });
        }
        for metric in metrics {
            self.add_metric(position, metric, row.line);
        }
        Ok(())
    }

    fn add_metric(&mut self, position: usize, Metric { name, unit, text }: Metric, line: usize) {
        let Some(index) = self.counter_index(name) else {
            // Any other metric can still show the decimal mark.
            if self.export.shown_marks.is_empty()
                && [".sum", ".avg", ".pct"].iter().any(|part| name.contains(part))
            {
                self.export.shown_marks.extend(Reading::of(text).only_mark().map(|mark| (mark, line)));
            }
            return;
        };
        let export = &mut self.export;
        let counter = &export.counters[index];
        let launch = &mut export.launches[position];
        let mut reading = Reading::of(text);
        if reading.any().is_some() {
            let scale = scale(unit).unwrap_or(f64::NAN);
            if scale.is_nan() {
                launch.fault.get_or_insert(format!(
                    "line {line} gives {name} in '{unit}', an unknown unit: export it with --print-units base"
                ));
            }
            if counter.is_whole() && scale == 1.0 {
                reading = reading.whole();
            }
            if let Some(mark) = reading.only_mark() {
                export.shown_marks.entry(mark).or_insert(line);
            }
            export.is_rounded |= number::is_rounded(text);
            reading = reading.times(scale / counter.factor);
        } else if !MISSING.contains(&text.trim_start_matches("(!)").trim().to_lowercase().as_str()) {
            launch.fault.get_or_insert(format!(
                "line {line} gives {name} as '{text}', which is not a number: use ncu's own file"
            ));
        }
        // A metric recurs in each section that shows it.
        match launch.readings.iter_mut().find(|(known, _)| *known == index) {
            None => launch.readings.push((index, reading)),
            Some((_, known)) if known.any().is_none() => *known = reading,
            Some(_) => {}
        }
    }
}

/// Whatever is neither a header nor a row is the program's own output.
pub fn read(source: impl Read) -> Result<Export> {
    let mut reader = table::Reader::new(source);
    let mut builder = Builder::default();
    let mut table: Option<Columns> = None;
    while let Some(row) = reader.next_row()? {
        // ncu quotes every cell and ends every row.
        let ends_early = !row.has_line_end && row.text.starts_with('"') && row.text.ends_with(',');
        if let Some(columns) = &mut table {
            if row.has_open_quote || ends_early {
                builder.export.is_cut |= !row.has_line_end && row.text.starts_with('"');
            } else if let Some(id) = columns.launch_id(&row) {
                builder.add_row(columns, &row, id)?;
                continue;
            } else {
                columns.note_units(&row);
            }
        }
        if let Some(columns) = Columns::parse(row.text) {
            reader.follow(&columns.header);
            builder.positions.clear();
            table = Some(columns);
        }
    }
    if table.is_none() {
        bail!("it has no table with the columns ID and Kernel Name: save the profile with ncu --csv");
    }
    builder.export.require_one_mark()
}

/// What a value in `unit` is multiplied by to give seconds, bytes, cycles, instructions or their quotients.
pub fn scale(unit: &str) -> Option<f64> {
    let simple = |unit: &str| {
        let bases =
            ["second", "byte", "cycle", "inst", "hz", "Hz", "op", "ops", "flop", "thread", "%", "s", "B", ""];
        let prefix = bases.into_iter().find_map(|base| unit.strip_suffix(base))?;
        let prefixes = [
            ("", 1.0),
            ("n", 1e-9),
            ("u", 1e-6),
            ("µ", 1e-6),
            ("m", 1e-3),
            ("K", 1e3),
            ("k", 1e3),
            ("M", 1e6),
            ("G", 1e9),
            ("T", 1e12),
            ("P", 1e15),
        ];
        prefixes.into_iter().find_map(|(name, factor)| (name == prefix).then_some(factor))
    };
    let (above, below) = unit.trim().split_once('/').unwrap_or((unit.trim(), ""));
    Some(simple(above)? / simple(below)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_scaled_in_powers_of_a_thousand() {
        let units = ["Gbyte/s", "cycle/usecond", "nsecond", "ms", "Mhz", "inst/cycle", "", "furlong"];
        assert_eq!(
            units.map(scale),
            [Some(1e9), Some(1e6), Some(1e-9), Some(1e-3), Some(1e6), Some(1.0), Some(1.0), None]
        );
    }
}
