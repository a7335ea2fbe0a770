//! What an output for people is made of: a headline, then topics, each of which is a list of blocks.

use maud::{Markup, html};

use super::{
    chart::{Figure, Hue, bar},
    words::cut,
};
use crate::{report::HostStatus, types::units::percent};

pub struct Document {
    pub headline: Headline,
    pub topics: Vec<Topic>,
}

#[derive(Default)]
pub struct Headline {
    /// As in `PASSED`.
    pub outcome: &'static str,
    /// What follows the outcome in the first line of text.
    pub summary: String,
    /// The caveats that hold for every figure, such as `drill`.
    pub labels: Vec<String>,
    /// The title of a page or of Markdown: what the reader came to learn, in a few words.
    pub answer: String,
    /// Where the answer's figure comes from. Text prints only such an answer, since its next lines give any other.
    pub source: Option<String>,
    /// Facts that text has no room for, such as the date.
    pub context: Vec<String>,
    /// Gives a page's banner its colour.
    pub status: Option<HostStatus>,
}

/// A topic without blocks is left out. Text does not print its heading.
pub struct Topic {
    pub heading: String,
    pub blocks: Vec<Block>,
}

impl Topic {
    pub fn new(heading: impl ToString, blocks: impl IntoIterator<Item = Block>) -> Self {
        Self { heading: heading.to_string(), blocks: without_empty(blocks) }
    }
}

pub enum Block {
    /// The title of the table or the code that follows.
    Heading(String),
    /// Sentences or items about the block before them, one per line.
    Lines(Vec<String>),
    /// A remark that stands apart.
    Note(String),
    /// Names with their values.
    Facts(Vec<(&'static str, String)>),
    Findings(Vec<Item>),
    Code(String),
    Table(Vec<Column>),
    /// Blocks that a page hides behind a click on the summary.
    Folded {
        summary: String,
        blocks: Vec<Block>,
    },
    /// Charts side by side. Only a page has them.
    Figures(Vec<Figure>),
    /// Anything else that only a page has.
    Drawing(Markup),
}

impl Block {
    pub fn lines(lines: impl IntoIterator<Item = String>) -> Self {
        Self::Lines(lines.into_iter().collect())
    }

    pub fn folded(summary: impl ToString, blocks: impl IntoIterator<Item = Self>) -> Self {
        Self::Folded { summary: summary.to_string(), blocks: without_empty(blocks) }
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Heading(text) | Self::Note(text) | Self::Code(text) => text.is_empty(),
            Self::Lines(lines) => lines.is_empty(),
            Self::Facts(facts) => facts.is_empty(),
            Self::Findings(items) => items.is_empty(),
            Self::Table(columns) => columns.is_empty(),
            Self::Folded { blocks, .. } => blocks.is_empty(),
            Self::Figures(figures) => figures.is_empty(),
            Self::Drawing(markup) => markup.0.is_empty(),
        }
    }
}

pub fn without_empty(blocks: impl IntoIterator<Item = Block>) -> Vec<Block> {
    blocks.into_iter().filter(|block| !block.is_empty()).collect()
}

/// A finding in a list.
pub struct Item {
    /// Its place among the report's findings, by which a page's script copies it into a host's panel.
    pub index: usize,
    pub severity: String,
    pub code: String,
    pub message: String,
    /// Gives it its colour on a page.
    pub status: Option<HostStatus>,
    /// A page's links to its hosts.
    pub links: Markup,
}

#[derive(Default)]
pub struct Column {
    pub heading: String,
    /// Words are aligned to the left, and figures to the right.
    pub is_words: bool,
    pub cells: Vec<String>,
    /// What a page shows in place of `cells`, if anything.
    pub drawings: Vec<Markup>,
}

impl Column {
    pub fn has_text(&self) -> bool {
        self.cells.iter().any(|cell| !cell.is_empty())
    }
}

/// Builds a table column by column. A column that is empty in every row is left out.
pub struct Table<Row> {
    rows: Vec<Row>,
    columns: Vec<Column>,
}

impl<Row: Copy> Table<Row> {
    pub fn of(rows: impl IntoIterator<Item = Row>) -> Self {
        Self { rows: rows.into_iter().collect(), columns: Vec::new() }
    }

    /// Adds a column of words.
    pub fn left<T: ToString>(self, heading: impl ToString, cell: impl Fn(Row) -> Option<T>) -> Self {
        self.column(heading, true, cell)
    }

    /// Adds a column of figures.
    pub fn right<T: ToString>(self, heading: impl ToString, cell: impl Fn(Row) -> Option<T>) -> Self {
        self.column(heading, false, cell)
    }

    pub fn column<T: ToString>(
        mut self,
        heading: impl ToString,
        is_words: bool,
        cell: impl Fn(Row) -> Option<T>,
    ) -> Self {
        let cells = self.rows.iter().map(|&row| cell(row).map(|text| text.to_string()).unwrap_or_default());
        let cells = cells.collect();
        self.columns.push(Column { heading: heading.to_string(), is_words, cells, drawings: Vec::new() });
        self
    }

    /// Gives the last column pictures, which a page shows in place of its text.
    pub fn drawn(mut self, drawing: impl Fn(Row) -> Option<Markup>) -> Self {
        if let Some(column) = self.columns.last_mut() {
            column.drawings = self.rows.iter().map(|&row| drawing(row).unwrap_or_default()).collect();
        }
        self
    }

    /// Adds a column that only a page has.
    pub fn pictures(self, heading: &str, drawing: impl Fn(Row) -> Option<Markup>) -> Self {
        self.left(heading, |_| None::<String>).drawn(drawing)
    }

    /// Adds a column of percentages, each of which has a bar on a page.
    pub fn shares(self, heading: &str, share: impl Fn(Row) -> Option<f64>) -> Self {
        let drawing =
            |share| html! { span.share { (percent(share)) (bar(share, Hue::Reference.shade(0.35))) } };
        self.right(heading, |row| share(row).map(percent)).drawn(|row| share(row).map(drawing))
    }

    pub fn block(mut self) -> Block {
        self.columns
            .retain(|column| column.has_text() || column.drawings.iter().any(|cell| !cell.0.is_empty()));
        Block::Table(self.columns)
    }
}

/// A table of at most `most` rows, then a line that counts the rest.
pub fn first_rows<Row: Copy>(
    rows: impl IntoIterator<Item = Row>,
    most: usize,
    with_columns: impl FnOnce(Table<Row>) -> Table<Row>,
) -> [Block; 2] {
    let mut table = Table::of(rows);
    let more = cut(&mut table.rows, most).map(|more| format!("{more}, in --format json"));
    [with_columns(table).block(), Block::lines(more)]
}
