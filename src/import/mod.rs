//! Readers for other tools' files.
//!
//! `ncu` turns Nsight Compute's profiles into the report's own types, so that `figures` and `render` treat them like
//! a run. `expected` reads a site's table of expected rates. Both files often pass through a spreadsheet, so both are
//! split into cells by `table`, and their numbers are read by `number`. `model` reads the shapes of a model
//! from its config.json.

pub mod expected;
pub mod model;
pub mod ncu;
mod number;
mod table;
