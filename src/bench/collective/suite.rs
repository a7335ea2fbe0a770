//! The suite's collectives: every operation on a few nodes, and an all-reduce on groups of up to the whole job.

use anyhow::Result;
use itertools::{Itertools, iproduct};

use super::Options;
use crate::{
    bench::{Experiments, harness::Session},
    report::Label,
    types::{Collective, SizeClass, Sizes, group_sizes},
};

/// Every collective runs over every library in groups of at most this many ranks, side by side.
const WIDTH_OF_ALL: usize = 16;
/// The size of an all-reduce whose time is its latency.
const SMALL: usize = 8;

/// A job of one rank lists the first few cases, and skips them.
pub fn suite(session: &Session) -> Result<Experiments> {
    let large = match session.size_class {
        SizeClass::QuickCpu | SizeClass::QuickGpu => 256 << 10,
        SizeClass::Gpu if !session.world.all.any(session.labels.contains(&Label::SharedGpu)) => 64 << 20,
        _ => 4 << 20,
    };
    let ranks = session.nodes.ranks();
    let node = session.nodes.widest();
    let widest = ranks.clamp(2, WIDTH_OF_ALL);
    let mut cases = vec![at(&[Collective::AllReduce], SMALL, widest), at(&[], large, widest)];
    if ranks > 1 {
        // A layer uses the last library: NCCL where it is found.
        let comm = Options::default().libraries(session).pop().into_iter().collect_vec();
        let mut add =
            |op, bytes, width| cases.push(Options { comm: comm.clone(), ..at(&[op], bytes, width) });
        let largest = if session.settings.quick { large } else { 4 * large };
        // `predict` interpolates between a few sizes on a few nodes.
        if !session.settings.quick {
            let widths = [2, node, 2 * node, 4 * node, widest].map(|width| width.clamp(2, ranks.min(32)));
            let is_gpu = session.size_class == SizeClass::Gpu;
            let sizes = [large / 64, large, largest].into_iter().chain(is_gpu.then_some(large / 8));
            let sweep = iproduct!([Collective::AllReduce, Collective::AllGather], sizes);
            for (width, (op, bytes)) in iproduct!(widths, sweep.chain([(Collective::AllReduce, SMALL)])) {
                add(op, bytes, width);
            }
        }
        for (width, bytes) in iproduct!(group_sizes(node.max(2), ranks), [SMALL, largest]) {
            add(Collective::AllReduce, bytes, width);
        }
    }
    let comparisons = cases.iter().flat_map(|options| options.comparisons(session));
    Ok(comparisons
        .unique_by(|comparison| comparison.problem)
        .map(|comparison| Box::new(comparison) as _)
        .collect())
}

/// Without an operation, it is all of them.
fn at(op: &[Collective], bytes: usize, width: usize) -> Options {
    Options {
        op: op.to_vec(),
        bytes: Some(Sizes(vec![bytes])),
        ranks: Some(Sizes(vec![width])),
        ..Options::default()
    }
}
