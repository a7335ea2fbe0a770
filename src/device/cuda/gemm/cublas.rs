//! The baseline: cuBLASLt, with each of its heuristic's candidates as a variant to be timed.

use std::{
    cell::OnceCell,
    ffi::{c_int, c_void},
    mem, ptr,
    rc::Rc,
};

use anyhow::{Result, ensure};
use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulHeuristicResult_t as Candidate,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtReductionScheme_t as Reduction,
    cudaDataType_t as DataType,
};

use super::{
    GemmSpec, Variant, Variants,
    support::{Pipeline, repack, scratch},
};
use crate::{
    device::{
        Gemm, Launch, Matrix, Queue, Raw,
        cuda::{architecture::GpuSpec, compiler::Source, context::Context, library, library::bind},
    },
    error::{Skip, skip},
    reference::Scaling,
    report::Resolved,
    types::{Dtype, Kernel},
};

type Opaque = *mut c_void;

/// More than the heuristic has been seen to return.
const MOST_CANDIDATES: usize = 32;
const NOT_SUPPORTED: c_int = 15;

bind! {
    struct Lt from library::open("cublasLt", &library::cuda_majors());
    fn cublasLtGetVersion() -> usize;
    fn cublasLtCreate(*mut Opaque) -> c_int;
    fn cublasLtMatmulDescCreate(*mut Opaque, Compute, DataType) -> c_int;
    fn cublasLtMatmulDescSetAttribute(Opaque, Setting, *const c_void, usize) -> c_int;
    fn cublasLtMatmulDescDestroy(Opaque) -> c_int;
    fn cublasLtMatrixLayoutCreate(*mut Opaque, DataType, u64, u64, i64) -> c_int;
    fn cublasLtMatrixLayoutDestroy(Opaque) -> c_int;
    fn cublasLtMatmulPreferenceCreate(*mut Opaque) -> c_int;
    fn cublasLtMatmulPreferenceSetAttribute(Opaque, Preference, *const c_void, usize) -> c_int;
    fn cublasLtMatmulPreferenceDestroy(Opaque) -> c_int;
    fn cublasLtMatmulAlgoGetHeuristic(Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, c_int, *mut Candidate, *mut c_int) -> c_int;
    fn cublasLtMatmul(Opaque, Opaque, *const c_void, usize, Opaque, usize, Opaque, *const c_void, usize, Opaque, usize, Opaque, *const Algorithm, usize, usize, Opaque) -> c_int;
}

fn checked(what: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, "cuBLASLt could not {what} (status {status})");
    Ok(())
}

pub fn version() -> Option<String> {
    // SAFETY: the function takes nothing.
    let version = unsafe { (Lt::get().ok()?.cublasLtGetVersion)() };
    Some(format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100))
}

/// A cuBLASLt object, destroyed on drop.
struct Owned(Opaque, unsafe extern "C" fn(Opaque) -> c_int);

impl Owned {
    fn new(
        create: impl FnOnce(*mut Opaque) -> c_int,
        destroy: unsafe extern "C" fn(Opaque) -> c_int,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        checked("describe a GEMM", create(&mut object))?;
        Ok(Self(object, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and this is its type's destructor.
        unsafe { (self.1)(self.0) };
    }
}

fn data_type(dtype: Dtype) -> DataType {
    match dtype {
        Dtype::Fp64 => DataType::CUDA_R_64F,
        Dtype::Fp32 | Dtype::Tf32 => DataType::CUDA_R_32F,
        Dtype::Fp16 => DataType::CUDA_R_16F,
        Dtype::Bf16 => DataType::CUDA_R_16BF,
        Dtype::Fp8 => DataType::CUDA_R_8F_E4M3,
        Dtype::E5m2 => DataType::CUDA_R_8F_E5M2,
    }
}

fn set<T: Copy>(lt: &Lt, operation: &Owned, setting: Setting, value: T) -> Result<()> {
    // SAFETY: the pointer and the size are the value's, and the library refuses a size that is not the setting's.
    let status = unsafe {
        (lt.cublasLtMatmulDescSetAttribute)(operation.0, setting, (&raw const value).cast(), size_of::<T>())
    };
    checked("take a setting", status)
}

/// One GEMM as cuBLASLt sees it. It is column-major, so it is asked for Cᵀ = Bᵀ Aᵀ.
struct Description {
    lt: &'static Lt,
    handle: Opaque,
    problem: GemmSpec,
    operation: Owned,
    a: Owned,
    b: Owned,
    c: Owned,
    workspace_bytes: usize,
}

/// The scratch for K-major copies of the operands: cuBLASLt has fp8 in no other layout.
fn repack_scratch(problem: GemmSpec) -> [([usize; 2], Dtype); 2] {
    problem.repack_scratch(problem.to_repack([problem.dtype == Dtype::Fp8; 2]))
}

impl Description {
    fn new(lt: &'static Lt, handle: Opaque, spec: GpuSpec, gemm: &Gemm) -> Result<Self> {
        let problem = GemmSpec::of(gemm);
        let dtype = problem.dtype;
        let compute = match dtype {
            Dtype::Fp64 => Compute::CUBLAS_COMPUTE_64F,
            Dtype::Tf32 => Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => Compute::CUBLAS_COMPUTE_32F,
        };
        // SAFETY: `Owned::new` passes a pointer to a live handle.
        let create = |object| unsafe {
            (lt.cublasLtMatmulDescCreate)(object, compute, data_type(dtype.accumulator()))
        };
        let operation = Owned::new(create, lt.cublasLtMatmulDescDestroy)?;
        let [a_k_major, b_k_major] = problem.layout.k_major().map(|k_major| k_major || dtype == Dtype::Fp8);
        let sms = if problem.reserved_sms > 0 { problem.sms(spec) as i32 } else { 0 };
        for (setting, value) in [
            (Setting::CUBLASLT_MATMUL_DESC_TRANSA, b_k_major.into()),
            (Setting::CUBLASLT_MATMUL_DESC_TRANSB, (!a_k_major).into()),
            (Setting::CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, sms),
        ] {
            // 1 means transposed, and a target of 0 the whole GPU.
            set::<i32>(lt, &operation, setting, value)?;
        }
        if problem.has_fast_accumulation() {
            set(lt, &operation, Setting::CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1_i8)?;
        }
        let layout = |matrix: &Matrix, repacked: [usize; 2]| {
            let Raw { rows, cols, pitch, .. } = match repacked {
                [0, _] => matrix.raw(),
                [rows, cols] => {
                    Raw { rows, cols, pitch: Matrix::footprint([1, cols], dtype) / dtype.bytes(), address: 0 }
                }
            };
            let dtype = data_type(matrix.dtype());
            // SAFETY: `Owned::new` passes a pointer to a live handle.
            let create = |object| unsafe {
                (lt.cublasLtMatrixLayoutCreate)(object, dtype, cols as u64, rows as u64, pitch as i64)
            };
            Owned::new(create, lt.cublasLtMatrixLayoutDestroy)
        };
        let [(for_a, _), (for_b, _)] = repack_scratch(problem);
        let a = layout(&gemm.a, for_a)?;
        let b = layout(&gemm.b, for_b)?;
        let c = layout(&gemm.c, [0, 0])?;
        let workspace_bytes = spec.architecture().cublas_workspace_bytes;
        Ok(Self { lt, handle, problem, operation, a, b, c, workspace_bytes })
    }

    fn candidates(&self, gemm: &Gemm) -> Result<Vec<Algorithm>> {
        let lt = self.lt;
        // SAFETY: `Owned::new` passes a pointer to a live handle.
        let create = |object| unsafe { (lt.cublasLtMatmulPreferenceCreate)(object) };
        let preference = Owned::new(create, lt.cublasLtMatmulPreferenceDestroy)?;
        let prefer = |what: Preference, value: &[u8]| {
            // SAFETY: the pointer and length are the slice's.
            let status = unsafe {
                (lt.cublasLtMatmulPreferenceSetAttribute)(
                    preference.0,
                    what,
                    value.as_ptr().cast(),
                    value.len(),
                )
            };
            checked("take a preference", status)
        };
        prefer(
            Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            &(self.workspace_bytes as u64).to_ne_bytes(),
        )?;
        if gemm.c.dtype().bytes() < gemm.dtype().accumulator().bytes() {
            // Splits added up in 16 bits would not be the same arithmetic as tpbench's.
            let scheme = Reduction::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
            prefer(Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &scheme.to_ne_bytes())?;
        }
        for (what, matrix) in [
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &gemm.b),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &gemm.a),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &gemm.c),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &gemm.c),
        ] {
            prefer(what, &(matrix.alignment() as u32).to_ne_bytes())?;
        }
        // SAFETY: a candidate is plain data, of which all zeros is a valid value.
        let mut found = [unsafe { mem::zeroed::<Candidate>() }; MOST_CANDIDATES];
        let mut count = 0;
        let operation = self.operation.0;
        let a = self.a.0;
        let b = self.b.0;
        let c = self.c.0;
        // SAFETY: the objects are live, and `found` has room for as many as are asked for.
        let status = unsafe {
            let most = MOST_CANDIDATES as c_int;
            (lt.cublasLtMatmulAlgoGetHeuristic)(
                self.handle,
                operation,
                b,
                a,
                c,
                c,
                preference.0,
                most,
                found.as_mut_ptr(),
                &mut count,
            )
        };
        if status == NOT_SUPPORTED || (status == 0 && count == 0) {
            skip!("cuBLASLt has no kernel for this shape in {}", self.problem.dtype);
        }
        checked("list its kernels", status)?;
        Ok(found[..count as usize].iter().map(|candidate| candidate.algo).collect())
    }

    /// GEMMs of one shape share a description, so each sets its scales just before it starts.
    fn scale_by(&self, Scaling { inverse_scales: [a, b], .. }: &Scaling<Matrix>) -> Result<()> {
        set(self.lt, &self.operation, Setting::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b.raw().address)?;
        set(self.lt, &self.operation, Setting::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a.raw().address)
    }

    fn multiply(&self, algorithm: &Algorithm, matrices: &[Matrix; 4], stream: Opaque) -> Result<()> {
        let [a, b, c, workspace] = matrices.each_ref().map(|matrix| matrix.raw().address);
        let (one, zero): (*const c_void, *const c_void) = match self.problem.dtype {
            Dtype::Fp64 => (ptr::from_ref(&1_f64).cast(), ptr::from_ref(&0_f64).cast()),
            _ => (ptr::from_ref(&1_f32).cast(), ptr::from_ref(&0_f32).cast()),
        };
        // SAFETY: the layouts describe these matrices, which the caller keeps alive, and the scalars are static.
        let status = unsafe {
            (self.lt.cublasLtMatmul)(
                self.handle,
                self.operation.0,
                one,
                b,
                self.b.0,
                a,
                self.a.0,
                zero,
                c,
                self.c.0,
                c,
                self.c.0,
                algorithm,
                workspace,
                self.workspace_bytes,
                stream,
            )
        };
        checked("multiply", status)
    }
}

struct LtVariant {
    description: Rc<Description>,
    algorithm: Algorithm,
    /// Whether it multiplies the padded matrices.
    padded: bool,
}

impl Variant for LtVariant {
    fn name(&self) -> String {
        let words: Vec<String> = self.algorithm.data.iter().map(|word| format!("{word:x}")).collect();
        format!("cublas-{}{}", words.join("."), if self.padded { "-padded" } else { "" })
    }

    fn sources(&self) -> Vec<Source> {
        Vec::new()
    }

    fn prepare(&self, context: &Rc<Context>, gemm: &Gemm) -> Result<Rc<dyn Launch>> {
        let padded = gemm.on_padded().filter(|_| self.padded);
        let gemm = padded.as_ref().unwrap_or(gemm);
        let description = Rc::clone(&self.description);
        let algorithm = self.algorithm;
        let problem = description.problem;
        let [for_a, for_b] = repack_scratch(problem);
        let [workspace, for_a, for_b] = scratch(
            context,
            [([1, description.workspace_bytes / size_of::<f32>()], Dtype::Fp32), for_a, for_b],
        )?;
        let mut steps = Vec::new();
        let [a, b] = repack(context, gemm, [for_a, for_b], &mut steps)?;
        let matrices = [a, b, gemm.c.clone(), workspace];
        let context = Rc::clone(context);
        let scaling = gemm.scaling.clone();
        steps.push(Rc::new(move |queue: Queue| {
            if let Some(scaling) = &scaling {
                description.scale_by(scaling)?;
            }
            description.multiply(&algorithm, &matrices, context.stream(queue).cast())
        }));
        Ok(Rc::new(Pipeline {
            steps,
            resolved: Resolved {
                kernel: Some(Kernel::Cublas),
                padded_to: padded.as_ref().map(Gemm::shape),
                ..Resolved::default()
            },
        }))
    }
}

/// The library's handle, made on first use and kept for the life of the process.
#[derive(Default)]
pub struct Handle(OnceCell<Opaque>);

impl Handle {
    /// The library is several times slower on a side that is not a whole number of vectors, so a user who cared would
    /// pad it. The variants are those of both problems.
    pub fn variants(&self, spec: GpuSpec, gemm: &Gemm) -> Result<Variants> {
        let exact = self.candidates(spec, gemm, false);
        let Some(padded) = gemm.on_padded() else { return exact };
        let mut variants = self.candidates(spec, &padded, true)?;
        match exact {
            Ok(exact) => variants.extend(exact),
            Err(error) if error.is::<Skip>() => {}
            Err(error) => return Err(error),
        }
        Ok(variants)
    }

    fn candidates(&self, spec: GpuSpec, gemm: &Gemm, padded: bool) -> Result<Variants> {
        let lt = Lt::get().map_err(Skip)?;
        let mut handle = self.0.get().copied().unwrap_or(ptr::null_mut());
        if handle.is_null() {
            // SAFETY: the pointer is to a live handle.
            checked("start", unsafe { (lt.cublasLtCreate)(&mut handle) })?;
        }
        let description = Rc::new(Description::new(lt, *self.0.get_or_init(|| handle), spec, gemm)?);
        let choice = |algorithm| {
            Box::new(LtVariant { description: Rc::clone(&description), algorithm, padded })
                as Box<dyn Variant>
        };
        Ok(description.candidates(gemm)?.into_iter().map(choice).collect())
    }
}
