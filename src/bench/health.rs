//! The short tests of `tpbench health`. They are cases of the other benchmarks, so a site's `--expected` covers them.

use anyhow::Result;
use itertools::Itertools;

use super::{Experiments, copy, gemm, harness::Session, memtest, stream};

/// On GPUs the copies come last, since the state of the PCIe links is best read right after them.
pub fn experiments(session: &Session) -> Result<Experiments> {
    let last = if session.on_gpu() { copy::for_health(session) } else { memtest::for_health(session) };
    [gemm::for_health(session), stream::for_health(session), last].into_iter().flatten_ok().collect()
}
