//! What a reader should know about an imported profile.

use std::rc::Rc;

use itertools::{Itertools, chain};

use super::{
    counter::Pipe,
    launch::{Uncounted, Work},
};
use crate::report::{Finding, Setup};

/// A message names a kernel by this many characters at most.
const LONGEST_NAME: usize = 60;

/// Collects the caveats of a profile's launches.
#[derive(Default)]
pub struct Caveats {
    is_estimated: bool,
    /// With the kernel of each.
    uncounted: Vec<(Uncounted, Rc<str>)>,
}

impl Caveats {
    pub fn add(&mut self, kernel: &Rc<str>, work: &Work) {
        self.is_estimated |= work.is_estimated;
        self.uncounted.extend(work.uncounted.iter().map(|&uncounted| (uncounted, Rc::clone(kernel))));
    }

    pub fn findings(&self, file: &str, flops_per_instruction: f64) -> Vec<Finding> {
        let estimate = Setup::EstimatedTensorWork { file: file.to_owned(), flops_per_instruction };
        chain(self.is_estimated.then_some(estimate), self.uncounted(file)).map(Finding::new).collect()
    }

    /// One for each kind of uncounted work, about the launch that has the most of it.
    fn uncounted(&self, file: &str) -> impl Iterator<Item = Setup> {
        let by_kind = self.uncounted.iter().into_group_map_by(|(uncounted, _)| describe(*uncounted));
        by_kind.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)).filter_map(|(work, launches)| {
            let busy = |uncounted: Uncounted| match uncounted {
                Uncounted::Pipe { busy_percent, .. } => busy_percent,
                _ => None,
            };
            let (worst, kernel) = launches
                .iter()
                .max_by_key(|(uncounted, _)| busy(*uncounted).map(|percent| percent as u32))?;
            Some(Setup::Uncounted {
                file: file.to_owned(),
                work,
                kernel: kernel.chars().take(LONGEST_NAME).collect(),
                busy_percent: busy(*worst),
                launches: launches.len(),
                is_countable: !matches!(worst, Uncounted::Pipe { pipe: Pipe::ScalarFp8, .. }),
            })
        })
    }
}

fn describe(uncounted: Uncounted) -> String {
    match uncounted {
        Uncounted::Pipe { pipe: Pipe::Tensor, .. } => "tensor work was seen but not counted".to_owned(),
        Uncounted::Pipe { pipe: Pipe::Scalar(precision), .. } => {
            format!("{precision} work was seen but not counted")
        }
        Uncounted::Pipe { pipe: Pipe::ScalarFp8, .. } => {
            "scalar fp8 work was seen but not counted".to_owned()
        }
        Uncounted::Instructions(precision) => {
            format!("any {precision} adds or multiplies beside the FMAs were not counted")
        }
        Uncounted::HalfLanes => "the second lane of any half2 instruction was not counted".to_owned(),
    }
}
