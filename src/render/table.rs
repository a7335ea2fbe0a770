//! Tables as text and as HTML, from one list of columns. Empty columns are left out.

use comfy_table::{CellAlignment, presets};
use maud::{Markup, html};

type Cell<'a, Row> = dyn Fn(&Row) -> Option<String> + 'a;
type Drawing<'a, Row> = dyn Fn(&Row) -> Markup + 'a;

/// One column: its heading, and each row's cell.
pub struct Column<'a, Row> {
    heading: String,
    alignment: CellAlignment,
    cell: Box<Cell<'a, Row>>,
    is_highlighted: bool,
    drawing: Option<Box<Drawing<'a, Row>>>,
}

impl<'a, Row> Column<'a, Row> {
    /// Gives the column a picture, which a page shows in place of the text.
    pub fn drawn(self, drawing: impl Fn(&Row) -> Markup + 'a) -> Self {
        Self { drawing: Some(Box::new(drawing)), ..self }
    }

    /// A page shows its text in the colour of a fault.
    pub fn highlighted(self) -> Self {
        Self { is_highlighted: true, ..self }
    }

    pub fn heading(&self) -> &str {
        &self.heading
    }

    fn is_filled(&self, rows: &[&Row]) -> bool {
        rows.iter().any(|row| (self.cell)(row).is_some_and(|cell| !cell.is_empty()))
    }
}

/// A column of words.
pub fn left<'a, Row, T: ToString>(
    heading: impl ToString,
    cell: impl Fn(&Row) -> Option<T> + 'a,
) -> Column<'a, Row> {
    Column {
        heading: heading.to_string(),
        alignment: CellAlignment::Left,
        cell: Box::new(move |row| cell(row).map(|value| value.to_string())),
        is_highlighted: false,
        drawing: None,
    }
}

/// A column of figures.
pub fn right<'a, Row, T: ToString>(
    heading: impl ToString,
    cell: impl Fn(&Row) -> Option<T> + 'a,
) -> Column<'a, Row> {
    Column { alignment: CellAlignment::Right, ..left(heading, cell) }
}

/// The table's lines, or nothing if it has no rows.
pub fn table<Row>(rows: &[&Row], mut columns: Vec<Column<Row>>) -> String {
    columns.retain(|column| column.is_filled(rows));
    if columns.is_empty() {
        return String::new();
    }
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING).set_header(columns.iter().map(|column| &column.heading));
    table
        .add_rows(rows.iter().map(|row| columns.iter().map(|column| (column.cell)(row).unwrap_or_default())));
    for (drawn, column) in table.column_iter_mut().zip(&columns) {
        drawn.set_padding((0, 2)).set_cell_alignment(column.alignment);
    }
    table.trim_fmt() + "\n"
}

/// The table as an element, or nothing if it has no rows.
pub fn html_table<Row>(rows: &[&Row], mut columns: Vec<Column<Row>>) -> Markup {
    columns.retain(|column| column.is_filled(rows));
    let is_words = |column: &Column<Row>| column.alignment == CellAlignment::Left;
    let content = |column: &Column<Row>, row: &Row| match &column.drawing {
        Some(drawing) => drawing(row),
        None => html! { ((column.cell)(row).unwrap_or_default()) },
    };
    html! {
        @if !columns.is_empty() {
            div.table {
                table {
                    thead { tr { @for column in &columns { th.words[is_words(column)] { (column.heading) } } } }
                    @for row in rows {
                        tr {
                            @for column in &columns {
                                td.words[is_words(column)].faulty[column.is_highlighted] { (content(column, row)) }
                            }
                        }
                    }
                }
            }
        }
    }
}
