use itertools::iproduct;

use super::*;
use crate::{
    device::{Matrix, testing},
    types::Layout,
};

/// The instruction sets that this processor has.
fn instruction_sets() -> Vec<Arch> {
    let mut sets = vec![Arch::new()];
    #[cfg(target_arch = "x86_64")]
    if matches!(Arch::new(), Arch::V4(_)) {
        sets.extend(pulp::x86::V3::try_new().map(Arch::V3));
    }
    sets
}

fn rows_of<'a, T: 'a>(matrix: &Matrix) -> impl Iterator<Item = &'a mut [T]> {
    let raw = matrix.raw();
    // SAFETY: the tests keep their matrices alive, give their type, and use one row at a time.
    (0..raw.rows).map(move |index| unsafe { row_mut(raw, index, 0..raw.cols) })
}

/// Sums of small integers are exact in any order. C has a frame, which must stay as it was.
fn assert_exact<T: Lane>(dtype: Dtype, layout: Layout, [m, n, k]: [usize; 3], pools: &[Threads]) {
    let cpu = testing::cpu();
    let mut random = fastrand::Rng::with_seed(1);
    let mut matrix = |size| {
        let matrix = Matrix::new(&*cpu, size, dtype).unwrap();
        rows_of::<T>(&matrix).for_each(|row| row.fill_with(|| T::from(random.i8(-9..=9)).unwrap()));
        matrix
    };
    let [a, b] = layout.operands(m, n, k).map(&mut matrix);
    let framed = matrix([m + 2, n + 20]);
    let c = framed.part(1..m + 1, 3..n + 3);
    let mut expected = None;
    let best = iproduct!([Kernel::Best], instruction_sets(), pools);
    for (kernel, arch, pool) in [(Kernel::Naive, Arch::Scalar, &Threads::CALLER)].into_iter().chain(best) {
        rows_of(&c).for_each(|row| row.fill(T::nan()));
        multiply::<T>(pool, arch, &Gemm::new(kernel, layout, [&a, &b, &c])).unwrap();
        let all: Vec<T> = rows_of(&framed).flat_map(|row| row.to_vec()).collect();
        let is_right = *expected.get_or_insert_with(|| all.clone()) == all;
        assert!(is_right, "{dtype} {layout} {m}x{n}x{k} on {} threads with {arch:?}", pool.size());
    }
}

#[test]
fn best_is_exact_at_every_edge_and_past_every_block_with_each_instruction_set() {
    let pools = [Threads::CALLER, Threads::new(3, &|_| {}).unwrap()];
    let edges = (0..50).map(|index| [1 + index % 17, 15 + index, 1 + index % 19]);
    let blocks = [[5, 130, 1030], [131, 195, 131], [259, 17, 1030], [259, 1201, 3], [37, 211, 259]];
    for (sides, layout) in iproduct!(edges.chain(blocks), [Layout::Nt, Layout::Nn, Layout::Tn]) {
        assert_exact::<f32>(Dtype::Fp32, layout, sides, &pools);
        assert_exact::<f64>(Dtype::Fp64, layout, sides, &pools);
    }
}

#[test]
fn a_grid_cuts_the_longer_side_and_leaves_no_thread_without_columns() {
    assert_eq!([grid(72, 4096, 4096), grid(2, 20, 1000), grid(2, 16, 30)], [(9, 8), (1, 2), (2, 1)]);
}

/// Each instruction set is a feature of `pulp`, and without it the code falls back silently.
#[cfg(target_arch = "x86_64")]
#[test]
fn a_processor_with_avx2_runs_simd_code() {
    let has_simd = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    assert_eq!(!matches!(Arch::new(), Arch::Scalar), has_simd);
}
