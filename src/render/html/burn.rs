//! A burn-in over time, on its slowest ranks.

use anyhow::Result;
use itertools::Itertools;

use super::parts::{Figure, MOST_LINES};
use crate::{
    render::{
        chart::{Axis, Chart, Hue, Line, Mark, Pen, Quantity, heights, shorten},
        labelled,
        text::overview,
    },
    report::{Burn, Moment, Record, Report},
    types::units::{digits, seconds},
};

/// A longer series is a line without marks.
const MOST_MARKS: usize = 40;

struct Reading {
    name: &'static str,
    quantity: Quantity,
    value: fn(&Moment) -> Option<f64>,
}

pub fn figures(report: &Report, records: &[&Record]) -> Result<Vec<Figure>> {
    let sensor = |name, value| Reading { name, quantity: Quantity::Number, value };
    let mut figures = Vec::new();
    for record in records {
        let readings = [
            Reading { name: "rate", quantity: Quantity::rate_of(record), value: |moment| Some(moment.rate) },
            sensor("clock (MHz)", |moment| Some(moment.telemetry.clock_hertz? / 1e6)),
            sensor("power (W)", |moment| moment.telemetry.watts),
            sensor("temperature (°C)", |moment| moment.telemetry.celsius),
        ];
        for reading in &readings {
            figures.extend(chart(report, record, reading)?);
        }
    }
    Ok(figures)
}

fn chart(report: &Report, record: &Record, reading: &Reading) -> Result<Option<Figure>> {
    let speed = |burn: &Burn| burn.operations as f64 / burn.seconds;
    let kept = record.burn.iter().filter(|burn| burn.series.iter().filter_map(reading.value).count() > 1);
    let slowest = kept.sorted_by(|a, b| speed(a).total_cmp(&speed(b))).take(MOST_LINES).collect_vec();
    let line = |(index, burn): (usize, &&Burn)| {
        let name = format!("{} rank {}", shorten(report.ranks[burn.rank].node(), 16), burn.rank);
        let first_wrong = burn.series.iter().position(|moment| !moment.right);
        let mark = |(index, moment): (usize, &Moment)| {
            let value = (reading.value)(moment)?;
            let figure =
                if reading.quantity == Quantity::Number { digits(value) } else { record.format_rate(value) };
            let throttle = moment.telemetry.throttle.iter().join(", ");
            let mark = Mark::at(moment.seconds, value)
                .hover(format!("{name}\n{figure} after {}\n{throttle}", seconds(moment.seconds)));
            Some(if first_wrong == Some(index) { mark.label("WRONG") } else { mark })
        };
        let pen = Pen::nth(Hue::of(record), index, slowest.len());
        let pen = if burn.series.len() > MOST_MARKS { Pen::line(pen.colour) } else { pen };
        Line::named(&name, pen, burn.series.iter().enumerate().filter_map(mark))
    };
    let lines = slowest.iter().enumerate().map(line).collect_vec();
    if lines.is_empty() {
        return Ok(None);
    }
    let times = lines.iter().flat_map(|line| &line.marks).map(|mark| mark.x);
    let times = Axis::linear("time under load", Quantity::Seconds, 0.0..times.fold(0.0, f64::max));
    let values = Axis::from_zero(reading.name, reading.quantity, heights(&lines));
    let caption = labelled(format!("{} {}", record.device, overview::describe(record)), &[record]);
    let figure = Figure::of_chart(caption, Chart::new(times, values, lines))?;
    let is_sample = slowest.len() < record.burn.len();
    Ok(Some(if is_sample {
        figure.note(format!("The slowest {} of {} ranks.", slowest.len(), record.burn.len()))
    } else {
        figure
    }))
}
