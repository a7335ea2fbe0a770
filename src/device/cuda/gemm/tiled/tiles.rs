//! The tiles of each rung below `wgmma`.

use crate::types::{Dtype, Kernel, Shape};

/// What one block computes in one step, and how.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TileConfig {
    pub tile: Shape,
    /// The grid of warps. Only `register` has more than one along K.
    pub warps: Shape,
    /// The rows of a warp's grid of threads in `register`.
    pub lanes_m: usize,
    /// Blocks that should share an SM.
    pub resident: usize,
}

impl TileConfig {
    pub fn threads(self) -> usize {
        32 * self.warps.m * self.warps.n * self.warps.k
    }
}

/// M, N and K of the tile; of the warps; `lanes_m`; and `resident`.
type Row = ([usize; 3], [usize; 3], usize, usize);

const REGISTER_FP32: &[Row] = &[
    ([128, 256, 8], [2, 4, 1], 8, 1),
    ([128, 256, 16], [2, 4, 1], 8, 1),
    ([256, 128, 8], [4, 2, 1], 8, 1),
    ([256, 128, 16], [4, 2, 1], 8, 1),
    ([192, 128, 16], [4, 2, 1], 4, 1),
    ([128, 128, 8], [2, 2, 1], 8, 2),
    ([128, 128, 16], [2, 2, 2], 8, 1),
    ([128, 64, 32], [2, 1, 4], 8, 1),
    ([96, 256, 16], [2, 4, 1], 4, 1),
    ([96, 128, 16], [2, 2, 2], 4, 1),
    ([96, 64, 32], [2, 1, 4], 4, 1),
    ([80, 128, 16], [1, 4, 2], 4, 1),
    ([64, 256, 16], [1, 4, 2], 8, 1),
    ([64, 128, 16], [1, 2, 2], 8, 2),
    ([64, 128, 32], [1, 2, 4], 8, 1),
    ([64, 64, 16], [2, 2, 1], 8, 4),
    ([64, 64, 16], [1, 2, 2], 8, 3),
    ([64, 32, 64], [1, 1, 8], 8, 1),
    ([48, 256, 16], [1, 4, 2], 4, 1),
    ([48, 128, 32], [1, 2, 4], 4, 1),
    ([48, 64, 64], [1, 1, 8], 4, 1),
    ([40, 128, 32], [1, 2, 4], 2, 1),
    ([32, 256, 16], [1, 2, 4], 4, 1),
    ([32, 128, 16], [1, 2, 2], 4, 3),
    ([32, 64, 64], [1, 1, 8], 4, 1),
    ([32, 32, 64], [1, 1, 8], 8, 2),
    ([24, 128, 32], [1, 2, 4], 2, 2),
    ([16, 128, 32], [1, 2, 4], 4, 2),
    ([16, 64, 64], [1, 1, 8], 4, 2),
    ([16, 32, 64], [1, 1, 4], 4, 3),
];

/// In `mma`, K is 128 bytes.
const MMA: &[Row] = &[
    ([128, 256, 0], [2, 4, 1], 0, 1),
    ([256, 128, 0], [4, 2, 1], 0, 1),
    ([128, 128, 0], [2, 2, 1], 0, 2),
    ([128, 64, 0], [2, 2, 1], 0, 2),
    ([64, 128, 0], [2, 2, 1], 0, 2),
    ([64, 64, 0], [2, 2, 1], 0, 2),
    ([32, 128, 0], [1, 4, 1], 0, 2),
    ([32, 64, 0], [2, 2, 1], 0, 3),
];

const MMA_FP64: &[Row] = &[
    ([128, 128, 0], [2, 4, 1], 0, 1),
    ([128, 64, 0], [2, 2, 1], 0, 2),
    ([64, 128, 0], [2, 2, 1], 0, 2),
    ([64, 64, 0], [2, 2, 1], 0, 3),
    ([32, 128, 0], [1, 4, 1], 0, 2),
    ([32, 32, 0], [2, 2, 1], 0, 4),
    ([16, 128, 0], [1, 4, 1], 0, 3),
];

/// A rung's tiles for a type. None where it lacks the type.
pub fn tile_configs(kernel: Kernel, dtype: Dtype) -> impl Iterator<Item = TileConfig> {
    use Dtype::*;
    let rows: &[Row] = match (kernel, dtype) {
        (Kernel::Naive | Kernel::Tiled, _) => &[([32, 32, 32], [32, 1, 1], 0, 1)],
        (Kernel::Register, Fp32) => REGISTER_FP32,
        (Kernel::Register, Fp64) => &[([128, 128, 8], [2, 4, 1], 8, 1), ([64, 64, 8], [2, 2, 1], 8, 3)],
        (Kernel::Wmma, Fp16 | Bf16) => &[([128, 128, 32], [2, 2, 1], 0, 2)],
        (Kernel::Mma, Fp64) => MMA_FP64,
        (Kernel::Mma, Tf32 | Fp16 | Bf16) => MMA,
        _ => &[],
    };
    rows.iter().map(move |&([m, n, k], [warps_m, warps_n, warps_k], lanes_m, resident)| TileConfig {
        tile: Shape::new(m, n, if kernel == Kernel::Mma { 128 / dtype.bytes() } else { k }),
        warps: Shape::new(warps_m, warps_n, warps_k),
        lanes_m,
        resident,
    })
}
