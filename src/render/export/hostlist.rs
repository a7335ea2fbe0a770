//! The faulty and the unchecked hosts, for Slurm's `--exclude`.

use itertools::Itertools;

use crate::report::{HostVerdict, Report};

pub fn render(report: &Report) -> String {
    report.hosts.iter().filter(|host| host.status.is_listed()).map(HostVerdict::node).join(",") + "\n"
}
