//! `tpbench memtest` on host memory.

use itertools::Itertools;
use serde_json::Value;

use super::findings;
use crate::{injection::drill, stand_ins::Sysfs, support::*};

/// Asserts that every pattern finds the one bit that `--inject bitflip:RANK` flips in the middle word of `bytes`.
pub fn assert_finds_the_flipped_bit(launch: Launch, rank: usize, bytes: usize) {
    let results = drill(launch, &format!("bitflip:{rank}"), |_| vec![rank]);
    assert_eq!(results.len(), 3);
    for result in results {
        let tested = &result["memtest"][rank];
        let [fault] = list(&tested["faults"]) else { panic!("{result:#}") };
        let word = |key: &str| u64::from_str_radix(&text(&fault[key])[2..], 16).unwrap();
        assert!(tested["wrong_words"] == 1 && count(&fault["offset"]) == bytes / 2, "{result:#}");
        assert!(counts(&fault["bits"]) == [0] && word("expected") ^ word("found") == 1, "{result:#}");
        assert!(
            result["params"]["pattern"] != "address" || word("expected") == word("address"),
            "{result:#}"
        );
        let reason = format!("at address {} with bit(s) 0", text(&fault["address"]));
        assert!(text(&result["reason"]).contains(&reason), "{result:#}");
    }
}

/// Asserts that each damage to the memory is found by the patterns that can see it.
pub fn assert_fails_every_drill(launch: impl Fn(&str) -> Launch) {
    for fault in ["corrupt", "nan", "drop", "stale", "transient"] {
        drill(launch("memtest --bytes 64K --seed 3"), &format!("{fault}:0"), |_| vec![0]);
    }
    // Moving inversions write the same word everywhere.
    drill(launch("memtest --bytes 64K --pattern address,random"), "swap:0", |_| vec![0]);
}

#[test]
fn each_pattern_passes_and_counts_its_traffic() {
    let report = quick_cpu("memtest --bytes 100037B").on_ranks(2).passes();
    let results = results_of(&report, "memtest");
    assert_eq!(
        results.iter().map(|result| text(&result["params"]["pattern"])).collect_vec(),
        ["address", "inversions", "random"]
    );
    for (result, passes) in results.iter().zip([4.0, 6.0, 4.0]) {
        assert_close(
            &result["metrics"]["bytes_per_second"],
            passes * 100_032.0 / number(&result["seconds"]["median"]),
        );
        let is_clean = |rank: &Value| rank["bytes"] == 100_032 && rank["wrong_words"] == 0;
        assert!(list(&result["memtest"]).iter().filter(|rank| is_clean(rank)).count() == 2, "{result:#}");
    }
}

#[test]
fn a_flipped_bit_is_found_with_its_address() {
    assert_finds_the_flipped_bit(quick_cpu("memtest --bytes 64K").on_ranks(2), 1, 64 << 10);
}

#[test]
fn the_hosts_ecc_counters_are_read_around_it() {
    for (counter, finding) in
        [("ce_count", "warning host_ecc_errors [0]"), ("ue_count", "error host_ecc_errors [0]")]
    {
        let sys = Sysfs::empty();
        for file in ["mc0/ce_count", "mc0/ue_count", "mc1/ce_count", "mc1/ue_count"] {
            sys.write(&format!("devices/system/edac/mc/{file}"), "40");
        }
        let sys = sys.change_after_first_reading(&format!("devices/system/edac/mc/mc1/{counter}"), "42");
        assert_eq!(findings(&sys.under(quick_cpu("memtest --bytes 4K")).exits(0).report()), [finding]);
    }
}

#[test]
fn it_fails_every_drill() {
    assert_fails_every_drill(quick_cpu);
}

#[test]
fn the_ranks_of_a_node_divide_the_free_memory() {
    let planned = |ranks| {
        let plan = tpbench("memtest --device cpu --dry-run --format json").on_ranks(ranks).exits(0).json();
        number(&plan["cases"][0]["bytes"])
    };
    let alone = planned(1);
    assert!(alone > 1e8 && (0.25..0.75).contains(&(planned(2) / alone)), "{alone}");
}

#[test]
fn bad_sizes_and_memories_are_refused() {
    quick_cpu("memtest --bytes 8B").exits(2).says_once(&["at least 64"]);
    quick_cpu("memtest --memory device").exits(2).says_once(&["--memory system"]);
    quick_cpu("memtest --memory managed").exits(2).says_once(&["device or system"]);
    assert!(quick_cpu("memtest --bytes 32T").exits(3).stdout.contains("is free"));
}
