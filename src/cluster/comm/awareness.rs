//! Asking the MPI library whether it takes pointers to a GPU's memory.
//!
//! A wrong yes crashes the job, and a wrong no only stages the buffers. So any doubt counts as no.

use std::{env, ffi::c_int, fs};

use libloading::os::unix::Library;

use super::ucx;
use crate::{cluster::world::launcher, device::cuda};

/// MPICH's `MPIX_GPU_SUPPORT_CUDA`.
const MPICH_CUDA: c_int = 0;

/// The libraries that are asked in different ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    OpenMpi,
    /// It is built on MPICH, whose query does not know whether its transport has CUDA turned on.
    ParaStation,
    /// It has no query that is safe to call.
    Cray,
    /// From 4.0 on. In earlier releases the query can abort.
    Mpich,
    Other,
}

impl Family {
    /// From the text of `MPI_Get_library_version`.
    fn of(version: &str) -> Self {
        let mpich_major =
            || version.split_once("MPICH Version:")?.1.trim_start().split('.').next()?.parse::<u32>().ok();
        if version.contains("CRAY MPICH") {
            Self::Cray
        } else if version.contains("ParaStation MPI") {
            Self::ParaStation
        } else if version.contains("Open MPI") {
            Self::OpenMpi
        } else if mpich_major() >= Some(4) {
            Self::Mpich
        } else {
            Self::Other
        }
    }

    /// What the library's own query says, if it has one.
    fn query(self, process: &Library) -> bool {
        match self {
            // SAFETY: the signature is the one in both libraries' `mpi-ext.h`.
            Self::OpenMpi | Self::ParaStation => unsafe {
                let query = process.get::<unsafe extern "C" fn() -> c_int>("MPIX_Query_cuda_support");
                query.is_ok_and(|query| query() == 1)
            },
            // SAFETY: the signature is the one in MPICH's `mpi.h`, and the pointer is to a live integer.
            Self::Mpich => unsafe {
                let query =
                    process.get::<unsafe extern "C" fn(c_int, *mut c_int) -> c_int>("MPIX_GPU_query_support");
                let mut supported = 0;
                query.is_ok_and(|query| query(MPICH_CUDA, &mut supported) == 0) && supported != 0
            },
            Self::Cray => env::var("MPICH_GPU_SUPPORT_ENABLED").is_ok_and(|value| value == "1"),
            Self::Other => false,
        }
    }
}

/// What a running MPI shows of its CUDA support.
struct Evidence {
    family: Family,
    says_yes: bool,
    /// Open MPI's `opal_cuda_support` is off. The query of 4.1 says only how the library was built.
    is_switched_off: bool,
    /// The process's memory map, which names its libraries.
    mapped: String,
    /// Open MPI's choice of point-to-point layers.
    pml: Option<String>,
    ucx_transports: Option<String>,
    /// Cray MPICH would open the memory of a GPU that this rank may not reach, and abort.
    opens_hidden_peers: bool,
}

/// Whether a control group confines each of the node's ranks to one GPU, as under `srun --gpus-per-task=1`. Unlike
/// `CUDA_VISIBLE_DEVICES`, that hides the others from NVML too.
fn are_peers_hidden() -> bool {
    launcher::ranks_on_this_host() > Some(1)
        && cuda::visible().is_ok_and(|gpus| gpus.len() == 1)
        && cuda::sensors::census().answering <= 1
}

impl Evidence {
    fn gather() -> Self {
        let process = Library::this();
        let family = Family::of(&mpi::environment::library_version().unwrap_or_default());
        // SAFETY: Open MPI declares the variable as a `bool`, and sets it while it starts.
        let switch = unsafe { process.get::<*const bool>("opal_cuda_support").map(|switch| **switch) };
        Self {
            family,
            says_yes: family.query(&process),
            is_switched_off: switch.is_ok_and(|is_on| !is_on),
            mapped: fs::read_to_string("/proc/self/maps").unwrap_or_default(),
            pml: env::var("OMPI_MCA_pml").ok().filter(|_| family == Family::OpenMpi),
            ucx_transports: ucx::setting("UCX_TLS"),
            opens_hidden_peers: family == Family::Cray
                && !env::var("MPICH_GPU_IPC_ENABLED").is_ok_and(|value| value == "0")
                && are_peers_hidden(),
        }
    }

    fn obstacle(&self) -> Option<&'static str> {
        let uses_ucx = self.mapped.contains("/libucp.so") && ucx::allows(self.pml.as_deref(), &["ucx"]);
        Some(match self.family {
            Family::Cray if !self.mapped.contains("libmpi_gtl_cuda") => {
                "build tpbench with Cray's GTL library"
            }
            Family::Cray if !self.says_yes => "set MPICH_GPU_SUPPORT_ENABLED=1",
            Family::Cray if self.opens_hidden_peers => {
                "the ranks cannot reach each other's GPUs: use --gpus-per-node and --gpu-bind=none"
            }
            Family::ParaStation if !self.says_yes => {
                "set PSP_CUDA=1, with a ParaStation MPI that is built for CUDA"
            }
            Family::Other => "this MPI cannot be asked: pass --cuda-aware yes if it is CUDA-aware",
            _ if !self.says_yes => "use an MPI that is built for CUDA, with that support turned on",
            _ if self.is_switched_off => "set OMPI_MCA_opal_cuda_support=1",
            _ if uses_ucx && !ucx::allows(self.ucx_transports.as_deref(), ucx::CUDA_TRANSPORTS) => {
                "add cuda to UCX_TLS"
            }
            _ if uses_ucx && !self.mapped.contains("/libuct_cuda.so") => "load a UCX that is built for CUDA",
            _ => return None,
        })
    }
}

/// What would make MPI, which must be running, take a GPU's memory. `None` if it already does.
pub fn cuda_awareness_fix() -> Option<&'static str> {
    Evidence::gather().obstacle()
}

pub fn mpi_is_cuda_aware() -> bool {
    cuda_awareness_fix().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_libraries_with_a_safe_query_are_asked() {
        for (version, family) in [
            ("Open MPI v4.1.4, package: Debian OpenMPI, ident: 4.1.4", Family::OpenMpi),
            ("MPI VERSION    : CRAY MPICH version 8.1.28.29 (ANL base 3.4a2)", Family::Cray),
            ("=== ParaStation MPI 5.10.0-1 ===\n\nMPICH Version:      4.2.1\n", Family::ParaStation),
            ("MPICH Version:\t4.2.1\nMPICH Release date: ", Family::Mpich),
            ("MPICH Version:      3.4.3\n", Family::Other),
            ("Intel(R) MPI Library 2021.10 for Linux* OS", Family::Other),
        ] {
            assert_eq!(Family::of(version), family, "{version}");
        }
    }

    #[test]
    fn a_yes_counts_only_if_no_setting_contradicts_it() {
        let fix = |change: &dyn Fn(&mut Evidence)| {
            let mut evidence = Evidence {
                family: Family::OpenMpi,
                says_yes: true,
                is_switched_off: false,
                mapped: "/lib/libucp.so.0\n/lib/ucx/libuct_cuda.so.0\n".to_owned(),
                pml: None,
                ucx_transports: None,
                opens_hidden_peers: false,
            };
            change(&mut evidence);
            evidence.obstacle().unwrap_or_default()
        };
        assert_eq!(fix(&|_| {}), "");
        assert!(fix(&|evidence| evidence.is_switched_off = true).contains("opal_cuda_support"));
        assert!(fix(&|evidence| evidence.mapped = "/lib/libucp.so.0".into()).contains("load a UCX"));
        for (list, works) in [
            ("rc,sm", false),
            ("rc,cuda_ipc", false),
            ("^cuda", false),
            ("rc,cuda", true),
            ("^tcp", true),
            ("all", true),
        ] {
            assert_eq!(
                fix(&|evidence| evidence.ucx_transports = Some(list.into())).is_empty(),
                works,
                "{list}"
            );
        }
        let without_ucx = |evidence: &mut Evidence| {
            evidence.ucx_transports = Some("rc".into());
            evidence.pml = Some("ob1".into());
        };
        assert_eq!(fix(&without_ucx), "");
    }
}
