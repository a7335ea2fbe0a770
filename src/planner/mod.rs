//! Which layout should a model be trained in?
//!
//! `predict` simulates layers and collectives that were not run, on the rates in a report. `plan` ranks the layouts of
//! a whole training job on those simulations. Before either, `healthy` takes accused ranks out of the rates.

pub mod healthy;
pub mod plan;
pub mod predict;
