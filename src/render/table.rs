//! Plain tables whose empty columns are left out.

use comfy_table::{CellAlignment, presets};

type Cell<'a, Row> = dyn Fn(&Row) -> Option<String> + 'a;

/// One column: its heading, and each row's cell.
pub struct Column<'a, Row> {
    heading: String,
    alignment: CellAlignment,
    cell: Box<Cell<'a, Row>>,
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
    columns.retain(|column| rows.iter().any(|row| (column.cell)(row).is_some_and(|cell| !cell.is_empty())));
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
