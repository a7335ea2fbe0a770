//! Checks of the launch itself, before anything is measured.

use std::{env, thread, time::Duration};

use anyhow::{Result, anyhow, bail};
use itertools::Itertools;
use jiff::Timestamp;

use crate::{
    bench::Experiments,
    cluster::world::{World, launcher},
    error::say,
    report::BenchmarkName,
    types::units::duration,
};

/// Whether srun has no MPI plugin. Open MPI would then abort as it starts, without naming the fix.
pub fn lacks_plugin() -> bool {
    launcher::ranks() > Some(1) && !launcher::serves_mpi() && World::is_open_mpi()
}

/// Says that the launcher started another number of tasks than MPI has `seen`. Only the first `rank` speaks.
pub fn explain_mismatch(seen: usize, rank: usize) {
    if launcher::rank().unwrap_or(rank) > 0 {
        // A launcher ends all ranks when one fails, which could cut off the message.
        return thread::sleep(Duration::from_secs(1));
    }
    let started = launcher::ranks().unwrap_or(1);
    say(format!(
        "tpbench: the launcher started {started} tasks, but MPI sees a world of {seen}: give srun the --mpi= plugin of the MPI \
         that tpbench was built with (srun --mpi=list; pmix for Open MPI, pmi2 for MPICH), or use that MPI's own mpirun"
    ));
}

/// All ranks must be one build with one command line, or they would wait for each other in different places.
pub fn require_one_program(world: &World) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    let flags = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).join(" ");
    let [first_version, first_flags] = world.all.broadcast(Some([version.to_owned(), flags.clone()]));
    world.all.agree(if version != first_version {
        Err(anyhow!(
            "this is tpbench {version}, and rank 0 is {first_version}: start one binary on all nodes"
        ))
    } else if flags != first_flags {
        Err(anyhow!("the flags are `{flags}`, and rank 0's are `{first_flags}`: give all ranks the same"))
    } else {
        Ok(())
    })
}

/// Defaults can follow a node's hardware, and ranks with different cases would wait for each other in vain.
pub fn require_one_plan(world: &World, cases: &[String]) -> Result<()> {
    let first: Vec<String> = world.all.broadcast(world.all.is_root().then(|| cases.to_vec()));
    world.all.agree(require_same(cases, &first))
}

/// Warns if sampling each case for `seconds` cannot end before the job's time limit.
pub fn warn_of_time_limit(seconds: f64, experiments: &Experiments) {
    let Some(end) = launcher::end_time() else { return };
    // The cases of any other experiment share its time, or may.
    let spans = experiments.iter().map(|experiment| {
        let planned = experiment.planned();
        if planned[0].benchmark() == BenchmarkName::Memtest { planned.len() } else { 1 }
    });
    let needed = seconds * spans.sum::<usize>() as f64;
    let left = (end as f64 - Timestamp::now().as_second() as f64).max(0.0);
    if needed >= left {
        tracing::warn!(
            "warning: with this --duration the run needs over {}, and Slurm ends the job in {}: raise sbatch's --time",
            duration(needed),
            duration(left)
        );
    }
}

fn require_same(own: &[String], first: &[String]) -> Result<()> {
    let Some(index) = (0..own.len().max(first.len())).find(|&index| own.get(index) != first.get(index))
    else {
        return Ok(());
    };
    let [own, first] = [own, first].map(|cases| cases.get(index).map_or("nothing", String::as_str));
    bail!("it would run {own} where rank 0 runs {first}: run unlike nodes apart, and merge their reports")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_case_that_differs_is_named() {
        let cases = ["a", "b", "c"].map(String::from);
        let message = |own: &[String]| {
            require_same(own, &cases).err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert_eq!(message(&cases), "");
        assert!(message(&cases[1..]).contains("run b where rank 0 runs a"));
        assert!(message(&cases[..2]).contains("run nothing where rank 0 runs c"));
    }
}
