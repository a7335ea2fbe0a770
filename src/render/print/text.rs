//! Blocks as plain text.

use comfy_table::{CellAlignment, presets};
use itertools::Itertools;

use crate::{
    render::{
        block::{Block, Column, Document, Headline, Item, without_empty},
        words::bracketed,
    },
    types::one_line,
};

const WIDTH: usize = 120;

pub fn document(Document { headline, topics }: &Document) -> String {
    let Headline { outcome, summary, labels, answer, source, .. } = headline;
    let mut text = one_line(&bracketed(format!("{outcome}: {summary}"), labels)) + "\n";
    if let Some(source) = source {
        text += &(one_line(&format!("{answer} ({source})")) + "\n");
    }
    for (index, topic) in topics.iter().enumerate() {
        append(&mut text, &topic.blocks, index > 0);
    }
    text
}

pub fn block(block: Block) -> String {
    let mut text = String::new();
    append(&mut text, &without_empty([block]), false);
    text.trim_start_matches('\n').to_owned()
}

/// A blank line goes before each block, except after a heading and before lines or findings that continue a paragraph.
fn append(text: &mut String, blocks: &[Block], mut starts_topic: bool) {
    let mut follows_heading = false;
    for block in blocks {
        let lines = match block {
            Block::Heading(line) | Block::Note(line) => one_line(line),
            Block::Code(code) => code.clone(),
            Block::Lines(lines) => lines.iter().map(|line| one_line(line)).join("\n"),
            Block::Facts(facts) => facts
                .iter()
                .map(|(name, value)| format!("{:11} {}", format!("{name}:"), one_line(value)))
                .join("\n"),
            Block::Findings(items) => items.iter().map(finding).join("\n"),
            Block::Table(columns) => table(columns),
            Block::Folded { blocks, .. } => {
                append(text, blocks, starts_topic);
                continue;
            }
            Block::Figures(_) | Block::Drawing(_) => continue,
        };
        let continues = follows_heading || matches!(block, Block::Lines(_) | Block::Findings(_));
        if starts_topic || !continues {
            text.push('\n');
        }
        *text += &(lines + "\n");
        starts_topic = false;
        follows_heading = matches!(block, Block::Heading(_));
    }
}

fn finding(Item { severity, message, .. }: &Item) -> String {
    let wrapping = textwrap::Options::new(WIDTH)
        .subsequent_indent("  ")
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&format!("{severity}: {}", one_line(message)), wrapping)
}

fn table(columns: &[Column]) -> String {
    let shown = columns.iter().filter(|column| column.has_text()).collect_vec();
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING).set_header(shown.iter().map(|column| one_line(&column.heading)));
    table.add_rows(
        (0..columns[0].cells.len()).map(|row| shown.iter().map(move |column| one_line(&column.cells[row]))),
    );
    for (drawn, column) in table.column_iter_mut().zip(&shown) {
        let alignment = if column.is_words { CellAlignment::Left } else { CellAlignment::Right };
        drawn.set_padding((0, 2)).set_cell_alignment(alignment);
    }
    table.trim_fmt()
}
