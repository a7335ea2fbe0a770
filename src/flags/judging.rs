//! The flags that say what a machine is judged by.

use std::env;

use anyhow::Result;
use clap::Args;

use crate::{
    error::Usage,
    import::expected::Expected,
    report::Roster,
    types::{HostList, parse_count, parse_percent},
    verdict::Criteria,
};

const VERDICT: &str = "Verdict";
const DEFAULT_TOLERANCE: f64 = 0.1;

#[derive(Clone, Debug, Default, Args)]
pub struct Strictness {
    /// End with status 1 on any warning
    #[arg(long, help_heading = VERDICT)]
    strict: bool,
}

impl Strictness {
    pub fn criteria(&self) -> Criteria {
        Criteria {
            tolerance: DEFAULT_TOLERANCE,
            expected: Expected::default(),
            roster: Roster::default(),
            strict: self.strict,
        }
    }
}

#[derive(Clone, Debug, Args)]
pub struct HostJudging {
    /// How much longer than the others a rank or link may take [default: 10%]
    #[arg(long, help_heading = VERDICT, value_name = "PERCENT", value_parser = parse_percent)]
    tolerance: Option<f64>,
    /// A CSV file of this site's expected rates [default: TPBENCH_EXPECTED, or the built-in published rates]
    #[arg(long, help_heading = VERDICT, value_name = "FILE", value_parser = Expected::load)]
    expected: Option<Expected>,
    /// The GPUs that each host should have
    #[arg(long, help_heading = VERDICT, value_name = "N", value_parser = parse_count)]
    expect_gpus: Option<usize>,
    /// The ports of each host's fabric that should be up, without those for storage
    #[arg(long, help_heading = VERDICT, value_name = "N", value_parser = parse_count)]
    expect_nics: Option<usize>,
    /// The rate that those ports should have, such as 200Gb/s
    #[arg(long, help_heading = VERDICT, value_name = "RATE", value_parser = parse_port_rate)]
    expect_nic_rate: Option<u64>,
    #[command(flatten)]
    pub strictness: Strictness,
}

/// Ports are rated in Gb/s, so that is the unit of a bare number.
fn parse_port_rate(text: &str) -> Result<u64, String> {
    let number =
        ["Gb/s", "Gb/sec", "Gbps", "G"].iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(text);
    match number.trim().parse::<f64>() {
        Ok(gigabits) if (1.0..1e5).contains(&gigabits) => Ok((1e9 * gigabits) as u64),
        _ => Err("write gigabits per second, as ibstat shows them, such as 200Gb/s".to_owned()),
    }
}

impl HostJudging {
    pub fn criteria(&self) -> Result<Criteria> {
        Ok(Criteria {
            tolerance: self.tolerance.unwrap_or(DEFAULT_TOLERANCE),
            expected: self.expected.clone().map_or_else(table_of_environment, Ok)?,
            roster: Roster {
                hosts: Default::default(),
                gpus: self.expect_gpus,
                nics: self.expect_nics,
                nic_bits_per_second: self.expect_nic_rate,
            },
            ..self.strictness.criteria()
        })
    }
}

/// Clap would count the variable as a given flag, and so as a conflict with `roofline --ncu`.
fn table_of_environment() -> Result<Expected> {
    let Some(path) = env::var_os("TPBENCH_EXPECTED").filter(|path| !path.is_empty()) else {
        return Ok(Expected::default());
    };
    let path = path.to_string_lossy();
    Expected::load(&path)
        .map_err(|fault| Usage(format!("cannot use TPBENCH_EXPECTED={path}: {fault}")).into())
}

#[derive(Clone, Debug, Args)]
pub struct FleetJudging {
    #[command(flatten)]
    pub host: HostJudging,
    /// The hosts that should be there, as a Slurm host list
    #[arg(long, help_heading = VERDICT, value_name = "HOSTLIST")]
    expect_hosts: Option<HostList>,
}

impl FleetJudging {
    pub fn criteria(&self) -> Result<Criteria> {
        let mut criteria = self.host.criteria()?;
        criteria.roster.hosts = self.expect_hosts.clone().map(|list| list.0).unwrap_or_default();
        Ok(criteria)
    }
}
