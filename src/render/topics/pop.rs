//! POP's efficiency trees: one as a line, those of several overlaps side by side, and any others as rows.

use itertools::Itertools;

use crate::{
    render::{
        View,
        block::{Block, Table},
    },
    report::{DevicePop, Efficiencies, Pop, Record, case::LayerCase},
    types::{
        Overlap,
        units::{percent, ratio, seconds},
    },
};

/// The most overlaps in one table.
const MOST_COLUMNS: usize = 5;

/// A poor one names its rank.
pub fn load_balance(tree: &Efficiencies) -> String {
    let busiest = tree.busiest_rank.map(|rank| format!(" (waits for rank {rank})"));
    percent(tree.load_balance) + &busiest.unwrap_or_default()
}

fn factors(tree: &Efficiencies) -> String {
    format!("load balance {} x communication {}", load_balance(tree), percent(tree.communication))
}

/// The device's parallel efficiency as a product of its factors.
pub fn device_product(DevicePop { common, orchestration, .. }: &DevicePop) -> String {
    format!(
        "POP device: parallel efficiency {} = {} x orchestration {}",
        percent(common.parallel),
        factors(common),
        percent(*orchestration)
    )
}

/// The device's and the host's parallel efficiency, each as a product of its factors.
pub fn products(Pop { host, device }: &Pop) -> Vec<String> {
    // A host that only launches kernels has an offload efficiency near 0, which as a factor would hide the others.
    let of_host = match host.offload {
        None => format!("parallel efficiency {} = {}", percent(host.common.parallel), factors(&host.common)),
        Some(offload) => format!(
            "MPI parallel efficiency {} = {}; offload {}",
            percent(host.common.load_balance * host.common.communication),
            factors(&host.common),
            percent(offload)
        ),
    };
    device.iter().map(device_product).chain([format!("POP host: {of_host}")]).collect()
}

/// The trees of whatever runs the GEMMs. A lone rank neither waits nor communicates, so it is left out.
pub fn efficiencies<'a>(records: impl IntoIterator<Item = &'a Record>, view: View) -> Vec<Block> {
    let shared = records.into_iter().filter(|record| record.rank_count > 1 && record.pop.is_some());
    let but_overlap = |record: &Record| {
        let case = LayerCase { overlap: Overlap::None, chunks: None, comm_sms: None, ..*record.case.of()? };
        Some((case, record.rank_count))
    };
    let (lone, several): (Vec<_>, Vec<_>) =
        Record::grouped(shared, but_overlap).into_iter().partition(|overlaps| overlaps.len() == 1);
    let tables = several.iter().flat_map(|overlaps| overlaps.chunks(MOST_COLUMNS));
    let mut blocks = tables.flat_map(side_by_side).flatten().collect_vec();
    if view != View::Text && !lone.is_empty() {
        blocks.extend(rows(&lone.concat()));
    }
    blocks
}

/// A column for each overlap of one layer.
fn side_by_side(records: &[&Record]) -> Option<[Block; 2]> {
    type Cell = fn(&Record, &Pop) -> Option<String>;
    let rows: [(&str, Cell); 6] = [
        ("step", |record, _| Some(seconds(record.seconds?.median))),
        ("kernels' time / alone", |record, _| record.metrics.gemm_slowdown.map(ratio)),
        ("parallel efficiency", |_, pop| Some(percent(pop.working().parallel))),
        ("= load balance", |_, pop| Some(load_balance(pop.working()))),
        ("x communication", |_, pop| Some(percent(pop.working().communication))),
        ("x orchestration", |_, pop| Some(percent(pop.device.as_ref()?.orchestration))),
    ];
    let cell = |record: &Record, of: Cell| of(record, record.pop.as_deref()?);
    let filled = rows.into_iter().filter(|&(_, of)| records.iter().any(|record| cell(record, of).is_some()));
    let mut table = Table::of(filled).left("overlap", |(name, _)| Some(name));
    for record in records {
        table = table.right(record.case.of::<LayerCase>()?.overlap_name(), |(_, of)| cell(record, of));
    }
    let case: &LayerCase = records[0].case.of()?;
    let mode = case.mode.map(|mode| format!(", {mode} scaling")).unwrap_or_default();
    let title = format!(
        "POP trees: {}, {}, kernel {}, {} ranks{mode}",
        case.title(),
        case.regime,
        case.kernel,
        records[0].rank_count
    );
    Some([Block::Heading(title), table.block()])
}

fn rows(records: &[&Record]) -> [Block; 2] {
    let title = "POP efficiencies: parallel = load balance x communication x orchestration (on a GPU)";
    let table = Table::of(records.iter().filter_map(|record| Some((&record.name, record.pop.as_deref()?))))
        .left("case", |(name, _)| Some(name))
        .shares("parallel", |(_, pop)| Some(pop.working().parallel))
        .shares("load balance", |(_, pop)| Some(pop.working().load_balance))
        .right("waits for rank", |(_, pop)| pop.working().busiest_rank)
        .shares("communication", |(_, pop)| Some(pop.working().communication))
        .shares("orchestration", |(_, pop)| Some(pop.device.as_ref()?.orchestration));
    [Block::Heading(title.to_owned()), table.block()]
}
