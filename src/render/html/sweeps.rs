//! Bandwidth and latency over the size of a message or an array.

use anyhow::Result;
use itertools::Itertools;

use super::parts::{Contrast, Figure, MOST_FIGURES, MOST_LINES, hover};
use crate::{
    render::{
        chart::{Axis, Chart, Hue, Line, Mark, Pen, Quantity, heights},
        labelled,
        text::overview,
    },
    report::{BenchmarkName, Record},
    types::format_bytes,
};

const FEWEST_SIZES: usize = 3;

/// What a chart has on its vertical axis.
struct Measure {
    caption: &'static str,
    axis: &'static str,
    quantity: Quantity,
    value: fn(&Record) -> Option<f64>,
}

fn time(record: &Record) -> Option<f64> {
    record.seconds.map(|time| time.median)
}

const BANDWIDTH: Measure = Measure {
    caption: "Bandwidth",
    axis: "rate",
    quantity: Quantity::ByteRate,
    value: overview::quoted_rate,
};
const LATENCY: Measure = Measure {
    caption: "Latency",
    axis: "time, one way",
    quantity: Quantity::Seconds,
    value: |record| time(record).filter(|_| record.rate().is_none()),
};
const BUS_BANDWIDTH: Measure = Measure {
    caption: "Bus bandwidth",
    value: |record| overview::quoted_rate(record).and(record.metrics.bus_bytes_per_second),
    ..BANDWIDTH
};
const COLLECTIVE_TIME: Measure = Measure { caption: "Time", axis: "time", value: time, ..LATENCY };

/// The charts of one benchmark's results.
pub fn figures(records: &[&Record]) -> Result<Vec<Figure>> {
    let measures = match records.first().map(|record| record.benchmark()) {
        Some(BenchmarkName::Collective) => [COLLECTIVE_TIME, BUS_BANDWIDTH],
        _ => [BANDWIDTH, LATENCY],
    };
    let mut figures = Vec::new();
    for measure in &measures {
        let drawable = records
            .iter()
            .copied()
            .filter(|record| record.swept_bytes() > Some(0) && (measure.value)(record).is_some());
        let mut sweeps =
            Record::grouped(drawable, |record| (record.device, record.rank_count, record.sweep()));
        sweeps.retain(|sweep| sweep.len() >= FEWEST_SIZES);
        for sweeps in sweeps.chunks(MOST_LINES).take(MOST_FIGURES / measures.len()) {
            figures.push(chart(measure, sweeps)?);
        }
    }
    Ok(figures)
}

fn chart(measure: &Measure, sweeps: &[Vec<&Record>]) -> Result<Figure> {
    let words = |sweep: &Vec<&Record>| {
        let size = sweep[0].swept_bytes().iter().join("");
        let parts = sweep[0].case.name_parts(sweep[0].scope());
        parts.into_iter().skip(1).filter(|part| *part != size).collect_vec()
    };
    let names = Contrast::of(&sweeps.iter().map(words).collect_vec());
    let line = |(index, (sweep, name)): (usize, (&Vec<&Record>, &String))| {
        let by_size = sweep.iter().sorted_by_key(|record| record.swept_bytes());
        let marks = by_size.filter_map(|record| {
            Some(Mark::at(record.swept_bytes()? as f64, (measure.value)(record)?).hover(hover(record)))
        });
        Line::named(name, Pen::nth(Hue::of(sweep[0]), index, sweeps.len()), marks)
    };
    let lines = sweeps.iter().zip(&names.own).enumerate().map(line).collect_vec();
    let all = sweeps.concat();
    let sizes = Axis::steps("size", all.iter().filter_map(|record| record.swept_bytes()), format_bytes);
    let values = match measure.quantity {
        Quantity::Seconds => Axis::logarithmic(measure.axis, measure.quantity, heights(&lines)),
        _ => Axis::from_zero(measure.axis, measure.quantity, heights(&lines)),
    };
    let figure = Figure::of_chart(labelled(measure.caption, &all), Chart::new(sizes, values, lines))?;
    Ok(figure.note(names.shared))
}
