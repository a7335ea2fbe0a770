//! A GEMM with a gate and a count for each part of its rows: `kernels/common/signals.cuh`.

use std::{cell::Cell, rc::Rc};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    device::{
        Allocation, Launch, Parts, Queue, SignalledGemm,
        cuda::{Memory, context::Context, launch::KernelLaunch},
    },
    profiling::profiler,
    report::Resolved,
};

/// A shorter band of tiles would read B from DRAM too often.
const SHORTEST_BAND: usize = 1024;

/// Laid out as `Signals` in the kernel.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Argument {
    order: usize,
    gates: usize,
    counts: usize,
    rows: u32,
    part_rows: u32,
    band: u32,
    launch: u32,
    timeout: u64,
}

/// How a kernel divides the rows of C.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub rows: usize,
    pub block_rows: usize,
    /// Blocks along M that take their tiles together.
    pub cluster: usize,
    /// What one row of blocks adds to the count of each part that it touches.
    pub counts: usize,
}

impl Tiling {
    /// The rows of tiles in order: each as late as its last gate, or else as early as its first part.
    fn order(&self, parts: &Parts) -> Vec<u32> {
        let height = self.block_rows * self.cluster;
        let part_rows = self.rows / parts.order.len();
        let turn = |&tile: &usize| {
            let touched = tile * height / part_rows..((tile + 1) * height).div_ceil(part_rows);
            let mut turns = parts.order.iter().positions(|part| touched.contains(part));
            if parts.gated.is_empty() { turns.next() } else { turns.next_back() }
        };
        (0..self.rows.div_ceil(height)).sorted_by_key(turn).map(|tile| tile as u32).collect()
    }

    /// What one launch adds to a part's count.
    fn count(&self, part: usize, part_rows: usize) -> usize {
        (((part + 1) * part_rows).div_ceil(self.block_rows) - part * part_rows / self.block_rows)
            * self.counts
    }
}

/// The flags of one GEMM.
pub struct Flags {
    context: Rc<Context>,
    tiling: Tiling,
    argument: Rc<Cell<Argument>>,
    _memory: Memory,
}

impl Flags {
    /// `band` is the rows of tiles that the kernel would walk down together if it were free to.
    pub fn new(context: &Rc<Context>, parts: &Parts, tiling: Tiling, band: usize) -> Result<Self> {
        let count = parts.order.len();
        let gates = (0..count).map(|part| if parts.gated.contains(&part) { 0 } else { u32::MAX });
        let words = gates.chain(vec![0; count]).chain(tiling.order(parts)).collect_vec();
        let memory = Memory::new(4 * words.len())?;
        context.upload(memory.address(), bytemuck::cast_slice(&words))?;
        let word = |index: usize| memory.address() + 4 * index;
        let part_rows = tiling.rows / count;
        let argument = Argument {
            order: word(2 * count),
            gates: word(0),
            counts: if parts.awaited { word(count) } else { 0 },
            rows: tiling.rows as u32,
            part_rows: part_rows as u32,
            band: band.min(part_rows.max(SHORTEST_BAND).div_ceil(tiling.block_rows * tiling.cluster)) as u32,
            launch: 0,
            timeout: (parts.timeout * 1e9) as u64,
        };
        Ok(Self {
            context: Rc::clone(context),
            tiling,
            argument: Rc::new(Cell::new(argument)),
            _memory: memory,
        })
    }

    pub fn band(&self) -> u32 {
        self.argument.get().band
    }

    /// Adds the kernel's last argument.
    pub fn pass(flags: Option<&Self>, kernel: KernelLaunch) -> KernelLaunch {
        match flags {
            Some(flags) => kernel.changing(&flags.argument),
            None => kernel.arg(Argument::default()),
        }
    }
}

/// A launch whose GEMM follows `flags`.
pub struct SignalledLaunch {
    pub launch: Rc<dyn Launch>,
    pub flags: Flags,
}

impl Launch for SignalledLaunch {
    fn run(&self, queue: Queue) -> Result<()> {
        self.flags.argument.update(|argument| Argument { launch: argument.launch + 1, ..argument });
        profiler::unprofiled(|| self.launch.run(queue))
    }

    fn resolved(&self) -> Resolved {
        self.launch.resolved()
    }
}

impl SignalledGemm for SignalledLaunch {
    fn open(&self, part: usize, queue: Queue) -> Result<()> {
        let Argument { gates, launch, .. } = self.flags.argument.get();
        self.flags.context.set_flag(gates + 4 * part, launch + 1, queue)
    }

    fn wait_for_part(&self, part: usize, queue: Queue) -> Result<()> {
        let Argument { counts, launch, part_rows, .. } = self.flags.argument.get();
        let each = self.flags.tiling.count(part, part_rows as usize) as u32;
        self.flags.context.await_flag(counts + 4 * part, launch.wrapping_mul(each), queue)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tile_across_two_parts_waits_for_both_and_counts_for_both() {
        let tiling = Tiling { rows: 600, block_rows: 128, cluster: 1, counts: 10 };
        let parts = |gated: Vec<usize>| Parts { order: vec![1, 2, 0], gated, awaited: true, timeout: 1.0 };
        assert_eq!(tiling.order(&parts(vec![2, 0])), [2, 3, 4, 0, 1]);
        assert_eq!(tiling.order(&parts(vec![])), [1, 2, 3, 4, 0]);
        assert_eq!([0, 1, 2].map(|part| tiling.count(part, 200)), [20, 30, 20]);
    }
}
