//! The series of group sizes by which one job gives a whole scaling curve.

use std::iter::successors;

/// `smallest` ranks, then four times as many each time, and last all `ranks` of the job.
///
/// The number of sizes grows with the logarithm of the job's size.
pub fn group_sizes(smallest: usize, ranks: usize) -> Vec<usize> {
    let steps = successors(Some(smallest.max(1)), |size| size.checked_mul(4));
    steps.take_while(|&size| size < ranks).chain([ranks]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_grow_four_times_and_end_on_the_whole_job() {
        assert_eq!(group_sizes(4, 2), [2]);
        assert_eq!(group_sizes(4, 64), [4, 16, 64]);
        assert_eq!(group_sizes(1, 6), [1, 4, 6]);
        assert_eq!(group_sizes(4, 10752), [4, 16, 64, 256, 1024, 4096, 10752]);
    }
}
