//! An axis: its range, its ticks, and a unit that suits its values.

use std::ops::Range;

use itertools::Itertools;
use plotters::coord::{
    ranged1d::{DefaultFormatting, KeyPointHint, Ranged},
    types::RangedCoordf64,
};

use crate::types::units::{Quantity, Unit};

const MOST_TICKS: usize = 8;
/// A logarithmic axis that is any longer leaves out some powers of ten.
const MOST_DECADES: f64 = 10.0;
/// Values that span more than this factor get a logarithmic axis from [`Axis::fitted`].
const WIDE_SPAN: f64 = 40.0;

/// A tick's round value in a unit, without the error of the division.
fn in_unit(value: f64, unit: Unit) -> String {
    let count = value / unit.size;
    if count == 0.0 || (0.99e-4..1e7).contains(&count.abs()) {
        ((count * 1e6).round() / 1e6 + 0.0).to_string()
    } else {
        format!("{count:.0e}")
    }
}

#[derive(Clone)]
pub struct Tick {
    pub value: f64,
    pub label: String,
}

#[derive(Clone)]
pub struct Axis {
    pub title: String,
    pub ticks: Vec<Tick>,
    pub low: f64,
    pub high: f64,
    scale: Scale,
}

#[derive(Clone)]
enum Scale {
    Linear,
    Logarithmic,
    /// Linear, with the logarithmic axis that would serve as well.
    Either(Box<Axis>),
}

/// The least and the greatest of the values that can be drawn, or `fallback` as both.
fn extent(values: impl IntoIterator<Item = f64>, fallback: f64) -> Range<f64> {
    let finite = values.into_iter().filter(|value| value.is_finite());
    finite.minmax().into_option().map_or(fallback..fallback, |(low, high)| low..high)
}

impl Axis {
    /// A linear axis over exactly `range`, with its unit in its title.
    pub fn linear(name: &str, quantity: Quantity, range: Range<f64>) -> Self {
        let unit = quantity.unit(range.end);
        let high = if range.end > range.start { range.end } else { range.start + unit.size };
        let counts = RangedCoordf64::from(range.start / unit.size..high / unit.size).key_points(MOST_TICKS);
        let tick = |count: f64| Tick { value: count * unit.size, label: in_unit(count * unit.size, unit) };
        Self {
            title: if unit.name.is_empty() { name.to_owned() } else { format!("{name} ({})", unit.name) },
            ticks: counts.into_iter().map(tick).collect(),
            low: range.start,
            high,
            scale: Scale::Linear,
        }
    }

    pub fn from_zero(name: &str, quantity: Quantity, values: impl IntoIterator<Item = f64>) -> Self {
        Self::linear(name, quantity, 0.0..1.08 * extent(values, 0.0).end)
    }

    /// A logarithmic axis, on which each tick has a unit of its own.
    pub fn logarithmic(name: &str, quantity: Quantity, values: impl IntoIterator<Item = f64>) -> Self {
        let extent = extent(values.into_iter().filter(|&value| value > 0.0), 1.0);
        let low = extent.start / 1.6;
        let high = extent.end * 1.6;
        let decades = (high / low).log10();
        let multiples: &[f64] = match decades {
            ..1.0 => &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
            ..2.7 => &[1.0, 2.0, 5.0],
            _ => &[1.0],
        };
        let exponents = low.log10().floor() as i32..=high.log10().ceil() as i32;
        let values = exponents
            .step_by((decades / MOST_DECADES).ceil().max(1.0) as usize)
            .flat_map(|exponent| multiples.iter().map(move |multiple| multiple * 10_f64.powi(exponent)));
        let tick = |value: f64| {
            let unit = quantity.unit(value);
            Tick { value, label: format!("{} {}", in_unit(value, unit), unit.name).trim_end().to_owned() }
        };
        let ticks = values.filter(|value| (low..=high).contains(value)).map(tick).collect();
        Self { title: name.to_owned(), ticks, low, high, scale: Scale::Logarithmic }
    }

    /// Linear from zero, unless the small values would then be lost or a neighbouring chart is logarithmic.
    pub fn fitted(name: &str, quantity: Quantity, values: impl IntoIterator<Item = f64>) -> Self {
        let Range { start, end } = extent(values, 0.0);
        if start > 0.0 && end / start > WIDE_SPAN {
            Self::logarithmic(name, quantity, [start, end])
        } else {
            let other = (start > 0.0).then(|| Box::new(Self::logarithmic(name, quantity, [start, end])));
            Self {
                scale: other.map_or(Scale::Linear, Scale::Either),
                ..Self::from_zero(name, quantity, [end])
            }
        }
    }

    pub fn is_logarithmic(&self) -> bool {
        matches!(self.scale, Scale::Logarithmic)
    }

    /// Makes it logarithmic, if it came from [`Self::fitted`].
    pub(super) fn prefer_logarithmic(&mut self) {
        if let Scale::Either(other) = &self.scale {
            *self = Self::clone(other);
        }
    }

    /// A logarithmic axis with a tick at each of `steps`, such as the sizes of a sweep.
    pub fn steps(title: &str, steps: impl IntoIterator<Item = usize>, label: fn(usize) -> String) -> Self {
        let steps = steps.into_iter().filter(|&step| step > 0).sorted().dedup();
        let ticks = steps.map(|step| Tick { value: step as f64, label: label(step) }).collect_vec();
        let Range { start, end } = extent(ticks.iter().map(|tick| tick.value), 1.0);
        let margin = (end / start).powf(0.04).max(1.02);
        Self {
            title: title.to_owned(),
            ticks,
            low: start / margin,
            high: end * margin,
            scale: Scale::Logarithmic,
        }
    }

    /// A logarithmic axis with a tick at each power of two.
    pub fn doubling(title: &str, values: impl IntoIterator<Item = f64>) -> Self {
        let Range { start, end } = extent(values.into_iter().filter(|&value| value > 0.0), 1.0);
        let exponents = start.log2().floor() as i32..=end.log2().floor() as i32;
        let every = exponents.clone().count().div_ceil(MOST_TICKS);
        let tick = |value: f64| Tick { value, label: in_unit(value, Quantity::Number.unit(value)) };
        let ticks = exponents.step_by(every).map(|exponent| tick(2_f64.powi(exponent))).collect_vec();
        Self {
            title: title.to_owned(),
            low: ticks[0].value / 1.1,
            high: end * 1.15,
            ticks,
            scale: Scale::Logarithmic,
        }
    }

    /// A linear axis with the given ticks.
    pub fn named(title: &str, ticks: Vec<Tick>) -> Self {
        let Range { start, end } = extent(ticks.iter().map(|tick| tick.value), 0.0);
        let margin = if end > start { 0.03 * (end - start) } else { 1.0 };
        Self { title: title.to_owned(), ticks, low: start - margin, high: end + margin, scale: Scale::Linear }
    }

    /// How far along the axis a value lies, from 0 to 1.
    pub fn share(&self, value: f64) -> f64 {
        if self.is_logarithmic() {
            (value / self.low).ln() / (self.high / self.low).ln()
        } else {
            (value - self.low) / (self.high - self.low)
        }
    }

    pub fn holds(&self, value: f64) -> bool {
        (-1e-6..=1.0 + 1e-6).contains(&self.share(value))
    }

    /// Drops ticks until they are at least `gap` apart, as a share of the axis.
    pub(super) fn thin(&mut self, gap: f64) {
        let mut last = f64::NEG_INFINITY;
        for tick in std::mem::take(&mut self.ticks) {
            if self.share(tick.value) - last >= gap {
                last = self.share(tick.value);
                self.ticks.push(tick);
            }
        }
    }

    pub(super) fn label_at(&self, value: f64) -> String {
        self.ticks.iter().find(|tick| tick.value == value).map(|tick| tick.label.clone()).unwrap_or_default()
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (start, end): (i32, i32)) -> i32 {
        start + (self.share(*value).clamp(0.0, 1.0) * f64::from(end - start)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let wants_fine_lines = hint.weight().allow_light_points();
        self.ticks.iter().filter(|_| !wants_fine_lines).map(|tick| tick.value).collect()
    }

    fn range(&self) -> Range<f64> {
        self.low..self.high
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: &Axis) -> Vec<&str> {
        axis.ticks.iter().map(|tick| tick.label.as_str()).collect()
    }

    #[test]
    fn units_suit_the_values() {
        let slow = Axis::from_zero("rate", Quantity::FlopRate, [8e9]);
        assert_eq!((slow.title.as_str(), labels(&slow)), ("rate (GFLOP/s)", vec!["0", "2", "4", "6", "8"]));
        let wide = Axis::fitted("time", Quantity::Seconds, [8e-7, 2e-3]);
        assert_eq!(labels(&wide), ["1 us", "10 us", "100 us", "1 ms"]);
    }

    #[test]
    fn values_that_cannot_be_drawn_still_give_an_axis() {
        for values in [vec![], vec![0.0], vec![f64::NAN, f64::INFINITY]] {
            for axis in
                [Axis::from_zero, Axis::logarithmic].map(|make| make("", Quantity::Number, values.clone()))
            {
                assert!(axis.low < axis.high && !axis.ticks.is_empty(), "{values:?}");
            }
        }
    }
}
