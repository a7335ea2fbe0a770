//! GPU memory that peers can map, even after a CUDA-aware MPI has mapped this rank's earlier buffers.
//!
//! UCX keeps its CUDA IPC mapping of a peer's buffer after the peer has freed it. If the peer's next allocation gets the
//! same addresses, the driver refuses to map that one, with `CUDA_ERROR_ALREADY_MAPPED`. Turning UCX's cache off would
//! slow the very transfers that tpbench measures. So memory for peers avoids the addresses that MPI has been given.

use std::{cell::RefCell, collections::BTreeSet, ops::Range, rc::Rc};

use anyhow::Result;

use crate::device::{Allocation, Device};

/// The driver maps memory in blocks of this size. Smaller allocations share a block with their neighbours.
const MAPPING_BYTES: usize = 2 << 20;

thread_local! {
    /// The blocks of addresses that MPI has been given.
    static SEEN_BY_MPI: RefCell<BTreeSet<usize>> = RefCell::default();
}

fn blocks(memory: &dyn Allocation) -> Range<usize> {
    memory.address() / MAPPING_BYTES..(memory.address() + memory.bytes()).div_ceil(MAPPING_BYTES)
}

pub(super) fn note_given_to_mpi(memory: &dyn Allocation) {
    SEEN_BY_MPI.with_borrow_mut(|seen| seen.extend(blocks(memory)));
}

/// At least `bytes` of the device's memory, for [`Peers`](super::Peers) to share.
pub fn allocate_for_peers(device: &dyn Device, bytes: usize) -> Result<Rc<dyn Allocation>> {
    if device.cores().is_some() {
        return device.allocate(bytes);
    }
    avoid_seen(|| device.allocate(bytes.max(1).next_multiple_of(MAPPING_BYTES)))
}

/// Holds on to each unsuitable allocation, so that the next gets other addresses. If the memory runs out first, the
/// last one has to do.
fn avoid_seen(allocate: impl Fn() -> Result<Rc<dyn Allocation>>) -> Result<Rc<dyn Allocation>> {
    let mut held = Vec::new();
    let mut memory = allocate()?;
    while SEEN_BY_MPI.with_borrow(|seen| seen.range(blocks(&*memory)).next().is_some()) {
        let Ok(next) = allocate() else { break };
        held.push(std::mem::replace(&mut memory, next));
    }
    Ok(memory)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    struct Block(usize);

    impl Allocation for Block {
        fn address(&self) -> usize {
            self.0 * MAPPING_BYTES
        }

        fn bytes(&self) -> usize {
            MAPPING_BYTES
        }
    }

    #[test]
    fn addresses_that_mpi_has_seen_are_passed_over_while_memory_lasts() {
        let block_within = |room: usize| {
            let next = Cell::new(0);
            let allocate = || {
                anyhow::ensure!(next.get() < room, "out of memory");
                Ok(Rc::new(Block(next.replace(next.get() + 1))) as _)
            };
            avoid_seen(allocate).unwrap().address() / MAPPING_BYTES
        };
        assert_eq!(block_within(9), 0);
        [0, 1, 3].into_iter().for_each(|block| note_given_to_mpi(&Block(block)));
        assert_eq!(block_within(9), 2);
        assert_eq!(block_within(2), 1);
    }
}
