//! Numbers as any locale or spreadsheet writes them.

/// A decimal mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mark {
    Point,
    Comma,
}

/// A number's value under each decimal mark, or NaN where that mark cannot read it. None is negative.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    point: f64,
    comma: f64,
}

impl Reading {
    pub fn of(text: &str) -> Self {
        let text = text.trim().trim_start_matches('+');
        let read = |mark| with_mark(text, mark).unwrap_or(f64::NAN);
        Self { point: read('.'), comma: read(',') }
    }

    pub fn with(self, mark: Mark) -> f64 {
        match mark {
            Mark::Point => self.point,
            Mark::Comma => self.comma,
        }
    }

    /// Its value under the first mark that can read it.
    pub fn any(self) -> Option<f64> {
        [self.point, self.comma].into_iter().find(|value| !value.is_nan())
    }

    /// The mark that can read it, if the other cannot.
    pub fn only_mark(self) -> Option<Mark> {
        match [self.point, self.comma].map(f64::is_nan) {
            [false, true] => Some(Mark::Point),
            [true, false] => Some(Mark::Comma),
            _ => None,
        }
    }

    /// Whether the marks give it different values, as they do `1,024`.
    pub fn is_ambiguous(self) -> bool {
        !self.point.is_nan() && !self.comma.is_nan() && self.point != self.comma
    }

    /// The reading of a count: a mark that gives a whole number rules out one that does not.
    pub fn whole(self) -> Self {
        let whole = self.map(|value| if value.fract() == 0.0 { value } else { f64::NAN });
        if whole.any().is_some() { whole } else { self }
    }

    pub fn times(self, factor: f64) -> Self {
        self.map(|value| value * factor)
    }

    fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self { point: change(self.point), comma: change(self.comma) }
    }
}

fn with_mark(text: &str, mark: char) -> Option<f64> {
    let (mantissa, exponent) = text.split_at(text.find(['e', 'E']).unwrap_or(text.len()));
    let (whole, fraction) = mantissa.split_once(mark).unwrap_or((mantissa, ""));
    let is_separator = |c: char| matches!(c, '.' | ',' | ' ' | '\u{a0}' | '\u{202f}' | '\'' | '’');
    let count = whole.split(is_separator).count();
    let mut plain = String::with_capacity(text.len() + 1);
    for (index, group) in whole.split(is_separator).enumerate() {
        // India groups by two, but for the last three digits.
        let fits = match index {
            _ if count == 1 => !group.is_empty() || !fraction.is_empty(),
            0 => (1..=3).contains(&group.len()) && !group.starts_with('0'),
            _ => group.len() == 3 || (group.len() == 2 && index + 1 < count),
        };
        if !fits {
            return None;
        }
        plain.push_str(group);
    }
    if !plain.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    plain.extend([".", fraction, exponent]);
    plain.parse().ok().filter(|value: &f64| value.is_finite())
}

/// Whether a spreadsheet has left fewer than five digits of it.
pub fn is_rounded(text: &str) -> bool {
    text.split_once(['e', 'E'])
        .is_some_and(|(mantissa, _)| mantissa.bytes().filter(u8::is_ascii_digit).count() < 5)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_has_a_value_under_each_mark_that_can_read_it() {
        for (text, values) in [
            ("23,989,882,752.00", [Some(23_989_882_752.0), None]),
            ("27.595.520", [None, Some(27_595_520.0)]),
            ("65,77", [None, Some(65.77)]),
            ("1,024", [Some(1024.0), Some(1.024)]),
            ("0.125", [Some(0.125), None]),
            ("12,34,567", [Some(1_234_567.0), None]),
            ("1\u{202f}234,5", [None, Some(1234.5)]),
            ("3,43597E+13", [None, Some(3.43597e13)]),
            ("n/a", [None, None]),
            ("inf", [None, None]),
            ("", [None, None]),
        ] {
            let read = [Mark::Point, Mark::Comma].map(|mark| Reading::of(text).with(mark));
            assert_eq!(read.map(|value| (!value.is_nan()).then_some(value)), values, "{text}");
        }
    }
}
