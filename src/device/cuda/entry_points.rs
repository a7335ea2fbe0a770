//! Calling the CUDA driver in `libcuda.so.1`.
//!
//! cudarc would load `libcuda.so` first, and in a toolkit's `stubs` folder that is a stub, which then stands in for the
//! driver in cuBLAS, NCCL and MPI too. So only cudarc's types and prototypes are used, and never its loader.

use std::{
    error::Error,
    mem,
    sync::{LazyLock, OnceLock},
};

use cudarc::driver::sys::CUresult;
use libloading::Library;

pub const NAME: &str = "libcuda.so.1";

static DRIVER: LazyLock<Result<Library, libloading::Error>> = LazyLock::new(|| {
    // SAFETY: loading the driver's library runs nothing but its initialisers.
    unsafe { Library::new(NAME) }
});

/// Why the driver's library could not be loaded.
pub fn load_error() -> Option<&'static libloading::Error> {
    DRIVER.as_ref().err()
}

/// The loader's reason, if a library is there and does not load.
pub fn damage(name: &str, error: &libloading::Error) -> Option<String> {
    let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    let is_absent = reason.contains(&format!("{name}: cannot open shared object file"));
    (!is_absent).then(|| format!("{name} does not load ({reason}): install it again"))
}

/// The type of one of cudarc's wrappers, with that of the C function behind it.
pub trait Prototype {
    type Function: Copy;
}

macro_rules! prototypes {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first, $($rest),*)?> Prototype for unsafe fn($($first, $($rest),*)?) -> CUresult {
            type Function = unsafe extern "C" fn($($first, $($rest),*)?) -> CUresult;
        }
        $(prototypes!($($rest)*);)?
    };
}
prototypes!(A B C D E F G H I J K L);

/// The driver's function `name`, which has the prototype of `_wrapper`. `address` remembers the look-up.
pub fn find<P: Prototype>(_wrapper: P, name: &str, address: &OnceLock<Option<usize>>) -> Option<P::Function> {
    // SAFETY: the symbol is only read as an address.
    let look_up = || Some(*unsafe { DRIVER.as_ref().ok()?.get::<usize>(name) }.ok()?);
    // SAFETY: the address is a function's, whose prototype cudarc took from `cuda.h`.
    address.get_or_init(look_up).map(|address| unsafe { mem::transmute_copy(&address) })
}

/// Calls a driver function and gives its status, which is `CUDA_ERROR_NOT_FOUND` if there is no such function.
macro_rules! cu_status {
    (@inferred $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::device::cuda::entry_points as here;
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let wrapper: unsafe fn($(here::cu_status!(@inferred $argument)),*) -> _ = cudarc::driver::sys::$function;
        match here::find(wrapper, stringify!($function), &ADDRESS) {
            Some(function) => function($($argument),*),
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_FOUND,
        }
    }};
}
pub(crate) use cu_status;

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn no_file_calls_the_driver_through_cudarc() {
        let files = glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/src/**/*.rs")).unwrap().flatten();
        let call = ["sys", "cu"].join("::");
        for file in files {
            let text = fs::read_to_string(&file).unwrap();
            let calls =
                text.split(&call).skip(1).any(|rest| rest.starts_with(|next: char| next.is_uppercase()));
            assert!(!calls, "{}: call the driver with cu! or cu_status!", file.display());
        }
    }
}
