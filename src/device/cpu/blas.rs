//! The site's CBLAS, loaded at run time: the CPU's rival, as cuBLAS is the GPU's.
//!
//! It runs on threads of its own, as in a user's program. They inherit the rank's binding from the calling thread.

use std::{
    cell::Cell,
    env,
    error::Error,
    ffi::{CStr, c_char, c_int},
    sync::LazyLock,
};

use anyhow::Result;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{
    device::Gemm,
    error::skip,
    report::Resolved,
    types::{Dtype, Kernel, Shape},
};

/// Names the library to load in place of the usual ones.
const VARIABLE: &str = "TPBENCH_BLAS";
pub const FIX: &str =
    "load a module of OpenBLAS, NVPL, BLIS or MKL, or give a CBLAS library's path in TPBENCH_BLAS";
/// The first of these that loads is used. A plain `libblas.so.3` is not among them: it may be the slow reference.
const USUAL_FILES: [&str; 8] = [
    "libnvpl_blas_lp64_gomp.so.0",
    "libmkl_rt.so.3",
    "libmkl_rt.so.2",
    "libopenblas.so.0",
    "libblis-mt.so.5",
    "libblis-mt.so.4",
    "libblis.so.5",
    "libblis.so.4",
];

/// Defaults for the variables that a BLAS reads as it loads. Left alone, its idle threads spin for up to 0.2 s on the
/// cores that the next kernel needs. With these they sleep after about 1 ms, and so stay awake between calls in a row.
pub const ENVIRONMENT: [(&str, &str); 4] = [
    // The base-2 logarithm of a number of cycles.
    ("OPENBLAS_THREAD_TIMEOUT", "21"),
    ("GOMP_SPINCOUNT", "10000"),
    // Milliseconds, in Intel's and LLVM's OpenMP.
    ("KMP_BLOCKTIME", "1"),
    // OpenBLAS then starts no threads until a GEMM asks for them.
    ("OPENBLAS_NUM_THREADS", "1"),
];

/// The functions that set and get the number of threads. The last pair serves any other library that uses OpenMP.
const THREAD_FUNCTIONS: [[&str; 2]; 5] = [
    ["openblas_set_num_threads", "openblas_get_num_threads"],
    ["nvpl_blas_set_num_threads", "nvpl_blas_get_max_threads"],
    ["bli_thread_set_num_threads", "bli_thread_get_num_threads"],
    ["MKL_Set_Num_Threads", "MKL_Get_Max_Threads"],
    ["omp_set_num_threads", "omp_get_max_threads"],
];

const ROW_MAJOR: c_int = 101;
const NO_TRANSPOSE: c_int = 111;
const TRANSPOSE: c_int = 112;

/// A library has integers of 32 or 64 bits. On x86-64 and AArch64 Linux each argument has a register or a stack slot of
/// 64 bits to itself, so both kinds read a value below 2^31 rightly from this type.
type Int = i64;

#[rustfmt::skip]
type CblasGemm<T> =
    unsafe extern "C" fn(c_int, c_int, c_int, Int, Int, Int, T, *const T, Int, *const T, Int, T, *mut T, Int);

pub struct Blas {
    /// Its name and version, and the file that was asked for.
    pub description: String,
    sgemm: CblasGemm<f32>,
    dgemm: CblasGemm<f64>,
    set_threads: Option<unsafe extern "C" fn(Int)>,
    get_threads: Option<unsafe extern "C" fn() -> c_int>,
}

/// # Safety
/// `F` is the function's type.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Option<F> {
    // SAFETY: the caller answers for the type, and the library is never unloaded.
    unsafe { library.get(name) }.ok().map(|symbol| *symbol)
}

/// What the library says of itself. OpenBLAS also names the processor whose kernels it chose.
fn version(library: &Library) -> Option<String> {
    type GetText = unsafe extern "C" fn() -> *const c_char;
    // SAFETY: the signatures are those in the libraries' headers, and each text ends with a zero.
    unsafe {
        let text = |start: *const c_char| CStr::from_ptr(start).to_string_lossy().trim().to_owned();
        if let Some(get) = function::<GetText>(library, "openblas_get_config") {
            return Some(text(get()));
        }
        if let Some(get) = function::<GetText>(library, "bli_info_get_version_str") {
            return Some(format!("BLIS {}", text(get())));
        }
        if let Some(get) = function::<unsafe extern "C" fn() -> c_int>(library, "nvpl_blas_get_version") {
            let number = get();
            return Some(format!("NVPL BLAS {}.{}.{}", number / 10000, number / 100 % 100, number % 100));
        }
        let get = function::<unsafe extern "C" fn(*mut c_char, c_int)>(library, "MKL_Get_Version_String")?;
        let mut buffer = [0; 256];
        get(buffer.as_mut_ptr(), 255);
        Some(text(buffer.as_ptr()))
    }
}

impl Blas {
    /// Loads the library once, or says why it cannot.
    pub fn get() -> Result<&'static Self, String> {
        static LOADED: LazyLock<Result<Blas, String>> = LazyLock::new(|| match env::var_os(VARIABLE) {
            Some(file) if !file.is_empty() => Blas::open(&file.to_string_lossy())
                .map_err(|cause| format!("{VARIABLE} names no CBLAS that loads ({cause})")),
            _ => USUAL_FILES.iter().find_map(|file| Blas::open(file).ok()).ok_or("no BLAS was found".into()),
        });
        LOADED.as_ref().map_err(Clone::clone)
    }

    fn open(file: &str) -> Result<Self, String> {
        // SAFETY: a BLAS's initialisers are safe to run at any time.
        let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) }
            .map_err(|error| error.source().unwrap_or(&error).to_string())?;
        let library = Box::leak(Box::new(library));
        let lacks = |name: &str| format!("{file} has no {name}");
        let version = version(library).unwrap_or("CBLAS".to_owned());
        // SAFETY: the signatures are those in the libraries' headers, but for the width of `Int`.
        unsafe {
            let threads = THREAD_FUNCTIONS
                .iter()
                .find_map(|[set, get]| function(library, set).zip(function(library, get)));
            let (set_threads, get_threads) = threads.unzip();
            Ok(Self {
                description: format!("{version} ({file})"),
                sgemm: function(library, "cblas_sgemm").ok_or_else(|| lacks("cblas_sgemm"))?,
                dgemm: function(library, "cblas_dgemm").ok_or_else(|| lacks("cblas_dgemm"))?,
                set_threads,
                get_threads,
            })
        }
    }

    /// The library, or a `Skip` if there is none or the GEMM is too large for it.
    pub fn for_gemm(gemm: &Gemm) -> Result<&'static Self> {
        for matrix in [&gemm.a, &gemm.b, &gemm.c] {
            if c_int::try_from(matrix.rows().max(matrix.raw().pitch)).is_err() {
                skip!("blas takes only sides below 2^31");
            }
        }
        match Self::get() {
            Ok(blas) => Ok(blas),
            Err(cause) => skip!("{cause}: {FIX}"),
        }
    }

    /// OpenMP keeps a count for each calling thread. Setting it again would add to the time of a small GEMM.
    fn use_threads(&self, threads: usize) {
        thread_local!(static IN_USE: Cell<usize> = const { Cell::new(0) });
        let before = IN_USE.replace(threads);
        if let Some(set) = self.set_threads.filter(|_| before != threads) {
            // SAFETY: it takes any positive count.
            unsafe { set(threads as Int) };
        }
    }

    pub fn run(&self, threads: usize, gemm: &Gemm) {
        self.use_threads(threads);
        match gemm.dtype() {
            Dtype::Fp64 => multiply(self.dgemm, gemm),
            _ => multiply(self.sgemm, gemm),
        }
    }

    /// The threads are those that the library says it has, which can be fewer than it was offered.
    pub fn resolved(&self, threads: usize) -> Resolved {
        self.use_threads(threads);
        Resolved {
            kernel: Some(Kernel::Blas),
            library: Some(self.description.clone()),
            // SAFETY: the call has no preconditions.
            threads: self.get_threads.and_then(|get| unsafe { get() }.try_into().ok()),
            ..Resolved::default()
        }
    }
}

fn multiply<T: From<f32>>(cblas_gemm: CblasGemm<T>, gemm: &Gemm) {
    let Shape { m, n, k } = gemm.shape();
    let [a_k_major, b_k_major] = gemm.layout.k_major();
    let [a, b, c] = [&gemm.a, &gemm.b, &gemm.c].map(|matrix| matrix.raw());
    // SAFETY: `T` is the GEMM's type, and the sizes and pitches are those of its live views.
    unsafe {
        cblas_gemm(
            ROW_MAJOR,
            if a_k_major { NO_TRANSPOSE } else { TRANSPOSE },
            if b_k_major { TRANSPOSE } else { NO_TRANSPOSE },
            m as Int,
            n as Int,
            k as Int,
            T::from(1.0),
            a.address as *const T,
            a.pitch as Int,
            b.address as *const T,
            b.pitch as Int,
            T::from(0.0),
            c.address as *mut T,
            c.pitch as Int,
        );
    }
}
