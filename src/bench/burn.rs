use super::{Benchmark, Cases, Session};
use anyhow::Result;
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {}
impl Benchmark for Options {
    fn cases(&self, _: &Session) -> Result<Cases> {
        Ok(Vec::new())
    }
}
