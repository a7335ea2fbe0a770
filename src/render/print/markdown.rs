//! Blocks as GitHub's Markdown, for a ticket or a pull request.

use itertools::Itertools;

use crate::{
    render::{
        block::{Block, Column, Document, Headline, Item},
        words::bracketed,
    },
    types::one_line,
};

pub fn document(Document { headline, topics }: &Document) -> String {
    let Headline { outcome, summary, labels, answer, source, context, .. } = headline;
    let mut paragraphs = vec![
        format!("# {}", escaped(&bracketed(format!("{outcome}: {answer}"), labels))),
        escaped(&source.iter().chain([summary]).chain(context).join(" · ")),
    ];
    for topic in topics {
        let body = blocks(&topic.blocks);
        if !body.is_empty() {
            paragraphs.push(format!("## {}\n\n{body}", escaped(&topic.heading)));
        }
    }
    paragraphs.join("\n\n") + "\n"
}

fn blocks(all: &[Block]) -> String {
    let paragraph = |block: &Block| match block {
        Block::Heading(text) => Some(format!("### {}", escaped(text.trim_end_matches(':')))),
        Block::Note(text) => Some(escaped(text)),
        Block::Lines(lines) => Some(lines.iter().map(|line| format!("- {}", escaped(line))).join("\n")),
        Block::Facts(facts) => Some(facts.iter().map(|(name, value)| item(name, value)).join("\n")),
        Block::Findings(items) => Some(items.iter().map(finding).join("\n")),
        // No text can end an indented block, as it could a fenced one.
        Block::Code(code) => Some(textwrap::indent(&textwrap::dedent(code), "    ")),
        Block::Table(columns) => Some(table(columns)),
        Block::Folded { blocks: inner, .. } => Some(blocks(inner)),
        Block::Figures(_) | Block::Drawing(_) => None,
    };
    all.iter().filter_map(paragraph).join("\n\n")
}

fn item(name: &str, text: &str) -> String {
    format!("- **{}:** {}", escaped(name), escaped(text))
}

fn finding(Item { severity, code, message, .. }: &Item) -> String {
    item(&format!("{severity}, {code}"), message)
}

fn table(columns: &[Column]) -> String {
    let line = |cell: &dyn Fn(&Column) -> String| {
        format!("| {} |", columns.iter().filter(|column| column.has_text()).map(cell).join(" | "))
    };
    let headings = line(&|column| escaped(&column.heading));
    let rule = line(&|column| if column.is_words { "---" } else { "--:" }.to_owned());
    let rows = (0..columns[0].cells.len()).map(|row| line(&|column| escaped(&column.cells[row])));
    [headings, rule].into_iter().chain(rows).join("\n")
}

/// Text that stays on one line and means nothing to Markdown.
fn escaped(text: &str) -> String {
    let mut plain = String::new();
    for letter in one_line(text).chars() {
        if "\\`*_~[]<>|#&$".contains(letter) {
            plain.push('\\');
        }
        plain.push(letter);
    }
    plain
}
