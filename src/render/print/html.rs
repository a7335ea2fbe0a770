//! Blocks as one page that needs no network. Its script only fills in the panel of the chosen host.

use anyhow::Result;
use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::render::{
    block::{Block, Column, Document, Headline, Item},
    chart::{Figure, Picture, match_axes},
};

/// The page may run only its own scripts, and fetch nothing.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'";
/// Any further figures of a block are behind a click.
const OPEN_FIGURES: usize = 6;
/// A table with more columns is set more tightly.
const MOST_LOOSE_COLUMNS: usize = 11;
/// A cell with more characters, such as a case's name, may be broken anywhere to make its table fit.
const LONGEST_WHOLE_CELL: usize = 28;

pub fn document(Document { headline, topics }: Document) -> Result<String> {
    let Headline { outcome, summary, labels, answer, source, context, status } = headline;
    let id = |heading: &str| heading.to_lowercase().replace(' ', "-");
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "tpbench: " (answer) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header class=[status] {
                    p.outcome { "tpbench · " b { (outcome) } }
                    h1 { (answer) }
                    p.facts {
                        @if let Some(source) = source { (source) " · " }
                        (summary)
                        @for fact in context { " · " (fact) }
                        @for label in labels { " " span.tag { (label) } }
                    }
                }
                nav aria-label="Contents" {
                    @for topic in &topics { a href={ "#" (id(&topic.heading)) } { (topic.heading) } }
                }
                main {
                    @for topic in topics {
                        section id=(id(&topic.heading)) { h2 { (topic.heading) } (blocks(topic.blocks)?) }
                    }
                }
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    Ok(page.into_string() + "\n")
}

fn blocks(all: Vec<Block>) -> Result<Markup> {
    Ok(html! {
        @for block in all {
            @match block {
                Block::Heading(text) => h3 { (text.trim_end_matches(':')) },
                Block::Lines(lines) => div.lines { @for line in lines { p { (line) } } },
                Block::Note(text) => p.note { (text) },
                Block::Facts(facts) => dl { @for (name, value) in facts { dt { (name) } dd { (value) } } },
                Block::Findings(items) => ul.findings { @for item in items { (finding(item)) } },
                Block::Code(code) => pre { (code) },
                Block::Table(columns) => (table(&columns)),
                Block::Folded { summary, blocks: inner } => details { summary { (summary) } (blocks(inner)?) },
                Block::Figures(all) => (figures(all)?),
                Block::Drawing(markup) => (markup),
            }
        }
    })
}

fn finding(Item { index, severity, code, message, status, links }: Item) -> Markup {
    html! {
        li id={ "finding-" (index) } class=[status] {
            b { (severity) " · " (code) } " " span.message { (message) } (links)
        }
    }
}

fn table(columns: &[Column]) -> Markup {
    html! {
        div.table {
            table.tight[columns.len() > MOST_LOOSE_COLUMNS] {
                thead { tr { @for column in columns { th.words[column.is_words] { (column.heading) } } } }
                @for row in 0..columns[0].cells.len() {
                    tr {
                        @for Column { is_words, cells, drawings, .. } in columns {
                            td.words[*is_words].long[cells[row].len() > LONGEST_WHOLE_CELL] {
                                @if drawings.is_empty() { (cells[row]) } @else { (drawings[row]) }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn figures(mut all: Vec<Figure>) -> Result<Markup> {
    match_axes(&mut all);
    let all: Vec<Markup> = all.into_iter().map(figure).try_collect()?;
    let (open, rest) = all.split_at(all.len().min(OPEN_FIGURES));
    let grid = |figures: &[Markup]| html! { div.figures { @for figure in figures { (figure) } } };
    Ok(html! {
        (grid(open))
        @if !rest.is_empty() { details { summary { (rest.len()) " more" } (grid(rest)) } }
    })
}

fn figure(Figure { caption, note, width, picture }: Figure) -> Result<Markup> {
    Ok(html! {
        figure class=(width) {
            figcaption { (caption) @if !note.is_empty() { small { (note) } } }
            @match picture {
                Picture::Chart(chart) => div.chart { (PreEscaped(chart.svg()?)) },
                Picture::Drawing(markup) => (markup),
            }
        }
    })
}
