//! Launching `kernels/gemm/naive.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::{Problem, Variant, Variants, support::Pipeline};
use crate::{
    device::{
        Gemm, Launch,
        cuda::{call::Call, compiler::Source, context::Context},
    },
    report::Resolved,
    terms::{Kernel, Shape},
};

const SIDE: usize = 32;

struct Naive(Problem);

pub fn variants(problem: Problem) -> Variants {
    vec![Box::new(Naive(problem))]
}

impl Variant for Naive {
    fn name(&self) -> String {
        Kernel::Naive.to_string()
    }

    fn sources(&self) -> Vec<Source> {
        vec![self.0.source("gemm/naive.cu")]
    }

    fn prepare(&self, context: &Rc<Context>, product: &Gemm) -> Result<Rc<dyn Launch>> {
        let Shape { m, n, .. } = self.0.shape;
        let call = Call::new(context, &self.sources()[0], "gemm_naive", SIDE * SIDE)?;
        let call = call.blocks(m.div_ceil(SIDE) * n.div_ceil(SIDE))?;
        let call = call.matrix(&product.a).matrix(&product.b).matrix(&product.c);
        let resolved = Resolved { kernel: Some(Kernel::Naive), ..call.resolved() };
        Ok(Rc::new(Pipeline { steps: vec![Rc::new(call)], resolved }))
    }
}
