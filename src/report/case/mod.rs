//! What a result measured, as a type for each benchmark.
//!
//! A [`Case`] is one benchmark with all its parameters filled in. Its type implements `Definition`, which gives its
//! name, its FLOP or bytes, how it is judged and its columns in the text tables. The compiler therefore refuses a
//! benchmark that cannot be named, judged or printed. In JSON, the fields of a case are the keys of `params`.

mod attention;
mod burn;
mod collective;
mod copy;
mod definition;
mod gemm;
mod layer;
mod memtest;
pub(crate) mod need;
mod p2p;
mod roofline;
pub(super) mod schema;
mod stream;

use std::any::Any;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use attention::AttentionCase;
pub use burn::BurnCase;
pub use collective::CollectiveCase;
pub use copy::CopyCase;
pub(crate) use definition::*;
pub use gemm::GemmCase;
pub use layer::LayerCase;
pub(crate) use layer::overlap_name;
pub use memtest::{MemoryFault, MemtestCase, TestedMemory};
pub use p2p::P2pCase;
pub use roofline::{LaunchCase, ProbeCase, RooflineCase};
pub use stream::StreamCase;

use crate::types::named_enum;

/// Makes each line a variant of both [`Case`] and [`BenchmarkName`].
macro_rules! cases {
    ($($(#[$meta:meta])* $name:ident($case:ty) = $word:literal,)+) => {
        named_enum! {
            /// A benchmark, named as its command.
            BenchmarkName { $($(#[$meta])* $name = $word,)+ }
        }

        /// A benchmark with its parameters.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(tag = "benchmark", content = "params")]
        #[non_exhaustive]
        pub enum Case {
            $(#[serde(rename = $word)] $name($case),)+
        }

        impl BenchmarkName {
            /// Every benchmark, in the order of the text tables.
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)+];
        }

        impl Case {
            pub fn benchmark(&self) -> BenchmarkName {
                match self {
                    $(Self::$name(_) => BenchmarkName::$name,)+
                }
            }

            pub(crate) fn definition(&self) -> &dyn Definition {
                match self {
                    $(Self::$name(case) => case,)+
                }
            }
        }
    };
}

// `#[value(skip)]` keeps a benchmark out of the suite, and out of `--only` and `--skip`.
cases! {
    Gemm(GemmCase) = "gemm",
    Stream(StreamCase) = "stream",
    Copy(CopyCase) = "copy",
    P2p(P2pCase) = "p2p",
    Collective(CollectiveCase) = "collective",
    Tp(LayerCase) = "tp",
    Scale(LayerCase) = "scale",
    Attention(AttentionCase) = "attention",
    #[value(skip)]
    Burn(BurnCase) = "burn",
    #[value(skip)]
    Memtest(MemtestCase) = "memtest",
    #[value(skip)]
    Roofline(RooflineCase) = "roofline",
}

impl Case {
    /// The parameters, if they are a `T`.
    pub(crate) fn of<T: Definition>(&self) -> Option<&T> {
        (self.definition() as &dyn Any).downcast_ref()
    }

    /// The parts of its name, which are joined with `/`.
    pub(crate) fn name_parts(&self, scope: Scope) -> Vec<String> {
        [words![self.benchmark(), scope.device], self.definition().name(scope)].concat()
    }

    /// Its array or message size, if its benchmark sweeps over those.
    pub(super) fn swept_bytes_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Stream(StreamCase { bytes, .. })
            | Self::Copy(CopyCase { bytes, .. })
            | Self::P2p(P2pCase { bytes, .. })
            | Self::Collective(CollectiveCase { bytes, .. }) => Some(bytes),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::report::{Report, Status, case::RooflineCase};

    /// A GPU's cases cannot be listed without one, so their names are pinned by reports that were made on one.
    #[test]
    fn saved_cases_have_the_names_and_rates_that_their_parameters_give() {
        let patterns =
            ["results/h200-*.json", "tests/fixtures/report-*.json", "tests/fixtures/released/[no]*.json"];
        let files = patterns.iter().flat_map(|pattern| glob::glob(pattern).unwrap());
        let mut compared = 0;
        for record in files.flat_map(|file| Report::load(&file.unwrap()).unwrap().results) {
            // The first release did not save the convolution's size as a parameter.
            let lacks_size =
                matches!(record.case.of(), Some(RooflineCase::Probe(probe)) if probe.size().is_none());
            if record.status == Status::Passed && !lacks_size {
                assert_eq!(record.case.name_parts(record.scope()).join("/"), record.name);
                let saved = record.metrics.flops_per_second.or(record.metrics.bytes_per_second);
                if let Some((work, saved)) = record.work().zip(saved) {
                    assert!(
                        (record.per_second(work.value()).unwrap() / saved - 1.0).abs() < 1e-9,
                        "{}",
                        record.name
                    );
                }
                compared += 1;
            }
        }
        assert!(compared > 30);
    }
}
