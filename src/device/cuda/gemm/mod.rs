//! The GEMM kernels of a GPU: which can run a GEMM, in which variants, and launching them.

mod cost;
mod cublas;
mod epilogue;
#[cfg(test)]
mod fit;
mod hopper;
mod signalled;
mod support;
mod tiled;

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use anyhow::{Context as _, Result};
pub use cublas::version as cublas_version;
use itertools::Itertools;

use self::{
    cost::{Ranked, TOO_SLOW},
    epilogue::Unfused,
    signalled::SignalledLaunch,
};
pub(super) use self::{
    epilogue::EpilogueKind,
    support::{Pipeline, scratch},
};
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

    /// Whether partial sums leave the tensor cores, to be added in fp32.
    fn promotes(self) -> bool {
        self.dtype == Dtype::Fp8 && !self.has_fast_accumulation()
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

/// One kernel's likeliest variants, likeliest first.
type Shortlist = Vec<Ranked<Box<dyn Variant>>>;

fn boxed(ranked: Vec<Ranked<impl Variant + 'static>>) -> Shortlist {
    let boxed = |Ranked { variant, clocks }| Ranked { variant: Box::new(variant) as _, clocks };
    ranked.into_iter().map(boxed).collect()
}

/// The variants that come near the best of all the lists, likeliest first.
///
/// The first list's first always stays, since that is the kernel that can be signalled.
fn merge(lists: Vec<Shortlist>) -> Variants {
    let all = lists.into_iter().flatten().collect_vec();
    let limit = TOO_SLOW * all.iter().map(|ranked| ranked.clocks).fold(f64::INFINITY, f64::min);
    (all.into_iter().enumerate())
        .filter_map(|(index, ranked)| (index == 0 || ranked.clocks < limit).then_some(ranked))
        .sorted_by(|a, b| a.clocks.total_cmp(&b.clocks))
        .map(|ranked| ranked.variant)
        .unique_by(|variant| variant.name())
        .collect()
}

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

/// The shortlists of the kernels that make up one of tpbench's own rungs, or `best`.
fn shortlists(spec: GpuSpec, kernel: Kernel, problem: GemmSpec) -> Result<Vec<Shortlist>> {
    let tiled = |kernel: Kernel| boxed(tiled::search::shortlist(spec, kernel, problem));
    let has_tma = spec.architecture().has_wgmma;
    Ok(match kernel {
        Kernel::Blas => skip!("blas is a CPU kernel: pass --device cpu, or use cublas on the GPU"),
        // `mma` needs no launch that transposes an operand, which can outweigh its slower instruction.
        Kernel::Best if has_tma && problem.dtype == Dtype::Tf32 && problem.layout != Layout::Nt => {
            hopper::shortlists(spec, problem, None).into_iter().chain([tiled(Kernel::Mma)]).collect()
        }
        Kernel::Best => shortlists(spec, top_rung(spec, problem.dtype)?, problem)?,
        Kernel::Wgmma => {
            hopper::require_wgmma(spec, problem.dtype)?;
            hopper::shortlists(spec, problem, None)
        }
        _ if problem.scaling.is_some() => {
            skip!("{kernel} cannot run a layer in fp8: use --kernel best or cublas")
        }
        Kernel::Mma if has_tma && problem.dtype == Dtype::Fp64 => {
            [tiled(kernel)].into_iter().chain(hopper::shortlists(spec, problem, None)).collect()
        }
        _ => vec![tiled(kernel)],
    })
}

/// The variants of one of tpbench's own kernels that are worth timing, likeliest first.
pub fn own_variants(spec: GpuSpec, kernel: Kernel, problem: GemmSpec) -> Result<Variants> {
    require_dtype(spec, problem.dtype)?;
    let variants = merge(shortlists(spec, kernel, problem)?);
    if variants.is_empty() {
        skip!("{kernel} has no {} kernel", problem.dtype);
    }
    Ok(variants)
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
    let fuses =
        matches!(kernel, Kernel::Best | Kernel::Wgmma) && hopper::require_wgmma(spec, problem.dtype).is_ok();
    let mut fused = if fuses { merge(hopper::shortlists(spec, problem, Some(epilogue))) } else { Vec::new() };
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
    padded: bool,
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
            padded: gemm.padded.is_some(),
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
