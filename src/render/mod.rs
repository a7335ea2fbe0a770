//! A report in each output format.

mod table;
mod text;
mod units;

use anyhow::Result;

pub use text::{plan, ranks};

use crate::{report::Report, terms::words};

words! {
    /// What goes to standard output.
    Format {
        /// A summary for people
        Text = "text",
        /// The whole report
        Json = "json",
    }
}

impl Format {
    pub fn render(self, report: &Report) -> Result<String> {
        Ok(match self {
            Self::Text => text::summary(report),
            Self::Json => serde_json::to_string_pretty(report)? + "\n",
        })
    }
}
