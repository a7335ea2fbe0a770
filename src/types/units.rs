//! Numbers with units. Rates are in powers of 1000.

/// Three significant digits, or all of the whole part.
pub fn digits(value: f64) -> String {
    let decimals = match value.abs() {
        1e-9..0.9995 => 3,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

/// What a number in base units measures.
#[derive(Clone, Copy, PartialEq)]
pub enum Quantity {
    FlopRate,
    ByteRate,
    Seconds,
    /// A fraction, shown as a percentage.
    Share,
    /// A number whose unit is named elsewhere.
    Number,
}

#[derive(Clone, Copy)]
pub struct Unit {
    pub name: &'static str,
    pub size: f64,
}

impl Quantity {
    /// The largest unit of which `value` is at least one, or else the smallest.
    pub fn unit(self, value: f64) -> Unit {
        let units: &[(&str, f64)] = match self {
            Self::FlopRate => &[("TFLOP/s", 1e12), ("GFLOP/s", 1e9), ("MFLOP/s", 1e6)],
            Self::ByteRate => &[("GB/s", 1e9), ("MB/s", 1e6)],
            Self::Seconds => &[("s", 1.0), ("ms", 1e-3), ("us", 1e-6)],
            Self::Share => &[("%", 0.01)],
            Self::Number => &[("", 1.0)],
        };
        // The margin lets a computed power of ten count as one.
        let fitting = units.iter().find(|(_, size)| value.abs() >= (1.0 - 1e-9) * size);
        let &(name, size) = fitting.unwrap_or(&units[units.len() - 1]);
        Unit { name, size }
    }

    pub fn format(self, value: f64) -> String {
        let Unit { name, size } = self.unit(value);
        format!("{} {name}", digits(value / size)).trim_end().to_owned()
    }
}

pub fn seconds(value: f64) -> String {
    Quantity::Seconds.format(value)
}

/// A timeout or a run's length: whole seconds, unless rounding would change a short time.
pub fn duration(value: f64) -> String {
    if value >= 10.0 || value.fract() == 0.0 { format!("{value:.0} s") } else { seconds(value) }
}

pub fn seconds_between(low: f64, high: f64) -> String {
    format!("{} to {}", seconds(low), seconds(high))
}

pub fn flop_rate(value: f64) -> String {
    Quantity::FlopRate.format(value)
}

pub fn byte_rate(value: f64) -> String {
    Quantity::ByteRate.format(value)
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

pub fn signed_percent(share: f64) -> String {
    format!("{:+.0}%", 100.0 * share)
}

pub fn ratio(value: f64) -> String {
    format!("{value:.2}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(seconds(0.001_404), "1.40 ms");
        assert_eq!(seconds(2.5e-7), "0.250 us");
        assert_eq!([0.2, 2.0, 300.4].map(duration), ["200 ms", "2 s", "300 s"]);
        assert_eq!(flop_rate(7.826e14), "783 TFLOP/s");
        assert_eq!(byte_rate(4.381e12), "4381 GB/s");
        assert_eq!(byte_rate(2.44e10), "24.4 GB/s");
    }
}
