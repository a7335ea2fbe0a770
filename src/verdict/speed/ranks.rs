//! Findings about ranks that are slow by themselves. Each lists what was slow and what was not, which is the diagnosis.

use itertools::Itertools;

use super::{
    cohort::{Subject, title},
    evidence::CaseEvidence,
    symptom::{Ailment, Confidence, Symptom},
};
use crate::{
    report::{Finding, FindingCode, Grade, Part, Rank, Record, Speed},
    types::DeviceKind,
};

/// A symptom, with the result that shows it.
#[derive(Clone, Copy)]
pub struct Sign<'a> {
    pub record: &'a Record,
    pub symptom: &'a Symptom,
}

pub fn find(ranks: &[Rank], evidence: &[CaseEvidence]) -> Vec<Finding> {
    let signs = evidence
        .iter()
        .flat_map(|case| case.symptoms.values().map(|symptom| Sign { record: case.record, symptom }));
    let of_ranks = signs.filter(|sign| sign.symptom.confidence > Confidence::Faint).filter_map(|sign| {
        match sign.symptom.subject {
            Subject::Rank(rank) => Some((rank, sign)),
            Subject::Pair(_) => None,
        }
    });
    let by_rank = of_ranks.into_group_map().into_iter().sorted_by_key(|(rank, _)| *rank);
    by_rank.map(|(rank, signs)| charge(ranks, evidence, rank, signs)).collect()
}

/// The status and the severity that a rank's or link's best evidence warrants, and the end of its message.
pub fn sentence(speed: Speed, ailment: Ailment, confidence: Confidence) -> Speed {
    let Speed { grade, action, .. } = &speed;
    let (grade, action) = match confidence {
        Confidence::Confirmed => (*grade, format!("it repeated; {action}")),
        Confidence::Strong if ailment == Ailment::Slow => (*grade, action.to_owned()),
        Confidence::Strong => (Grade::SUSPECT, action.to_owned()),
        Confidence::Doubtful => (Grade::HINT, "this may be noise, so measure it again".to_owned()),
        Confidence::Cleared | Confidence::Faint => (Grade::NOTE, "it did not repeat".to_owned()),
    };
    Speed { grade, action, ..speed }
}

fn charge(ranks: &[Rank], evidence: &[CaseEvidence], rank: usize, mut signs: Vec<Sign>) -> Finding {
    let weight = |sign: &Sign| {
        let Symptom { confidence, ailment, .. } = *sign.symptom;
        (confidence.min(Confidence::Strong), confidence == Confidence::Confirmed || ailment == Ailment::Slow)
    };
    signs.sort_by(|a, b| weight(b).cmp(&weight(a)).then(b.symptom.excess.total_cmp(&a.symptom.excess)));
    let Sign { record, symptom: worst } = signs[0];
    let alike = signs
        .iter()
        .filter(|sign| weight(sign) == weight(&signs[0]) && sign.symptom.ailment == worst.ailment);
    let alike = alike.collect_vec();
    let confidence = alike.iter().map(|sign| sign.symptom.confidence).fold(worst.confidence, Confidence::max);

    let on_gpu = record.device == DeviceKind::Cuda;
    let (code, mut text) = match worst.ailment {
        Ailment::Slow => {
            let others = if on_gpu { "GPUs" } else { "ranks" };
            (FindingCode::SlowRank, format!("takes {} as long as the other {others}", worst.factor()))
        }
        Ailment::Unsteady => {
            (FindingCode::Unsteady, format!("at times takes {} as long as usual", worst.factor()))
        }
    };
    text += &format!(" in {}", title(record));
    if confidence >= Confidence::Strong {
        let also =
            alike[1..].iter().map(|sign| format!("{} ({})", title(sign.record), sign.symptom.factor()));
        let also = also.collect_vec();
        // Cases of the same benchmark say most about the cause, so they come first.
        let normal = evidence.iter().filter(|case| case.is_normal(worst.subject));
        let normal = normal.sorted_by_key(|case| case.record.benchmark() != record.benchmark());
        let normal = normal.map(|case| title(case.record)).unique().collect_vec();
        for (heading, cases) in [("also slow", also), ("normal", normal)] {
            if !cases.is_empty() {
                text += &format!("; {heading} in {}", cases.iter().take(6).join(", "));
            }
        }
    }
    let fix = match &ranks[rank].device.pci {
        Some(pci) if on_gpu => format!("check the clocks, cooling and link of GPU {pci}"),
        _ => "check its binding, its memory and other load on the node".to_owned(),
    };
    let speed =
        Speed { code, grade: Grade::FAULT, part: Part::of_device(record.device), cause: text, action: fix };
    Finding::on_ranks(ranks, vec![rank], sentence(speed, worst.ailment, confidence))
}
