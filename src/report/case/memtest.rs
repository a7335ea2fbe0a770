//! A case of `memtest`, and what it finds on each rank.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::definition::{Amount, Cell, Definition, Figures, Headline, Judged, Scope, words};
use super::need::{self, Need, Resource};
use crate::{
    report::rank::DeviceInfo,
    types::{Memory, Pattern, format_bytes},
};

/// One pattern, written to one kind of memory and verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct MemtestCase {
    pub pattern: Pattern,
    pub memory: Memory,
    /// The least that any rank tests. The times of a rank that tests more are scaled to this size.
    pub bytes: usize,
}

/// What one rank's memory test found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TestedMemory {
    pub rank: usize,
    pub bytes: usize,
    /// The reads of a 64-bit word that gave a wrong value.
    pub wrong_words: u64,
    /// The first few of those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<MemoryFault>,
}

/// A wrong word. The strings are hexadecimal, since many readers of JSON lose the low bits of a 64-bit number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MemoryFault {
    /// The virtual address.
    pub address: String,
    /// Bytes from the start of the tested memory.
    pub offset: u64,
    pub expected: String,
    pub found: String,
    /// The bits that differ, counted from the lowest.
    pub bits: Vec<u32>,
}

impl Definition for MemtestCase {
    fn name(&self, _: Scope) -> Vec<String> {
        words![self.pattern, self.memory, self.bytes]
    }

    fn summary(&self, _: Scope) -> Vec<String> {
        words![self.pattern, format_bytes(self.bytes)]
    }

    /// Each word is written and read once, and once more for each inversion.
    fn work(&self, _: Scope) -> Option<Amount> {
        Some(Amount::Bytes(2.0 * (1 + self.pattern.inversions()) as f64 * self.bytes as f64))
    }

    fn peak(&self, device: &DeviceInfo) -> Option<f64> {
        device.peak_bytes_per_second.filter(|_| self.memory == Memory::Device)
    }

    fn needs(&self, scope: Scope) -> Vec<Need> {
        let bytes = self.work(scope).map_or(0.0, Amount::value);
        match self.memory {
            Memory::Device => vec![Resource::Memory.at(0.5, bytes), need::launches(64)],
            _ => Vec::new(),
        }
    }

    fn topic(&self) -> String {
        "the memory test".to_owned()
    }

    fn judged(&self, _: Scope) -> Judged {
        Judged::Ranks
    }

    fn headline(&self) -> Headline {
        Headline::main(self.pattern == Pattern::Random)
    }

    fn columns(&self, figures: &Figures) -> Vec<Cell> {
        vec![
            Cell::words("memtest", self.pattern),
            Cell::words("on", format!("{} {}", figures.scope.device, self.memory)),
            Cell::figure("size", Some(format_bytes(self.bytes))),
            figures.time("time"),
            figures.rate("rate"),
        ]
    }
}
