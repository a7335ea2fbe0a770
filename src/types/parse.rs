//! The parsers for sizes, lists of sizes, rates, times and percentages. Each message states the limit that applies.

use std::{collections::HashSet, hash::Hash, ops::RangeInclusive, str::FromStr};

use itertools::Itertools;

/// 64 TiB: far above any device, and far enough below 2^64 that byte counts do not overflow.
const BYTE_COUNTS: RangeInclusive<usize> = 0..=1 << 46;
/// Kernels index a matrix's side with 32 bits.
const LARGEST_COUNT: usize = 1 << 30;
/// The most sizes in one range.
const MOST_STEPS: usize = 10_000;
/// The most that the lengths of all of a command's lists may multiply to.
pub const MOST_COMBINATIONS: usize = 100_000;
/// About a year.
const LONGEST_SECONDS: f64 = 3.2e7;
/// A lower rate without a unit is taken for a slip: no device or link is so slow.
pub const SLOWEST_BARE_RATE: f64 = 1e6;
/// A longer latency without a unit was not meant in seconds.
const LONGEST_BARE_LATENCY: f64 = 1e-3;
/// A smaller amount of memory without a unit was not meant in bytes.
const SMALLEST_BARE_MEMORY: usize = 1 << 20;

/// Refuses a number that has no unit and is implausible without one. `ways` gives two ways to write such a number.
fn require_unit(
    text: &str,
    is_plausible: fn(f64) -> bool,
    ways: impl Fn(f64) -> String,
) -> Result<(), String> {
    match text.trim().parse() {
        Ok(bare) if bare > 0.0 && !is_plausible(bare) => {
            Err(format!("'{text}' needs a unit: write {}", ways(bare)))
        }
        _ => Ok(()),
    }
}

/// Reads `4096`, `2M`, `2MiB` or `2m`. Suffixes are powers of 1024.
fn parse_size(text: &str, allowed: &RangeInclusive<usize>) -> Result<usize, String> {
    let text = text.trim();
    let (digits, suffix) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let shift = match suffix.trim_start().to_ascii_lowercase().as_str() {
        _ if digits.is_empty() => None,
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        "t" | "tb" | "tib" => Some(40),
        _ => None,
    }
    .ok_or_else(|| {
        format!(
            "'{text}' is not a size: write a whole number with an optional K, M, G or T, such as 4096 or 2M"
        )
    })?;
    let size = digits.parse().unwrap_or(usize::MAX).saturating_mul(1 << shift);
    if allowed.contains(&size) {
        return Ok(size);
    }
    let fault = if size < *allowed.start() { "out of range" } else { "too large" };
    Err(format!(
        "'{text}' is {fault}: use at least {} and at most {}",
        allowed.start(),
        with_suffix(*allowed.end())
    ))
}

/// A limit as a flag takes it: `1G`, but `65536`.
fn with_suffix(size: usize) -> String {
    let unit =
        [(40, 'T'), (30, 'G'), (20, 'M')].into_iter().find(|(shift, _)| size.trailing_zeros() >= *shift);
    unit.map_or_else(|| size.to_string(), |(shift, suffix)| format!("{}{suffix}", size >> shift))
}

/// Reads a size that counts rows, ranks or repetitions, so is at least 1.
pub fn parse_count(text: &str) -> Result<usize, String> {
    parse_count_up_to::<LARGEST_COUNT>(text)
}

/// Reads a count for a flag that has a limit of its own.
pub fn parse_count_up_to<const MOST: usize>(text: &str) -> Result<usize, String> {
    parse_size(text, &(1..=MOST))
}

/// Reads an amount of memory, such as `80G`. nvidia-smi gives it in MiB.
pub fn parse_memory(text: &str) -> Result<usize, String> {
    require_unit(
        text,
        |bytes| bytes >= SMALLEST_BARE_MEMORY as f64,
        |bare| format!("{bare}G for GiB, or {bare}M for MiB"),
    )?;
    parse_size(text, &(1..=*BYTE_COUNTS.end()))
}

/// Reads `10%` or `10` as 0.1.
pub fn parse_percent(text: &str) -> Result<f64, String> {
    let as_share = |bare: f64| (bare * 1e8).round() / 1e6;
    require_unit(
        text,
        |percent| percent >= 1.0,
        |bare| format!("{}% if it is a share, or {bare}%", as_share(bare)),
    )?;
    match text.trim().trim_end_matches('%').trim_end().parse::<f64>() {
        Ok(percent @ 0.0..1e6) => Ok(percent / 100.0),
        _ => Err("write a percentage from 0 to under 1000000, such as 10%".to_owned()),
    }
}

/// Reads `30`, `0.5s`, `200ms`, `5m` or `1h` as seconds, which must be above 0.
pub fn parse_seconds(text: &str) -> Result<f64, String> {
    parse_time(text).filter(|&seconds| seconds > 0.0).ok_or_else(|| {
        format!("'{text}' is not a time above zero and under 370 days: write 30, 0.5s, 200ms or 5m")
    })
}

/// Reads a time that may be 0, as an ideal link's latency is.
pub fn parse_latency(text: &str) -> Result<f64, String> {
    require_unit(
        text,
        |seconds| seconds <= LONGEST_BARE_LATENCY,
        |bare| format!("{bare}us, or {bare}s for seconds"),
    )?;
    parse_time(text)
        .ok_or_else(|| format!("'{text}' is not a time from 0 to 370 days: write 0, 500ns or 2us"))
}

fn parse_time(text: &str) -> Option<f64> {
    let with_unit = || text.trim().parse().ok().map(|time: jiff::SignedDuration| time.as_secs_f64());
    text.trim().parse().ok().or_else(with_unit).filter(|seconds| (0.0..LONGEST_SECONDS).contains(seconds))
}

/// Reads bytes per second, as `4.8T` or `25GB/s`. Rates are in powers of 1000.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    require_unit(
        text,
        |rate| rate >= SLOWEST_BARE_RATE,
        |bare| format!("{bare}GB/s, or {bare}B/s for bytes per second"),
    )?;
    parse_any_rate(text)
}

/// Reads `67T` or `989 TFLOPS`.
pub fn parse_flop_rate(text: &str) -> Result<f64, String> {
    require_unit(text, |rate| rate >= SLOWEST_BARE_RATE, |bare| format!("{bare}TFLOP/s, or {bare}GFLOP/s"))?;
    parse_any_rate(text)
}

fn parse_any_rate(text: &str) -> Result<f64, String> {
    let (number, unit) = split_unit(text);
    let number: f64 = number.parse().map_err(|_| {
        format!("'{text}' is not a rate: write a number with an optional unit, such as 25GB/s or 989T")
    })?;
    rate_in(number, unit).map_err(|fault| format!("'{text}' {fault}"))
}

/// Splits text after its last digit.
pub fn split_unit(text: &str) -> (&str, &str) {
    let unit_start = text.rfind(|c: char| c.is_ascii_digit()).map_or(0, |last| last + 1);
    (text[..unit_start].trim(), text[unit_start..].trim_start_matches('.').trim())
}

/// `number` of `unit`, in FLOP or bytes per second. The error continues a sentence about the value.
pub fn rate_in(number: f64, unit: &str) -> Result<f64, String> {
    let lower = unit.to_ascii_lowercase();
    let power =
        ["k", "m", "g", "t", "p"].iter().position(|prefix| lower.starts_with(prefix)).map_or(0, |at| at + 1);
    let prefix_length = power.min(1);
    let base: f64 = match (&unit[prefix_length..], &lower[prefix_length..]) {
        ("B/s" | "B/S" | "B/sec" | "Bps" | "B", _) | (_, "" | "byte/s" | "bytes/s") => 1000.0,
        (_, "flop/s" | "flops" | "flops/s" | "flop" | "f" | "f/s") => 1000.0,
        ("iB/s", _) => 1024.0,
        (_, "b/s" | "bps" | "bit/s" | "b") => {
            return Err(
                "is not a rate in bytes, since b means bits: write GB/s, and 25GB/s for 200 Gb/s".into()
            );
        }
        _ => {
            return Err("is not a rate: its unit must be M, G, T or P, with an optional B/s or FLOP/s".into());
        }
    };
    let rate = number * base.powi(power as i32);
    if (1.0..1e24).contains(&rate) { Ok(rate) } else { Err("is not a rate from 1 to 1e24 per second".into()) }
}

/// Reads `KEY=VALUE`.
pub fn parse_tag(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Writes a byte count in the largest binary unit that it reaches.
pub fn format_bytes(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    let scale = 1_usize << (10 * power);
    if bytes.is_multiple_of(scale) {
        format!("{} {unit}", bytes / scale)
    } else {
        format!("{:.1} {unit}", bytes as f64 / scale as f64)
    }
}

/// A comma-separated list of sizes and ranges, without repeats.
///
/// `8:4M` doubles, `8:4M:x4` multiplies and `64M:70M:+2M` adds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(pub Vec<usize>);

impl Sizes {
    /// Reads a list of counts, which are at least 1.
    pub fn counts(text: &str) -> Result<Self, String> {
        Self::counts_up_to::<LARGEST_COUNT>(text)
    }

    /// Reads a list of counts for a flag that has a limit of its own.
    pub fn counts_up_to<const MOST: usize>(text: &str) -> Result<Self, String> {
        Self::parse(text, &(1..=MOST))
    }

    fn parse(text: &str, allowed: &RangeInclusive<usize>) -> Result<Self, String> {
        let mut sizes = Vec::new();
        let mut seen = HashSet::new();
        for item in text.split(',') {
            sizes.extend(parse_range(item, allowed)?.into_iter().filter(|&size| seen.insert(size)));
            if sizes.len() > MOST_COMBINATIONS {
                return Err(format!("the list has over {MOST_COMBINATIONS} sizes: use several runs"));
            }
        }
        Ok(Self(sizes))
    }
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, &BYTE_COUNTS)
    }
}

fn parse_range(text: &str, allowed: &RangeInclusive<usize>) -> Result<Vec<usize>, String> {
    let (first, last, step) = match text.split(':').collect_vec()[..] {
        [size] => return Ok(vec![parse_size(size, allowed)?]),
        [first, last] => (first, last, "x2"),
        [first, last, step] => (first, last, step.trim()),
        _ => return Err(format!("'{text}' has too many parts: write MIN:MAX or MIN:MAX:STEP")),
    };
    let first = parse_size(first, allowed)?;
    let last = parse_size(last, allowed)?;
    if first > last {
        return Err(format!("'{text}' starts above its end: write the smaller size first"));
    }
    let (factor, addend) = match step.split_at_checked(1) {
        Some(("x" | "X", factor)) => (parse_size(factor, &BYTE_COUNTS)?, 0),
        Some(("+", addend)) => (1, parse_size(addend, &BYTE_COUNTS)?),
        _ => return Err(format!("'{step}' is not a step: write x4 to multiply or +2M to add")),
    };
    if factor < 2 && addend == 0 {
        return Err(format!("the step '{step}' never advances: use at least x2 or +1"));
    }
    let next = |size: &usize| Some((size.checked_mul(factor)? + addend).max(1));
    let sizes: Vec<usize> = std::iter::successors(Some(first), next)
        .take_while(|&size| size <= last)
        .take(MOST_STEPS + 1)
        .collect();
    if sizes.len() > MOST_STEPS {
        return Err(format!("'{text}' has over {MOST_STEPS} sizes: use a larger step"));
    }
    Ok(sizes)
}

/// A list flag's values without repeats, or `default` if it was not given.
pub fn or_default<T: Clone + Eq + Hash>(given: &[T], default: &[T]) -> Vec<T> {
    let values = if given.is_empty() { default } else { given };
    values.iter().unique().cloned().collect()
}

pub fn or_sizes(given: &Option<Sizes>, default: &[usize]) -> Vec<usize> {
    given.as_ref().map_or(default, |sizes| &sizes.0).to_vec()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_list_of_counts_is_refused_or_within_its_limits(text in "([0-9]{1,4}[KMGé ]?(,|:|:x|:\\+)){0,3}[0-9]{1,3}") {
            if let Ok(Sizes(counts)) = Sizes::counts(&text) {
                prop_assert!(counts.iter().all_unique() && !counts.is_empty());
                prop_assert!(counts.iter().all(|count| (1..=LARGEST_COUNT).contains(count)));
            }
        }

        #[test]
        fn a_rate_has_one_value_in_every_spelling(
            number in 1..100_000_u32,
            (prefix, factor) in select(&[("", 1.0), ("M", 1e6), (" G", 1e9), ("t", 1e12), (" P", 1e15)][..]),
            unit in select(&["", "B/s", "FLOP/s", "FLOPS", "Flops"][..]),
        ) {
            prop_assert_eq!(parse_any_rate(&format!("{number}{prefix}{unit}")), Ok(f64::from(number) * factor));
        }
    }

    #[test]
    fn a_message_states_the_limit_that_applies() {
        for (error, limit) in [
            (parse_count("99999999999G").unwrap_err(), "at least 1 and at most 1G"),
            (Sizes::counts("1:100T").unwrap_err(), "at least 1 and at most 1G"),
            (parse_count_up_to::<65536>("0").unwrap_err(), "at most 65536"),
            ("100T".parse::<Sizes>().unwrap_err(), "at most 64T"),
            (parse_seconds("1e9").unwrap_err(), "370 days"),
            (parse_rate("0.5B/s").unwrap_err(), "1 to 1e24"),
        ] {
            assert!(error.contains(limit), "{error}");
        }
        assert_eq!(["0", "0us"].map(parse_latency), [const { Ok(0.0) }; 2]);
    }

    #[test]
    fn a_bare_number_in_an_unlikely_unit_is_refused_with_two_ways_to_write_it() {
        let memory: fn(&str) -> Result<f64, String> = |text| parse_memory(text).map(|bytes| bytes as f64);
        for (parse, bare, ways) in [
            (memory, "80", [("80G", 85_899_345_920.0), ("80M", 83_886_080.0)]),
            (parse_percent, "0.07", [("7%", 0.07), ("0.07%", 0.0007)]),
            (parse_latency, "10", [("10us", 1e-5), ("10s", 10.0)]),
            (parse_latency, "0.5", [("0.5us", 5e-7), ("0.5s", 0.5)]),
            (parse_rate, "25", [("25GB/s", 25e9), ("25B/s", 25.0)]),
            (parse_flop_rate, "67", [("67TFLOP/s", 67e12), ("67GFLOP/s", 67e9)]),
        ] {
            let error = parse(bare).unwrap_err();
            for (way, value) in ways {
                assert!(error.contains(&format!(" {way}")), "{error}");
                assert!((parse(way).unwrap() / value - 1.0).abs() < 1e-12, "{way}");
            }
        }
        assert_eq!(["0", "5", "5 %"].map(parse_percent), [Ok(0.0), Ok(0.05), Ok(0.05)]);
        assert_eq!((parse_latency("2e-6"), parse_memory("1048576")), (Ok(2e-6), Ok(1 << 20)));
    }

    fn sizes(text: &str) -> Vec<usize> {
        text.parse::<Sizes>().unwrap().0
    }

    #[test]
    fn suffixes_are_powers_of_1024() {
        for text in ["2M", "2MiB", "2m", "2097152", "2048k", " 2 MB"] {
            assert_eq!(sizes(text), [2 << 20], "{text}");
        }
        assert_eq!(sizes("4294967296"), [1 << 32]);
    }

    #[test]
    fn ranges_double_multiply_or_add() {
        assert_eq!(sizes("8:64"), [8, 16, 32, 64]);
        assert_eq!(sizes("8:200:x4"), [8, 32, 128]);
        assert_eq!(sizes("64M:70M:+2M"), [64 << 20, 66 << 20, 68 << 20, 70 << 20]);
        assert_eq!(sizes("0:4"), [0, 1, 2, 4]);
        assert_eq!(sizes("4,1:4"), [4, 1, 2]);
    }

    #[test]
    fn bad_sizes_name_their_cause() {
        for (text, cause) in [
            ("2X", "not a size"),
            ("-1", "not a size"),
            ("", "not a size"),
            ("1.5M", "whole number"),
            ("99999999999G", "too large"),
            ("1:8:x1", "never advances"),
            ("1:8:x0", "never advances"),
            ("1:8:+0", "never advances"),
            ("1:8:2", "not a step"),
            ("8:1", "above its end"),
            ("1:1G:+1", "larger step"),
        ] {
            let error = text.parse::<Sizes>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn rates_are_powers_of_1000_of_bytes_and_never_bits() {
        assert_eq!(["25G", "25GB/s", "25 GB/s", "25e9"].map(parse_rate), [const { Ok(25e9) }; 4]);
        assert!(["200Gb/s", "0", "-1G", "nan", ""].iter().all(|text| parse_rate(text).is_err()));
    }

    #[test]
    fn a_bare_time_is_seconds() {
        assert_eq!(parse_seconds("1.5"), Ok(1.5));
        assert_eq!(parse_seconds("200ms"), Ok(0.2));
        assert_eq!(parse_seconds("5m"), Ok(300.0));
        for text in ["0", "-1", "nan", "inf", "soon"] {
            assert!(parse_seconds(text).is_err(), "{text}");
        }
    }
}
