//! Where a report goes: to standard output, to `--output`, or to both.

use anyhow::Result;

use super::print;
use crate::{
    error::{Exit, usage},
    files::require_no_input,
    flags::Output,
    render::Format,
    report::{Report, Store},
    types::printable,
};

impl Output {
    /// The format that the file's suffix asks for, if that is not the JSON report.
    pub(super) fn format_of_suffix(&self) -> Option<Format> {
        match self.file.as_ref()?.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "html" | "htm" => Some(Format::Html),
            "prom" => Some(Format::Prometheus),
            "csv" if matches!(self.format, Format::Devices | Format::Expected) => Some(self.format),
            "csv" => Some(Format::Csv),
            "md" => Some(Format::Markdown),
            _ => None,
        }
    }

    /// Saves a report if `--output` asks, in the format that its suffix chooses.
    pub(super) fn save(&self, report: &Report) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let format = self.format_of_suffix().unwrap_or(Format::Json);
        Store::new(Some(file), &report.run).write(&printable(&format.render(report)?))
    }

    /// Prints a report, unless the suffix of `--output` has chosen the same format for the file.
    pub(super) fn print(&self, report: &Report) -> Result<()> {
        if self.format_of_suffix() == Some(self.format) {
            Ok(())
        } else {
            print(&self.format.render(report)?)
        }
    }

    /// Saves and prints a report, and gives its status. It is printed even if the disk is full.
    pub(super) fn deliver(&self, report: &Report) -> Result<Exit> {
        if self.format == Format::Perfetto && report.results.iter().all(|record| record.timeline.is_empty()) {
            usage!("the report has no timeline: --format perfetto needs a run of `tpbench tp`");
        }
        if let Some(file) = &self.file {
            require_no_input(file)?;
        }
        let saved = self.save(report);
        self.print(report)?;
        saved.map(|()| report.run.outcome.exit())
    }
}
