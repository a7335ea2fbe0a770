//! What stands in for `measure` in a build without the feature `run`.

use anyhow::Result;

use crate::error::{Exit, Usage};

pub const NEEDS_RUN: &str = "measuring needs a build with the feature `run`, and this one only reads files: build \
    tpbench again without --no-default-features, on a machine with MPI and hwloc";

pub fn refuse(error: Usage) -> Result<Exit> {
    Err(error.into())
}
