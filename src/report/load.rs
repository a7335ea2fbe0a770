//! Reading a saved report, also after an editor or PowerShell has saved it again.

use std::{fs, io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::{
    Report, SCHEMA,
    migrate::migrate,
    validate::{Outline, validate},
};
use crate::{
    error::Usage,
    files::{decoded, open_input},
    types::format_bytes,
};

/// A file is read whole, so a larger one is refused before it can exhaust a login node's memory.
const LARGEST_BYTES: u64 = 1 << 30;

impl Report {
    /// Reads and validates a report. The error names the file and what is wrong with it.
    pub fn load(path: &Path) -> Result<Self> {
        read(path)
            .map_err(|error| Usage(format!("cannot read the report {}: {error:#}", path.display())).into())
    }
}

fn read(path: &Path) -> Result<Report> {
    let file = fs::metadata(path)?;
    ensure!(file.is_file(), "it is not a file");
    ensure!(
        file.len() <= LARGEST_BYTES,
        "it has {}, and the limit is {}",
        format_bytes(file.len() as usize),
        format_bytes(LARGEST_BYTES as usize)
    );
    parse(open_input(path)?)
}

pub(super) fn parse(source: impl Read) -> Result<Report> {
    let mut text = String::new();
    decoded(source).read_to_string(&mut text).context("it is not text in UTF-8 or UTF-16")?;
    ensure!(!text.trim().is_empty(), "it is empty");
    const CHANGED: &str = "it was changed after tpbench wrote it";
    let outline = serde_json::from_str::<Outline>(&text);
    if !outline.as_ref().is_ok_and(|outline| outline.schema <= SCHEMA) {
        require_known_format(&text)?;
    }
    let outline = outline.context(CHANGED)?;
    outline.validate().context(CHANGED)?;
    let mut report = serde_json::from_str(&text).context("it was changed, or a newer tpbench wrote it")?;
    validate(&mut report).context(CHANGED)?;
    if outline.kind.is_none() {
        migrate(&mut report);
    }
    Ok(report)
}

/// Says why a text is no report at all, or one that is too new.
fn require_known_format(text: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct Version {
        schema: u32,
    }
    match serde_json::from_str(text) {
        Err(error) if error.is_eof() => bail!("it ends too early, so its copy was cut short"),
        Err(error) if error.is_syntax() => {
            bail!("it is not valid JSON, so not one that tpbench wrote ({error})")
        }
        Err(error) => bail!("it is not one that tpbench wrote ({error})"),
        Ok(Version { schema }) if schema > SCHEMA => {
            bail!("it has format {schema}, and this tpbench reads up to {SCHEMA}: use a newer one")
        }
        Ok(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        import::expected::Expected,
        render::Format,
        verdict::{Criteria, analyse},
    };

    fn fixture() -> Value {
        serde_json::to_value(Report::fixture()).unwrap()
    }

    /// The JSON pointer of every number, string and list in `value`.
    fn pointers(value: &Value, at: String, found: &mut Vec<String>) {
        match value {
            Value::Object(map) => {
                return map.iter().for_each(|(key, value)| pointers(value, format!("{at}/{key}"), found));
            }
            Value::Array(list) => {
                (0..).zip(list).for_each(|(index, value)| pointers(value, format!("{at}/{index}"), found));
            }
            _ => {}
        }
        found.push(at);
    }

    #[test]
    fn an_impossible_value_is_refused_with_its_cause() {
        for (pointer, value, cause) in [
            ("/results/0/members", json!("0-16777216"), "names a rank"),
            ("/ranks/0/cpus", json!("0-16777216"), "CPU 16777216"),
            ("/results/0/per_rank/seconds", json!([]), "per_rank.seconds has 0 entries for 1 members"),
            (
                "/results/0/per_rank/telemetry",
                json!([{"throttle": []}, {"throttle": []}]),
                "per_rank.telemetry has 2",
            ),
            ("/results/0/per_rank/seconds/0", json!(-1), "time of -1 s"),
            ("/results/0/seconds/median", json!(0), "time of 0 s"),
            ("/results/0/check/error", json!(5), "over its limit"),
            ("/results/0/check/error", json!(null), "NaN"),
            ("/results/0/rank_count", json!(0), "rank_count is 0"),
        ] {
            let mut report = fixture();
            *report.pointer_mut(pointer).unwrap() = value;
            let error = format!("{:#}", parse(report.to_string().as_bytes()).unwrap_err());
            assert!(error.contains(cause), "{pointer}: {error}");
        }
    }

    #[test]
    fn utf16_with_windows_line_ends_gives_the_same_report() {
        let text = format!("\u{feff}{:#}", fixture()).replace('\n', "\r\n");
        let bytes: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(parse(&bytes[..]).unwrap(), Report::fixture());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_report_with_one_value_changed_is_refused_or_can_be_judged_and_saved_again(
            place: Index,
            value in prop::sample::select(vec![json!(0), json!(-1), json!(7), json!(1e300), json!(""), json!([])]),
        ) {
            let mut changed = fixture();
            let mut all = Vec::new();
            pointers(&changed, String::new(), &mut all);
            *changed.pointer_mut(place.get::<String>(&all)).unwrap() = value;
            if let Ok(mut report) = parse(changed.to_string().as_bytes()) {
                analyse(&mut report, &criteria());
                prop_assert!(!Format::Tables.render(&report).unwrap().is_empty());
                let saved = Format::Json.render(&report).unwrap();
                prop_assert!(parse(saved.as_bytes()).is_ok(), "{}", place.get(&all));
            }
        }
    }

    fn criteria() -> Criteria {
        Criteria { tolerance: 0.1, expected: Expected::default(), roster: Default::default(), strict: false }
    }
}
