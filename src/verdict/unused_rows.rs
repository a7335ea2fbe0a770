//! Rows of a site's table that match nothing, and so judge nothing.

use glob::Pattern;
use itertools::Itertools;

use crate::{
    import::expected::{Expected, Row},
    report::{BenchmarkName, Finding, Grade, Report, Setup, Status},
};

/// More rows than this are counted, but not described.
const MOST_DESCRIBED: usize = 10;

/// One table can serve several machines and cases, so a row for another is only information, and a row for a
/// benchmark that did not run is not even that. It is a warning if the row looks like a slip, or if no row matches at all.
pub fn find(report: &Report, table: &Expected) -> Vec<Finding> {
    let has_run =
        report.results.iter().any(|record| matches!(record.status, Status::Passed | Status::Failed));
    let Some(file) = table.file.as_ref().filter(|_| has_run) else { return Vec::new() };
    let devices = report.ranks.iter().map(|rank| rank.device.name.as_str()).unique().collect_vec();
    let cases = report.results.iter().map(|record| record.name.as_str()).collect_vec();
    let (unused, used): (Vec<_>, Vec<_>) = table
        .rows
        .iter()
        .partition(|row| !matches_any(&row.device, &devices) || !matches_any(&row.case, &cases));
    let finding = |is_slip: bool, evidence: Setup| {
        Finding::new(evidence).graded(if is_slip || used.is_empty() { Grade::ADVICE } else { Grade::NOTE })
    };
    if table.rows.is_empty() {
        return vec![Finding::new(Setup::EmptyTable { file: file.clone() })];
    }
    let is_slip = |row: &Row| matches_loosely(&row.device, &devices) && matches_loosely(&row.case, &cases);
    let unused = unused
        .into_iter()
        .filter(|row| used.is_empty() || !is_for_another_benchmark(row, report))
        .map(|row| (is_slip(row), row))
        .sorted_by_key(|(is_slip, _)| !is_slip)
        .collect_vec();
    let describe = |&(is_slip, row): &(bool, &Row)| {
        let (column, pattern, names) = if matches_any(&row.device, &devices) {
            ("case", &row.case, &cases)
        } else {
            ("device", &row.device, &devices)
        };
        let nearest = nearest(pattern, names).to_owned();
        finding(
            is_slip,
            Setup::UnusedRow {
                file: file.clone(),
                line: row.line,
                column,
                pattern: pattern.to_string(),
                nearest,
            },
        )
    };
    let more = unused.len().saturating_sub(MOST_DESCRIBED);
    let rest = (more > 0).then(|| finding(false, Setup::MoreUnusedRows { file: file.clone(), count: more }));
    unused.iter().take(MOST_DESCRIBED).map(describe).chain(rest).collect()
}

fn is_for_another_benchmark(row: &Row, report: &Report) -> bool {
    let has_run = |benchmark| report.results.iter().any(|record| record.benchmark() == benchmark);
    let is_named = |benchmark| row.case.as_str().starts_with(&format!("{benchmark}/"));
    BenchmarkName::ALL.iter().any(|&benchmark| is_named(benchmark) && !has_run(benchmark))
}

fn matches_any(pattern: &Pattern, names: &[&str]) -> bool {
    names.iter().any(|name| pattern.matches(name))
}

/// Whether it would match in another letter case, or with a `*` at each end.
fn matches_loosely(pattern: &Pattern, names: &[&str]) -> bool {
    let loose = Pattern::new(&format!("*{}*", pattern.as_str().trim_matches('*').to_lowercase()));
    loose.is_ok_and(|loose| names.iter().any(|name| loose.matches(&name.to_lowercase())))
}

fn nearest<'a>(pattern: &Pattern, names: &[&'a str]) -> &'a str {
    let likeness = |name: &str| strsim::sorensen_dice(&pattern.as_str().to_lowercase(), &name.to_lowercase());
    names.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Severity;

    fn found(rows: &str) -> Vec<Finding> {
        let table = Expected::parse(format!("device,case,published,floor\n{rows}").as_bytes()).unwrap();
        find(&Report::fixture(), &Expected { file: Some("site.csv".to_owned()), ..table })
    }

    #[test]
    fn a_slip_is_a_warning_and_a_row_for_another_machine_is_information() {
        let good = "*H200*,gemm/*,1T,1\n";
        assert_eq!(found(good), []);
        assert_eq!(found(&format!("{good}*,memtest/*,1T,1")), []);
        for (rows, severity, text) in [
            (
                format!("{good}H200,gemm/*,1T,1"),
                Severity::Warning,
                "no device is 'H200'. The nearest is 'NVIDIA H200'",
            ),
            (format!("{good}*,Stream/*,1T,1"), Severity::Warning, "The nearest is 'stream/"),
            (format!("{good}*A100*,gemm/*,1T,1"), Severity::Info, "line 3 matches nothing"),
            (format!("{good}*,memtset/*,1T,1"), Severity::Info, "line 3 matches nothing"),
            ("*,memtest/*,1T,1".to_owned(), Severity::Warning, "line 2 matches nothing"),
            ("*A100*,gemm/*,1T,1".to_owned(), Severity::Warning, "line 2 matches nothing"),
            (String::new(), Severity::Warning, "no rows"),
        ] {
            let [finding] = &found(&rows)[..] else { panic!("{rows}") };
            assert!(finding.severity == severity && finding.message.contains(text), "{finding:?}");
        }
    }

    #[test]
    fn the_built_in_table_is_for_many_machines() {
        assert_eq!(find(&Report::fixture(), &Expected::default()), []);
    }
}
