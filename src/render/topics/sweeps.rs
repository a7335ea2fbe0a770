//! Charts of a benchmark's results: bandwidth and latency over the size of a message or an array, and a burn-in over time.

use itertools::Itertools;

use crate::{
    render::{
        chart::{Axis, Chart, Figure, Hue, Line, MOST_FIGURES, MOST_LINES, Mark, Pen, heights},
        words::{Contrast, describe, hover, labelled, quoted_rate, rate_quantity, shorten},
    },
    report::{BenchmarkName, Burn, Moment, Record, Report},
    types::{
        format_bytes,
        units::{Quantity, seconds},
    },
};

const FEWEST_SIZES: usize = 3;
/// A longer burn-in is a line without marks.
const MOST_MARKS: usize = 40;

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

const BANDWIDTH: Measure =
    Measure { caption: "Bandwidth", axis: "rate", quantity: Quantity::ByteRate, value: quoted_rate };
const LATENCY: Measure = Measure {
    caption: "Latency",
    axis: "time, one way",
    quantity: Quantity::Seconds,
    value: |record| time(record).filter(|_| record.rate().is_none()),
};
const BUS_BANDWIDTH: Measure = Measure {
    caption: "Bus bandwidth",
    value: |record| quoted_rate(record).and(record.metrics.bus_bytes_per_second),
    ..BANDWIDTH
};
const COLLECTIVE_TIME: Measure = Measure { caption: "Time", axis: "time", value: time, ..LATENCY };

pub fn over_size(records: &[&Record]) -> Vec<Figure> {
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
            figures.push(size_chart(measure, sweeps));
        }
    }
    figures
}

/// The device and the case in words, or else the parts of its name, without the size.
fn legend(record: &Record) -> Vec<String> {
    let case = record.case.definition();
    let size = record.swept_bytes().iter().join("");
    let words = case.legend(record.scope()).unwrap_or_else(|| case.name(record.scope()));
    [record.device.to_string()].into_iter().chain(words).filter(|word| *word != size).collect()
}

fn size_chart(measure: &Measure, sweeps: &[Vec<&Record>]) -> Figure {
    let names = Contrast::of(sweeps.iter().map(|sweep| legend(sweep[0])));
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
    Figure::of_chart(labelled(measure.caption, &all), Chart::new(sizes, values, lines)).note(names.shared)
}

/// Each burn-in's rate and sensors.
pub fn over_time(report: &Report, records: &[&Record]) -> Vec<Figure> {
    let mut figures = Vec::new();
    for record in records {
        let sensor = |name, value| time_chart(report, record, name, Quantity::Number, value);
        figures.extend(time_chart(report, record, "rate", rate_quantity(record), |moment| Some(moment.rate)));
        figures.extend(sensor("clock (MHz)", |moment| Some(moment.telemetry.clock_hertz? / 1e6)));
        figures.extend(sensor("power (W)", |moment| moment.telemetry.watts));
        figures.extend(sensor("temperature (°C)", |moment| moment.telemetry.celsius));
    }
    figures
}

/// One reading on the slowest ranks, if any has it.
fn time_chart(
    report: &Report,
    record: &Record,
    axis: &str,
    quantity: Quantity,
    reading: fn(&Moment) -> Option<f64>,
) -> Option<Figure> {
    let speed = |burn: &Burn| burn.operations as f64 / burn.seconds;
    let read = record.burn.iter().filter(|burn| burn.series.iter().filter_map(reading).count() > 1);
    let slowest = read.sorted_by(|a, b| speed(a).total_cmp(&speed(b))).take(MOST_LINES).collect_vec();
    let mut lines = Vec::new();
    for (index, burn) in slowest.iter().enumerate() {
        let name = format!("{} rank {}", shorten(report.ranks[burn.rank].node(), 16), burn.rank);
        let first_wrong = burn.series.iter().position(|moment| !moment.right);
        let mark = |(index, moment): (usize, &Moment)| {
            let value = reading(moment)?;
            let throttle = moment.telemetry.throttle.iter().join(", ");
            let hover =
                format!("{name}\n{} after {}\n{throttle}", quantity.format(value), seconds(moment.seconds));
            let mark = Mark::at(moment.seconds, value).hover(hover);
            Some(if first_wrong == Some(index) { mark.label("WRONG") } else { mark })
        };
        let pen = Pen::nth(Hue::of(record), index, slowest.len());
        let pen = if burn.series.len() > MOST_MARKS { Pen::line(pen.colour) } else { pen };
        lines.push(Line::named(&name, pen, burn.series.iter().enumerate().filter_map(mark)));
    }
    let end = lines.iter().flat_map(|line| &line.marks).map(|mark| mark.x).reduce(f64::max)?;
    let times = Axis::linear("time under load", Quantity::Seconds, 0.0..end);
    let values = Axis::from_zero(axis, quantity, heights(&lines));
    let caption = labelled(format!("{} {}", record.device, describe(record)), &[record]);
    let sample = (slowest.len() < record.burn.len())
        .then(|| format!("The slowest {} of {} ranks.", slowest.len(), record.burn.len()));
    Some(Figure::of_chart(caption, Chart::new(times, values, lines)).note(sample.unwrap_or_default()))
}
