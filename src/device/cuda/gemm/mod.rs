//! The GEMM kernels of a GPU: which can run a GEMM, in which variants, and launching them.

mod cublas;
mod epilogue;
mod hopper;
mod signalled;
mod support;
mod tiled;

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use anyhow::{Context as _, Result};
pub use cublas::version as cublas_version;

pub(super) use self::{
    epilogue::EpilogueKind,
    support::{Pipeline, scratch},
};
use self::{epilogue::Unfused, signalled::SignalledLaunch};
use super::{architecture::GpuSpec, compiler::Source, context::Context};
use crate::{
    device::{Gemm, Launch, Parts, SignalledGemm, ladder},
    error::skip,
    types::{Dtype, Kernel, Layout, Shape},
};

/// A GEMM without its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmSpec {
    pub dtype: Dtype,
    pub layout: Layout,
    pub shape: Shape,
    /// SMs to leave to communication and casts.
    pub reserved_sms: usize,
    pub scaling: Option<ScalingKind>,
}

/// What sets a GEMM on casts apart, without its matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScalingKind {
    pub a_dtype: Dtype,
    pub fast_accumulation: bool,
}

impl GemmSpec {
    /// A GEMM without scales, on all SMs.
    pub fn new(dtype: Dtype, layout: Layout, shape: Shape) -> Self {
        Self { dtype, layout, shape, reserved_sms: 0, scaling: None }
    }

    fn of(gemm: &Gemm) -> Self {
        let scaling = gemm.scaling.as_ref().map(|scaling| ScalingKind {
            a_dtype: gemm.a.dtype(),
            fast_accumulation: scaling.fast_accumulation,
        });
        Self {
            reserved_sms: gemm.reserved_sms,
            scaling,
            ..Self::new(gemm.dtype(), gemm.layout, gemm.shape())
        }
    }

    /// A kernel file with the macros that `common/gemm.cuh` asks for.
    fn source(self, file: &'static str) -> Source {
        let [a, b] = self.layout.k_major();
        let source = Source::new(file).with_dtype(self.dtype).with("A_K_MAJOR", a).with("B_K_MAJOR", b);
        source.with("SCALED", self.scaling.is_some())
    }

    fn has_fast_accumulation(self) -> bool {
        self.scaling.is_some_and(|scaling| scaling.fast_accumulation)
    }

    /// The SMs that the GEMM may use.
    fn sms(self, spec: GpuSpec) -> usize {
        spec.sms.saturating_sub(self.reserved_sms).max(2)
    }
}

/// One way to run one [`GemmSpec`].
pub trait Variant {
    /// Unique among the problem's variants.
    fn name(&self) -> String;

    /// What `prepare` will compile.
    fn sources(&self) -> Vec<Source>;

    fn prepare(&self, context: &Rc<Context>, gemm: &Gemm) -> Result<Rc<dyn Launch>>;

    /// The GEMM as one launch that follows `parts`, if this variant can run it so.
    fn signalled(
        &self,
        _context: &Rc<Context>,
        _product: &Gemm,
        _parts: &Parts,
    ) -> Result<Option<SignalledLaunch>> {
        Ok(None)
    }

    /// What `signalled` compiles beyond `sources`.
    #[cfg(test)]
    fn signalled_source(&self) -> Option<Source> {
        None
    }
}

pub type Variants = Vec<Box<dyn Variant>>;

/// Fails with a `Skip` for a type that the GPU does not have.
pub fn require_dtype(spec: GpuSpec, dtype: Dtype) -> Result<()> {
    if dtype.is_fp8() && !spec.architecture().has_fp8 {
        skip!("fp8 needs compute capability 8.9, and this GPU has {}", spec.capability);
    }
    Ok(())
}

/// The highest rung that a GPU has for a type.
fn top_rung(spec: GpuSpec, dtype: Dtype) -> Result<Kernel> {
    let is_there = |kernel: &Kernel| *kernel != Kernel::Wgmma || spec.architecture().has_wgmma;
    match ladder::rungs(dtype).into_iter().rfind(is_there) {
        Some(kernel) => Ok(kernel),
        None => skip!("tpbench has no {dtype} kernel for compute capability {}", spec.capability),
    }
}

/// The variants of one of tpbench's own kernels.
pub fn own_variants(spec: GpuSpec, kernel: Kernel, problem: GemmSpec) -> Result<Variants> {
    require_dtype(spec, problem.dtype)?;
    match kernel {
        Kernel::Blas => skip!("blas is a CPU kernel: pass --device cpu, or use cublas on the GPU"),
        Kernel::Best => own_variants(spec, top_rung(spec, problem.dtype)?, problem),
        Kernel::Wgmma => hopper::wgmma_variants(spec, problem, None),
        _ if problem.scaling.is_some() => {
            skip!("{kernel} cannot run a layer in fp8: use --kernel best or cublas")
        }
        Kernel::Mma => Ok(hopper::mma_variants(spec, problem)
            .into_iter()
            .chain(tiled::variants(spec, kernel, problem)?)
            .collect()),
        _ => tiled::variants(spec, kernel, problem),
    }
}

/// The variants for a GEMM with an epilogue: those of `wgmma` that fuse it, then `plain` ones with a pass.
pub fn with_epilogue(
    spec: GpuSpec,
    kernel: Kernel,
    problem: GemmSpec,
    epilogue: EpilogueKind,
    mut plain: Variants,
) -> Variants {
    const OF_EACH: usize = 4;
    let fuses = matches!(kernel, Kernel::Best | Kernel::Wgmma);
    let mut fused = fuses
        .then(|| hopper::wgmma_variants(spec, problem, Some(epilogue)).ok())
        .flatten()
        .unwrap_or_default();
    if !fused.is_empty() {
        fused.truncate(OF_EACH);
        plain.truncate(OF_EACH);
    }
    fused
        .into_iter()
        .chain(plain.into_iter().map(|variant| Box::new(Unfused { variant, problem, epilogue }) as _))
        .collect()
}

/// What decides a GEMM's variants.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    kernel: Kernel,
    problem: GemmSpec,
    epilogue: Option<EpilogueKind>,
    /// Of A, B and C.
    pitches: [usize; 3],
    alignments: [usize; 3],
}

/// Remembers each problem's variants, since every buffer set asks for them again.
pub struct Catalogue {
    context: Rc<Context>,
    cublas: cublas::Handle,
    known: RefCell<HashMap<Key, Rc<Variants>>>,
}

impl Catalogue {
    pub fn new(context: &Rc<Context>) -> Self {
        Self { context: Rc::clone(context), cublas: cublas::Handle::default(), known: RefCell::default() }
    }

    pub fn variants(&self, gemm: &Gemm) -> Result<Rc<Variants>> {
        let spec = self.context.spec;
        let problem = GemmSpec::of(gemm);
        let epilogue = EpilogueKind::of(gemm);
        let matrices = [&gemm.a, &gemm.b, &gemm.c];
        let key = Key {
            kernel: gemm.kernel,
            problem,
            epilogue,
            pitches: matrices.map(|matrix| matrix.raw().pitch),
            alignments: matrices.map(|matrix| matrix.alignment()),
        };
        if let Some(variants) = self.known.borrow().get(&key) {
            return Ok(Rc::clone(variants));
        }
        require_dtype(spec, problem.dtype)?;
        let plain = match gemm.kernel {
            Kernel::Cublas => self.cublas.variants(spec, gemm)?,
            kernel => own_variants(spec, kernel, problem)?,
        };
        let variants = Rc::new(match epilogue {
            Some(epilogue) => with_epilogue(spec, gemm.kernel, problem, epilogue, plain),
            None => plain,
        });
        self.known.borrow_mut().insert(key, Rc::clone(&variants));
        Ok(variants)
    }

    pub fn prepare(&self, gemm: &Gemm) -> Result<Rc<dyn Launch>> {
        let variants = self.variants(gemm)?;
        variants.get(gemm.variant).context("no such GEMM variant")?.prepare(&self.context, gemm)
    }

    pub fn signalled(&self, gemm: &Gemm, parts: &Parts) -> Result<Option<Rc<dyn SignalledGemm>>> {
        // A count covers C alone.
        if parts.awaited && gemm.epilogue.is_some() {
            return Ok(None);
        }
        let variants = self.variants(gemm)?;
        let mut launches = variants
            .get(gemm.variant)
            .into_iter()
            .chain(&*variants)
            .map(|variant| variant.signalled(&self.context, gemm, parts));
        Ok(launches.find_map(Result::transpose).transpose()?.map(|signalled| Rc::new(signalled) as _))
    }
}
