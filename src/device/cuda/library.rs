//! Finding NVIDIA's libraries at run time, under whichever names they were installed.
//!
//! cudarc looks for a fixed list of names that lacks `libnccl.so.2` and CUDA 13's, and cannot look
//! inside pip's wheels, so the few entry points in use are bound here, with cudarc's types.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use itertools::iproduct;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::entry_points::damage;

/// Names extra folders to search first, separated by colons.
const SEARCH_PATH: &str = "TPBENCH_LIBRARY_PATH";

/// Declares a struct of C functions and a `get` that loads them once, or says why it cannot.
macro_rules! bind {
    ($(#[$meta:meta])* $vis:vis struct $name:ident from $load:expr;
     $(fn $function:ident($($argument:ty),*) -> $result:ty;)+) => {
        $(#[$meta])*
        #[allow(non_snake_case, reason = "the library's own names")]
        $vis struct $name {
            $($function: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl $name {
            $vis fn get() -> Result<&'static Self, String> {
                static LOADED: std::sync::LazyLock<Result<$name, String>> = std::sync::LazyLock::new(|| {
                    let library: &'static _ = Box::leak(Box::new($load?));
                    Ok($name {$(
                        // SAFETY: the signature is the one in the library's header.
                        $function: *unsafe { library.get(stringify!($function)) }.map_err(|_| {
                            format!("the library lacks {}: use a newer one", stringify!($function))
                        })?,
                    )+})
                });
                LOADED.as_ref().map_err(Clone::clone)
            }
        }
    };
}
pub(crate) use bind;

/// The major versions of CUDA's libraries that the driver can run, newest first.
pub fn cuda_majors() -> Vec<u32> {
    let newest = super::driver::version().map_or(13, |version| version / 1000);
    (12..=newest.max(12)).rev().collect()
}

fn matching(pattern: &Path) -> Vec<PathBuf> {
    glob::glob(&pattern.to_string_lossy()).map(|paths| paths.flatten().collect()).unwrap_or_default()
}

fn toolkit_folders() -> Vec<PathBuf> {
    let variables = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "NCCL_HOME", "NCCL_ROOT", "CONDA_PREFIX"];
    let roots = variables.iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits =
        roots.chain(["/usr/local/cuda".into()]).flat_map(|root| [root.join("lib64"), root.join("lib")]);
    // `scripts/setup` puts wheels in the checkout's `.cuda`, two folders above `target/release`.
    let checkout = env::current_exe().ok().and_then(|binary| Some(binary.ancestors().nth(3)?.join(".cuda")));
    toolkits.chain(checkout.iter().flat_map(|folder| wheels_under(folder))).collect()
}

/// The folders of NVIDIA's wheels in the Python on `PATH`.
fn wheel_folders() -> &'static [PathBuf] {
    static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
        let script = "import sys; print('\\n'.join(sys.path))";
        let paths = Command::new("python3").args(["-c", script]).output().map(|output| output.stdout);
        let paths = String::from_utf8_lossy(&paths.unwrap_or_default()).into_owned();
        paths.lines().filter(|path| !path.is_empty()).flat_map(|path| wheels_under(Path::new(path))).collect()
    });
    &FOLDERS
}

fn wheels_under(folder: &Path) -> Vec<PathBuf> {
    matching(&Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join("nvidia/*/lib"))
}

/// The first library that loads. What is wrong with any before it is added to `damaged`.
fn open_first(folders: &[PathBuf], names: &[String], damaged: &mut Vec<String>) -> Option<Library> {
    // SAFETY: NVIDIA's libraries have initialisers that are safe to run at any time.
    let open = |path: &Path| unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    for (name, folder) in iproduct!(names, folders) {
        match open(&folder.join(name)) {
            Ok(library) => {
                // NVRTC opens its built-ins by bare name, which fails outside the loader's own folders.
                if let Some(major) = name.strip_prefix("libnvrtc.so.").filter(|_| folder.is_dir()) {
                    for builtins in matching(&folder.join(format!("libnvrtc-builtins.so.{major}.*"))) {
                        std::mem::forget(open(&builtins));
                    }
                }
                return Some(library);
            }
            Err(error) => damaged.extend(damage(name, &error)),
        }
    }
    None
}

/// Opens `lib<stem>.so.<major>`. A plain `lib<stem>.so` is never used: it may be a stub, or of any version.
///
/// It looks in `TPBENCH_LIBRARY_PATH`, the loader's path, toolkits, and pip's wheels, in that order.
pub fn open(stem: &str, majors: &[u32]) -> Result<Library, String> {
    let names: Vec<String> = majors.iter().map(|major| format!("lib{stem}.so.{major}")).collect();
    let chosen = env::var_os(SEARCH_PATH).unwrap_or_default();
    let chosen: Vec<PathBuf> = env::split_paths(&chosen)
        .filter(|folder| folder.is_dir())
        .flat_map(|folder| wheels_under(&folder).into_iter().chain([folder]))
        .collect();
    let mut damaged = Vec::new();
    let mut open_in = |folders: &[PathBuf]| open_first(folders, &names, &mut damaged);
    let library = open_in(&chosen)
        .or_else(|| open_in(&[PathBuf::new()]))
        .or_else(|| open_in(&toolkit_folders()))
        .or_else(|| open_in(wheel_folders()));
    let absent =
        || format!("{} was not found: load its module, or put its folder in {SEARCH_PATH}", names[0]);
    library.ok_or_else(|| damaged.into_iter().next().unwrap_or_else(absent))
}
