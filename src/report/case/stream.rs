//! A case of `stream`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::definition::{Amount, Cell, Definition, Figures, Headline, Judged, Scope, words};
use super::need::{self, Need, Resource};
use crate::{
    report::rank::DeviceInfo,
    types::{Concurrency, Dtype, Memory, StreamTest, format_bytes},
};

/// One STREAM kernel on arrays in one kind of memory.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct StreamCase {
    pub test: StreamTest,
    pub dtype: Dtype,
    /// The size of an array or a message, as really used.
    pub bytes: usize,
    pub memory: Memory,
    /// The CPU's threads, where `--threads` set them.
    pub threads: Option<usize>,
    #[serde(rename = "company")]
    pub concurrency: Concurrency,
}

impl Definition for StreamCase {
    fn name(&self, _: Scope) -> Vec<String> {
        let threads = self.threads.map(|threads| format!("threads{threads}"));
        words![self.test, self.dtype, self.bytes, self.memory, self.concurrency; threads]
    }

    fn summary(&self, _: Scope) -> Vec<String> {
        words![self.test, self.dtype, format_bytes(self.bytes)]
    }

    fn work(&self, _: Scope) -> Option<Amount> {
        Some(Amount::Bytes(self.test.arrays_moved() as f64 * self.bytes as f64))
    }

    fn peak(&self, device: &DeviceInfo) -> Option<f64> {
        device.peak_bytes_per_second.filter(|_| self.memory == Memory::Device)
    }

    fn needs(&self, scope: Scope) -> Vec<Need> {
        let bytes = self.work(scope).map_or(0.0, Amount::value);
        match self.memory {
            Memory::Device => need::streaming(bytes),
            Memory::Pinned => vec![Resource::HostLink { is_shared: true }.at(0.1, bytes), need::launches(2)],
            _ => Vec::new(),
        }
    }

    fn topic(&self) -> String {
        "STREAM".to_owned()
    }

    /// A given NUMA node is far from some ranks by design.
    fn judged(&self, _: Scope) -> Judged {
        if matches!(self.memory, Memory::Numa(_)) { Judged::FarMemory } else { Judged::Ranks }
    }

    fn headline(&self) -> Headline {
        Headline::main(self.test == StreamTest::Triad)
    }

    fn columns(&self, figures: &Figures) -> Vec<Cell> {
        vec![
            Cell::words("stream", self.test),
            Cell::words("on", format!("{} {}", figures.scope.device, self.memory)),
            Cell::figure("threads", self.threads),
            Cell::words("type", self.dtype),
            Cell::figure("array", Some(format_bytes(self.bytes))),
            figures.time("time"),
            figures.rate("rate"),
        ]
    }
}
