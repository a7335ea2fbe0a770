//! Findings about parts that are slow.

use serde::Serialize;

use super::{Evidence, FindingCode::*, Grade, Part, Wording, list};
use crate::types::{
    DeviceKind,
    units::{byte_rate, flop_rate, percent},
};

/// The case that shows the most.
#[derive(Serialize)]
pub struct Slowness {
    pub case: String,
    /// Its kind of work, such as `GEMM (burst)`.
    pub work: String,
    pub device: DeviceKind,
    /// Its time over the reference.
    pub ratio: f64,
    pub reference: Reference,
    /// Whether it is slow only part of the time.
    pub unsteady: bool,
    /// Whether it was slow again, if it was measured again.
    pub repeated: Option<bool>,
    #[serde(skip)]
    pub grade: Grade,
    #[serde(skip)]
    pub part: Part,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reference {
    Peers,
    Hardware,
    Past,
    Subgroups,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Speed {
    /// A GPU, a rank's CPU, a host link or a group, with the other kinds of work in which it is slow and is not.
    Slow {
        #[serde(flatten)]
        worst: Slowness,
        also_slow: Vec<String>,
        normal: Vec<String>,
    },
    /// Parts under a floor. Rates are in FLOP per second if `is_arithmetic`, and otherwise in bytes.
    UnderFloor {
        #[serde(flatten)]
        worst: Slowness,
        rate: f64,
        floor: f64,
        is_arithmetic: bool,
        source: String,
    },
    /// Wide groups that are slow while the narrower ones inside them are not. The rates are bus bandwidths.
    Cliff {
        #[serde(flatten)]
        worst: Slowness,
        group_ranks: usize,
        group_hosts: usize,
        /// Of the `groups` of that size.
        slow_groups: usize,
        groups: usize,
        rate: f64,
        subgroup_ranks: usize,
        subgroup_rate: f64,
    },
    /// Most hosts have become slower at once.
    AllSlower {
        #[serde(flatten)]
        worst: Slowness,
    },
    Links {
        #[serde(flatten)]
        typical: Slowness,
        slow_links: usize,
        #[serde(flatten)]
        cause: LinkCause,
    },
}

/// What some slow links have in common.
#[derive(Serialize)]
#[serde(tag = "shared", rename_all = "snake_case")]
pub enum LinkCause {
    /// They all end in one rank, NIC or host, which has so many `links`.
    End {
        links: usize,
        nic: Option<String>,
    },
    Switch {
        switch: String,
    },
    Uplinks {
        switch: String,
    },
    /// They leave a set of hosts that are fast with each other.
    Hosts,
    Nothing,
}

impl Slowness {
    /// As in `takes 1.78x as long as the other GPUs in GEMM (burst)`.
    fn takes(&self, verb: &str) -> String {
        let Self { ratio, work, .. } = self;
        let others = match (self.reference, self.part) {
            _ if self.unsteady => return format!("at times {verb} {ratio:.2}x as long as usual in {work}"),
            (Reference::Past, _) => "in earlier runs",
            (_, Part::Gpu | Part::HostLink) => "the other GPUs",
            (_, Part::PeerLink | Part::Nic) => "comparable links",
            (_, Part::Group) => "the other groups",
            _ => "the other ranks",
        };
        format!("{verb} {ratio:.2}x as long as {others} in {work}")
    }

    /// What to look at on one host.
    fn usual_action(&self) -> &'static str {
        match (self.part, self.device) {
            (Part::Gpu, _) => "check its clocks, power limit and cooling",
            (Part::HostLink, _) => "check its PCIe or C2C link, and the NUMA node of its rank",
            (Part::Nic, _) => "check the NICs, their cables and the library's transport",
            (Part::PeerLink | Part::Group, DeviceKind::Cuda) => {
                "check `nvidia-smi nvlink --status`, `nvidia-smi topo -m` and the library's transport"
            }
            _ => "check the binding, the memory and other load on the node",
        }
    }

    fn words(&self, code: super::FindingCode, cause: String, action: &str) -> Wording {
        let code = if self.unsteady { Unsteady } else { code };
        let (cause, action) = match self.repeated {
            Some(false) => (format!("{cause}, but it did not repeat"), "ignore it unless it comes back"),
            Some(true) => (format!("{cause}; it repeated"), action),
            None if self.grade == Grade::HINT => (cause, "this may be noise, so measure it again"),
            None => (cause, action),
        };
        self.grade.words(code, self.part, cause, action)
    }
}

impl Evidence for Speed {
    fn wording(&self) -> Wording {
        match self {
            Self::Slow { worst, also_slow, normal } => {
                let mut cause = worst.takes("takes");
                for (heading, work) in [("also slow", also_slow), ("normal", normal)] {
                    if !work.is_empty() {
                        cause += &format!("; {heading} in {}", list(work));
                    }
                }
                match worst.part {
                    Part::Group => {
                        worst.words(SlowGroup, format!("their group {cause}"), worst.usual_action())
                    }
                    _ => worst.words(SlowRank, cause, worst.usual_action()),
                }
            }
            Self::UnderFloor { worst, rate, floor, is_arithmetic, source } => {
                let format = if *is_arithmetic { flop_rate } else { byte_rate };
                let subject = match worst.part {
                    Part::PeerLink => "a link ",
                    Part::Nic => "the median link between hosts ",
                    Part::Group => "a group ",
                    _ => "",
                };
                let cause = format!(
                    "{subject}reaches {} in {}, which is {} of its floor of {} ({source})",
                    format(*rate),
                    worst.case,
                    percent(rate / floor),
                    format(*floor)
                );
                worst.words(BelowExpectation, cause, worst.usual_action())
            }
            Self::Cliff {
                worst,
                group_ranks,
                group_hosts,
                slow_groups,
                groups,
                rate,
                subgroup_ranks,
                subgroup_rate,
            } => {
                let some = if slow_groups < groups {
                    format!(" in {slow_groups} of {groups} groups")
                } else {
                    String::new()
                };
                let cause = format!(
                    "{} breaks down at {group_ranks} ranks on {group_hosts} hosts{some}: its bus bandwidth falls to {}, \
                     from {} on {subgroup_ranks} ranks",
                    worst.work,
                    byte_rate(*rate),
                    byte_rate(*subgroup_rate)
                );
                let action = format!(
                    "check the switches and links between groups of {subgroup_ranks} ranks, other jobs' traffic on them, \
                     and the library's algorithm"
                );
                worst.words(ScalingCliff, cause, &action)
            }
            Self::AllSlower { worst } => worst.grade.words(
                FleetSlower,
                Part::Job,
                format!("most hosts {}", worst.takes("take")),
                "look for what changed between the runs with `tpbench compare`",
            ),
            Self::Links { typical, slow_links, cause } => {
                let kind = if typical.part == Part::Nic { "inter-node" } else { "intra-node" };
                let usual = typical.usual_action().to_owned();
                let (code, subject, action) = match cause {
                    LinkCause::End { links, nic } => (
                        SlowLink,
                        format!("{slow_links} of its {links} {kind} links"),
                        nic.as_ref().map_or(usual, |nic| format!("check {nic} and its cable")),
                    ),
                    LinkCause::Switch { switch } => {
                        (SlowGroup, format!("the links through switch {switch}"), format!("check {switch}"))
                    }
                    LinkCause::Uplinks { switch } => (
                        SlowGroup,
                        format!("the links that leave switch {switch}"),
                        format!("check the uplinks of {switch}"),
                    ),
                    LinkCause::Hosts => (
                        SlowGroup,
                        "they are fast with each other, but their links to other hosts".to_owned(),
                        "check the uplinks of the switch that they share".to_owned(),
                    ),
                    LinkCause::Nothing => (
                        SlowLink,
                        match slow_links {
                            1 => format!("their {kind} link"),
                            _ => format!("{slow_links} {kind} links between them"),
                        },
                        if typical.part == Part::Nic { "check the route".to_owned() } else { usual },
                    ),
                };
                let verb = if *slow_links > 1 { "take" } else { "takes" };
                typical.words(code, format!("{subject} {}", typical.takes(verb)), &action)
            }
        }
    }
}
