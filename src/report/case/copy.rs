//! A case of `copy`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::definition::{Amount, Cell, Definition, Figures, Headline, HeadlineKind, Judged, Scope, words};
use super::need::{self, Need, Resource};
use crate::types::{Concurrency, CopyTest, Engine, format_bytes};

/// One copy between host and GPU, between two GPUs, or inside one memory.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct CopyCase {
    pub test: CopyTest,
    pub engine: Engine,
    #[serde(rename = "company")]
    pub concurrency: Concurrency,
    /// The target's local rank minus the source's, modulo the node's ranks.
    pub peer: Option<usize>,
    pub bytes: usize,
}

impl CopyCase {
    /// As in `GPU n to n+1`.
    fn route(&self) -> String {
        self.peer.map_or_else(|| self.test.in_words().to_owned(), |distance| format!("GPU n to n+{distance}"))
    }
}

impl Definition for CopyCase {
    fn name(&self, _: Scope) -> Vec<String> {
        let peer = self.peer.map(|distance| format!("+{distance}")).unwrap_or_default();
        words![format!("{}{peer}", self.test), self.engine, self.concurrency, self.bytes]
    }

    fn summary(&self, _: Scope) -> Vec<String> {
        words![self.test.in_words(), format_bytes(self.bytes)]
    }

    fn legend(&self, scope: Scope) -> Option<Vec<String>> {
        Some(words![self.route(), self.engine.in_words(scope.device), self.concurrency])
    }

    fn work(&self, _: Scope) -> Option<Amount> {
        let directions = if self.test == CopyTest::BothWays { 2.0 } else { 1.0 };
        Some(Amount::Bytes(directions * self.bytes as f64))
    }

    fn needs(&self, _: Scope) -> Vec<Need> {
        let bytes = self.bytes as f64;
        let host_link = Resource::HostLink { is_shared: self.concurrency == Concurrency::Together };
        let of_engine = if self.engine == Engine::Kernel { 0.5 } else { 1.0 };
        let need = match self.test {
            CopyTest::HostToDevice | CopyTest::DeviceToHost => host_link.at(0.33 * of_engine, bytes),
            CopyTest::BothWays => host_link.at(0.2 * of_engine, bytes),
            CopyTest::DeviceToDevice => Resource::PeerLink.at(0.5 * of_engine, bytes),
            CopyTest::Local => Resource::Memory.at(0.4, 2.0 * bytes),
        };
        vec![need, need::launches(2)]
    }

    fn topic(&self) -> String {
        if self.test == CopyTest::BothWays {
            "two-way copies".to_owned()
        } else {
            format!("{} copies", self.test)
        }
    }

    /// A copy into a peer depends on two GPUs and their link.
    fn judged(&self, _: Scope) -> Judged {
        self.peer.map_or(Judged::Ranks, |distance| Judged::PeerCopies { distance })
    }

    fn headline(&self) -> Headline {
        let kind =
            if self.test == CopyTest::DeviceToDevice { HeadlineKind::PeerCopy } else { HeadlineKind::Main };
        Headline { kind, customary: self.test == CopyTest::HostToDevice }
    }

    fn columns(&self, figures: &Figures) -> Vec<Cell> {
        vec![
            Cell::words("copy", self.route()),
            Cell::words("by", self.engine.in_words(figures.scope.device)),
            Cell::words("ranks", self.concurrency),
            Cell::figure("size", Some(format_bytes(self.bytes))),
            figures.time("time"),
            figures.rate("rate"),
        ]
    }
}
