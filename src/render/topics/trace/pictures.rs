//! What only the page of a trace has: bars of a step's parts, the map, the timelines and the histograms.

use std::collections::HashMap;

use itertools::Itertools;
use maud::{Markup, html};

use crate::{
    render::{
        chart::{
            Figure, Hue, Stretch, Width, css, css_percent,
            heat::{self, Band, Cell, Map},
            lanes, legend,
        },
        words::shorten,
    },
    report::{Bin, HostStatus, RankTime, Trace, TracedRank, Work},
    statistics::lower_median,
    types::{
        kernel_name,
        units::{ratio, seconds},
    },
};

const MOST_MAP_ROWS: usize = 64;
const MOST_MAP_COLUMNS: usize = 120;
const MAP_PIXELS: f64 = 1000.0;

pub struct Part {
    pub name: &'static str,
    pub time: fn(&RankTime) -> f64,
    hue: Hue,
}

pub const PARTS: [Part; 4] = [
    Part { name: "compute", time: |time| time.compute_seconds, hue: Hue::Compute },
    Part {
        name: "exposed communication",
        time: |time| time.exposed_communication_seconds,
        hue: Hue::Communication,
    },
    Part { name: "copies", time: |time| time.copy_seconds, hue: Hue::Memory },
    Part { name: "idle", time: |time| time.idle_seconds, hue: Hue::Reference },
];

pub fn parts_legend() -> Markup {
    legend(&PARTS.map(|part| (part.name, part.hue.colour())))
}

/// One bar of the parts of `times`.
pub fn stack(times: &[RankTime]) -> Markup {
    let total: f64 = times.iter().map(RankTime::seconds).sum();
    html! {
        span.stack style="width:300px" {
            @for part in PARTS {
                @let share = times.iter().map(part.time).sum::<f64>() / total;
                i style={ "width:" (css_percent(share)) ";background:" (css(part.hue.colour())) } {}
            }
        }
    }
}

pub fn full_name(name: &str, most: usize) -> Markup {
    html! { span title=(shorten(name, 600)) { (kernel_name(name, most)) } }
}

/// A kernel's durations on a logarithmic axis, between the least and the most.
pub fn histogram(bins: &[Bin]) -> Option<Markup> {
    let place = |bin: &Bin| (bin.seconds / bins[0].seconds).log2() * Bin::PER_DOUBLING;
    let end = |bin: &Bin| bin.seconds * Bin::PER_DOUBLING.recip().exp2();
    let width = (place(bins.last()?) + 1.0).max(12.0);
    let left = (width - place(bins.last()?) - 1.0) / 2.0;
    let tallest = bins.iter().map(|bin| bin.launches).max()? as f64;
    Some(html! {
        span.histogram {
            small { (seconds(bins[0].seconds)) }
            span {
                @for bin in bins {
                    i title={ (bin.launches) " from " (seconds(bin.seconds)) " to " (seconds(end(bin))) } style={
                        "left:" (css_percent((left + place(bin)) / width)) ";width:" (css_percent(1.0 / width))
                        ";height:" (css_percent(bin.launches as f64 / tallest)) ";background:" (css(Hue::Compute.colour()))
                    } {}
                }
            }
            small { (seconds(end(bins.last()?))) }
        }
    })
}

/// Ranks against steps, by the time that a rank did not spend waiting. A column of several steps shows the worst.
pub fn map(trace: &Trace, by_interest: &[&TracedRank]) -> Option<Figure> {
    let own = |time: &RankTime| time.seconds() - time.exposed_communication_seconds;
    let shown = by_interest.iter().take(MOST_MAP_ROWS).map(|rank| rank.time.rank).sorted().collect_vec();
    let columns = trace.steps.chunks(trace.steps.len().div_ceil(MOST_MAP_COLUMNS)).collect_vec();
    let mut cells = Vec::new();
    for (column, steps) in columns.iter().enumerate() {
        let mut worst = HashMap::new();
        for step in *steps {
            let usual = lower_median(step.ranks.iter().map(own));
            for time in &step.ranks {
                let this = (own(time) / usual, time, step);
                let known = worst.entry(time.rank).or_insert(this);
                if this.0 > known.0 {
                    *known = this;
                }
            }
        }
        for (row, rank) in shown.iter().enumerate() {
            let Some(&(slowdown, time, step)) = worst.get(rank) else { continue };
            let parts =
                PARTS.iter().map(|part| format!("{} {}", part.name, seconds((part.time)(time)))).join(", ");
            let hover = format!("rank {rank}, {}\n{parts}", step.name);
            cells.push(Cell {
                row,
                column,
                level: heat::level(slowdown),
                hover,
                text: ratio(slowdown),
                host: None,
            });
        }
    }
    let band = |name: String| Band { name, status: HostStatus::Ok };
    let map = Map {
        rows: &shown.iter().map(|rank| band(format!("rank {rank}"))).collect_vec(),
        columns: &columns.iter().map(|steps| band(shorten(&steps[0].name, 20))).collect_vec(),
        cell_width: (MAP_PIXELS / columns.len() as f64).min(120.0),
        cell_height: (400.0 / shown.len() as f64).clamp(8.0, 22.0),
        cells,
    };
    let picture = html! { (heat::scale("the median rank")) (map.svg()) };
    let note = format!(
        "A rank's compute, copies and idle time in each step, over the median rank's. {} of {} ranks are shown.",
        shown.len(),
        trace.ranks.len()
    );
    (shown.len() > 1).then(|| Figure::new("Who holds each step back", picture).width(Width::Whole).note(note))
}

pub fn timeline(trace: &Trace) -> Option<Figure> {
    let mut all = Vec::new();
    for timeline in &trace.timelines {
        for spans in timeline.spans.chunk_by(|a, b| a.work == b.work) {
            let hue = match spans[0].work {
                Work::Compute => Hue::Compute,
                Work::Communication => Hue::Communication,
                Work::Copy => Hue::Memory,
            };
            let stretches = spans.iter().map(|span| Stretch {
                name: &span.name,
                hover: span.name.clone(),
                start: span.start,
                end: span.end,
                hue,
            });
            all.push((format!("rank {}, {}", timeline.rank, spans[0].work), stretches.collect()));
        }
    }
    let figure = Figure::new(format!("Timeline of {}", trace.timelines.first()?.step), lanes(&all)?)
        .width(Width::Whole);
    Some(figure.note(if trace.timelines.len() > 1 {
        "The rank that holds the step back, then a typical one."
    } else {
        ""
    }))
}
