//! The POP efficiencies of each layer that ran on several ranks.

use itertools::Itertools;

use crate::{
    render::table::{Column, left, right, table},
    report::{Pop, Record},
    types::units::percent,
};

pub const FORMULA: &str = "parallel = load balance x communication x orchestration (on a GPU)";

/// One efficiency of the tree of whatever runs the GEMMs.
pub struct Factor {
    pub name: &'static str,
    pub value: fn(&Pop) -> Option<f64>,
}

/// The parallel efficiency, then its factors.
pub const FACTORS: [Factor; 4] = [
    Factor { name: "parallel", value: |pop| Some(pop.working().parallel) },
    Factor { name: "load balance", value: |pop| Some(pop.working().load_balance) },
    Factor { name: "communication", value: |pop| Some(pop.working().communication) },
    Factor { name: "orchestration", value: |pop| Some(pop.device.as_ref()?.orchestration) },
];

/// One rank neither waits nor communicates, so its efficiencies say nothing.
pub fn applies(record: &Record) -> bool {
    record.pop.is_some() && record.rank_count > 1
}

pub fn render(records: &[&Record]) -> String {
    let rows = records.iter().copied().filter(|record| applies(record)).collect_vec();
    if rows.is_empty() {
        return String::new();
    }
    let of_factor = |Factor { name, value }| -> Column<Record> {
        right(name, move |record: &Record| value(record.pop.as_ref()?).map(percent))
    };
    let case = left("case", |record: &Record| Some(record.name.clone()));
    let columns = std::iter::once(case).chain(FACTORS.map(of_factor)).collect();
    format!("POP efficiencies: {FORMULA}\n{}", table(&rows, columns))
}
