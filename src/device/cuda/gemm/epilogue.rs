//! A GEMM's activation or gradient as a pass of its own: `kernels/gemm/activation.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::{GemmSpec, Variant, signalled::SignalledLaunch, support::Pipeline};
use crate::{
    device::{
        Gemm, Launch, Matrix, Parts,
        cuda::{compiler::Source, context::Context, launch::KernelLaunch},
    },
    report::Resolved,
    types::Activation,
};

const THREADS: usize = 256;

/// An epilogue without its matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EpilogueKind {
    pub activation: Activation,
    pub gradient: bool,
}

impl EpilogueKind {
    pub fn of(gemm: &Gemm) -> Option<Self> {
        gemm.epilogue
            .as_ref()
            .map(|epilogue| Self { activation: epilogue.activation, gradient: epilogue.z.is_some() })
    }

    /// Sets the macros that say what a kernel does with C.
    pub fn define(epilogue: Option<Self>, source: Source) -> Source {
        source
            .with("GATED", epilogue.is_some_and(|epilogue| epilogue.activation == Activation::Swiglu))
            .with("ACTIVATE", epilogue.is_some_and(|epilogue| !epilogue.gradient))
            .with("GRADIENT", epilogue.is_some_and(|epilogue| epilogue.gradient))
    }
}

/// Z and the epilogue's target. C stands in for whichever the GEMM lacks.
pub fn matrices(gemm: &Gemm) -> [&Matrix; 2] {
    let Gemm { c, epilogue, .. } = gemm;
    epilogue.as_ref().map_or([c, c], |epilogue| [epilogue.z.as_ref().unwrap_or(c), &epilogue.target])
}

/// Where the largest magnitude of the epilogue's target goes.
pub fn maximum(gemm: &Gemm) -> Option<&Matrix> {
    gemm.scaling.as_ref()?.maximum.as_ref()
}

/// Any variant, followed by the pass.
pub struct Unfused {
    pub variant: Box<dyn Variant>,
    pub problem: GemmSpec,
    pub epilogue: EpilogueKind,
}

impl Unfused {
    fn source(&self) -> Source {
        EpilogueKind::define(Some(self.epilogue), self.problem.repacked().source("gemm/activation.cu"))
    }

    fn after(&self, context: &Rc<Context>, plain: Rc<dyn Launch>, gemm: &Gemm) -> Result<Rc<dyn Launch>> {
        let [z, target] = matrices(gemm);
        let vectors = z.rows() * (z.cols() * z.dtype().bytes()).div_ceil(16);
        let kernel = KernelLaunch::new(context, &self.source(), "activation", THREADS)?
            .blocks(vectors.div_ceil(THREADS))?;
        let kernel =
            kernel.with_pdl().matrix(z).matrix(&gemm.c).matrix(target).optional_pointer(maximum(gemm));
        let resolved = Resolved { fused_epilogue: Some(false), ..plain.resolved() };
        Ok(Rc::new(Pipeline { steps: vec![plain, Rc::new(kernel)], resolved }))
    }
}

impl Variant for Unfused {
    fn name(&self) -> String {
        self.variant.name()
    }

    fn sources(&self) -> Vec<Source> {
        [self.variant.sources(), vec![self.source()]].concat()
    }

    fn prepare(&self, context: &Rc<Context>, gemm: &Gemm) -> Result<Rc<dyn Launch>> {
        self.after(context, self.variant.prepare(context, gemm)?, gemm)
    }

    fn signalled(
        &self,
        context: &Rc<Context>,
        gemm: &Gemm,
        parts: &Parts,
    ) -> Result<Option<SignalledLaunch>> {
        let Some(SignalledLaunch { launch, flags }) = self.variant.signalled(context, gemm, parts)? else {
            return Ok(None);
        };
        Ok(Some(SignalledLaunch { launch: self.after(context, launch, gemm)?, flags }))
    }
}
