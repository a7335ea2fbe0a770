//! The embedded kernels, compiled to cubins by NVRTC. This needs no GPU.

use std::{
    ffi::{CStr, CString, c_char, c_int},
    ptr,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Context, Error, Result, ensure};
use cudarc::nvrtc::sys::nvrtcProgram;
use include_dir::{Dir, File, include_dir};

use super::{
    architecture::Capability,
    library::{self, bind},
};
use crate::{
    device::cache::{Entry, fingerprint},
    types::Dtype,
};

static KERNELS: Dir = include_dir!("$CARGO_MANIFEST_DIR/kernels");

static COMPILATIONS: AtomicUsize = AtomicUsize::new(0);

/// Whether any thread is compiling a kernel that was not in the cache.
pub fn is_compiling() -> bool {
    COMPILATIONS.load(Ordering::Relaxed) > 0
}

bind! {
    struct Nvrtc from library::open("nvrtc", &library::cuda_majors());
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> c_int;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> c_int;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> c_int;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> c_int;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> c_int;
}

/// A file under `kernels/` with its macros set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub file: &'static str,
    defines: Vec<(&'static str, String)>,
}

/// A compiled source.
pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, and each kernel's registers and spills.
    pub log: String,
}

impl Source {
    pub fn new(file: &'static str) -> Self {
        Self { file, defines: Vec::new() }
    }

    pub fn with(self, name: &'static str, value: impl Into<usize>) -> Self {
        self.with_word(name, value.into())
    }

    /// Sets a macro to the name of one of the kernel's own constants.
    pub fn with_word(mut self, name: &'static str, word: impl ToString) -> Self {
        self.defines.push((name, word.to_string()));
        self
    }

    pub fn with_dtype(self, dtype: Dtype) -> Self {
        self.with_word("DTYPE", dtype.to_string().to_uppercase())
    }

    fn options(&self, capability: Capability) -> Vec<String> {
        let fixed = ["--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"];
        // With line information, NVRTC 12.0 crashes on `stream.cu` for sm_90a.
        let lines = version().is_ok_and(|version| version != "12.0").then_some("--generate-line-info");
        let defines = self.defines.iter().map(|(name, value)| format!("-D{name}={value}"));
        let target = format!("--gpu-architecture={}", capability.target());
        fixed.into_iter().chain(lines).map(String::from).chain([target]).chain(defines).collect()
    }

    /// The cubin and the log, from the disk cache if they are there.
    pub fn compile(&self, capability: Capability) -> Result<Compiled> {
        let text = KERNELS.get_file(self.file).context("no such kernel")?.contents();
        let sources = fingerprint(headers().iter().map(|header| header.contents()).chain([text]));
        let mut key = self.options(capability);
        key.extend([self.file.to_owned(), sources, version()?]);
        let entry = Entry::new("kernels", &key);
        if let Some(bytes) = entry.read() {
            let log = CStr::from_bytes_until_nul(&bytes)?.to_str()?;
            return Ok(Compiled { cubin: bytes[log.len() + 1..].to_vec(), log: log.to_owned() });
        }
        COMPILATIONS.fetch_add(1, Ordering::Relaxed);
        let compiled = self.run_nvrtc(text, capability);
        COMPILATIONS.fetch_sub(1, Ordering::Relaxed);
        let compiled = compiled?;
        tracing::trace!("compiled {self:?}: {}", compiled.log);
        entry.write(&[compiled.log.as_bytes(), b"\0", &compiled.cubin].concat());
        Ok(compiled)
    }

    fn run_nvrtc(&self, text: &[u8], capability: Capability) -> Result<Compiled> {
        let nvrtc = Nvrtc::get().map_err(Error::msg)?;
        let text = CString::new(text)?;
        let name = CString::new(self.file)?;
        let headers = headers();
        let contents = CStrings::new(headers.iter().map(|header| header.contents()))?;
        let names = CStrings::new(headers.iter().map(|header| header.path().as_os_str().as_encoded_bytes()))?;
        let options = CStrings::new(self.options(capability))?;
        let mut program: nvrtcProgram = ptr::null_mut();
        // SAFETY: the strings outlive the calls, the counts match the lists, each output buffer has
        // the size that NVRTC asked for, and the program is destroyed after its last use.
        let (status, log, cubin) = unsafe {
            let count = names.count();
            let contents = contents.pointers.as_ptr();
            let names = names.pointers.as_ptr();
            let created = (nvrtc.nvrtcCreateProgram)(
                &mut program,
                text.as_ptr(),
                name.as_ptr(),
                count,
                contents,
                names,
            );
            ensure!(created == 0, "NVRTC cannot start (error {created})");
            let status = (nvrtc.nvrtcCompileProgram)(program, options.count(), options.pointers.as_ptr());
            let mut log_size = 0;
            let mut cubin_size = 0;
            (nvrtc.nvrtcGetProgramLogSize)(program, &mut log_size);
            (nvrtc.nvrtcGetCUBINSize)(program, &mut cubin_size);
            let mut log = vec![0_u8; log_size + 1];
            let mut cubin = vec![0_u8; cubin_size];
            (nvrtc.nvrtcGetProgramLog)(program, log.as_mut_ptr().cast());
            if cubin_size > 0 {
                (nvrtc.nvrtcGetCUBIN)(program, cubin.as_mut_ptr().cast());
            }
            (nvrtc.nvrtcDestroyProgram)(&mut program);
            (status, log, cubin)
        };
        let log = CStr::from_bytes_until_nul(&log)?.to_string_lossy().into_owned();
        ensure!(
            status == 0,
            "NVRTC {} cannot compile {self:?} for {}:\n{log}",
            version()?,
            capability.target()
        );
        Ok(Compiled { cubin, log })
    }
}

/// A list of C strings as C takes it.
struct CStrings {
    _owners: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn new<T: Into<Vec<u8>>>(texts: impl IntoIterator<Item = T>) -> Result<Self> {
        let owners = texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }
}

/// Every embedded file.
pub fn files() -> Vec<&'static File<'static>> {
    fn under(folder: &'static Dir) -> Vec<&'static File<'static>> {
        folder.files().chain(folder.dirs().flat_map(under)).collect()
    }
    under(&KERNELS)
}

/// The files that a kernel can include.
fn headers() -> Vec<&'static File<'static>> {
    files().into_iter().filter(|file| file.path().extension() == Some("cuh".as_ref())).collect()
}

/// Changes whenever a kernel does.
pub fn kernels_fingerprint() -> &'static str {
    static FINGERPRINT: LazyLock<String> =
        LazyLock::new(|| fingerprint(files().iter().map(|file| file.contents())));
    &FINGERPRINT
}

/// NVRTC's version, or why it cannot be loaded.
pub fn version() -> Result<String> {
    let nvrtc = Nvrtc::get().map_err(Error::msg)?;
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: both pointers are to live integers.
    unsafe { (nvrtc.nvrtcVersion)(&mut major, &mut minor) };
    Ok(format!("{major}.{minor}"))
}
