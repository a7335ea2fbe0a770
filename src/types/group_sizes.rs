//! How a job is divided into groups, and the series of group sizes by which one job gives a whole scaling curve.

use std::iter::successors;

/// `smallest` ranks, then four times as many each time, and last all `ranks` of the job.
///
/// The number of sizes grows with the logarithm of the job's size.
pub fn group_sizes(smallest: usize, ranks: usize) -> Vec<usize> {
    let steps = successors(Some(smallest.max(1)), |size| size.checked_mul(4));
    steps.take_while(|&size| size < ranks).chain([ranks]).collect()
}

/// Groups that run side by side, each of `width` ranks that lie `stride` apart.
///
/// Positions count the ranks node by node. With as many ranks on a node as the stride, a group has the same GPU of
/// each of its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Grouping {
    pub width: usize,
    pub stride: usize,
}

impl Grouping {
    /// The length of a run of positions that `stride` interleaved groups fill.
    pub fn span(self) -> usize {
        self.width.saturating_mul(self.stride).max(1)
    }

    /// The number of the group that a position belongs to.
    pub fn group_at(self, position: usize) -> usize {
        position / self.span() * self.stride + position % self.stride
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stride_interleaves_groups() {
        let groups =
            |width, stride| [0, 1, 2, 3, 4, 5, 6, 7].map(|at| Grouping { width, stride }.group_at(at));
        assert_eq!(groups(4, 1), [0, 0, 0, 0, 1, 1, 1, 1]);
        assert_eq!(groups(2, 2), [0, 1, 0, 1, 2, 3, 2, 3]);
    }

    #[test]
    fn sizes_grow_four_times_and_end_on_the_whole_job() {
        assert_eq!(group_sizes(4, 2), [2]);
        assert_eq!(group_sizes(4, 64), [4, 16, 64]);
        assert_eq!(group_sizes(1, 6), [1, 4, 6]);
        assert_eq!(group_sizes(4, 10752), [4, 16, 64, 256, 1024, 4096, 10752]);
    }
}
