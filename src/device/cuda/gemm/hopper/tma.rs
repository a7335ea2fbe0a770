//! Describing matrices to TMA.

use std::ffi::c_void;

use anyhow::Result;
use cudarc::driver::sys::{
    self, CUtensorMap, CUtensorMapDataType as MapType, CUtensorMapL2promotion, CUtensorMapSwizzle as Swizzle,
};

use crate::device::{Matrix, cuda::driver::cu};

/// The bytes of K in a stage, and the width of TMA's widest swizzle.
pub const STAGE_WIDTH: usize = 128;

/// How much L2 fetches from DRAM around a sector that it lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promotion {
    Line,
    TwoLines,
}

/// An operand, to be loaded in boxes of `rows` x [`STAGE_WIDTH`] bytes.
pub fn operand_map(matrix: &Matrix, rows: usize, promotion: Promotion) -> Result<CUtensorMap> {
    // TMA rounds tf32 on the way in, where wgmma would truncate.
    let kind =
        if matrix.dtype().bytes() == 4 { MapType::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 } else { bits(matrix) };
    map(matrix, kind, rows, STAGE_WIDTH, promotion)
}

/// A result, to be stored in boxes of `rows` x `bytes`.
pub fn result_map(matrix: &Matrix, rows: usize, bytes: usize) -> Result<CUtensorMap> {
    map(matrix, bits(matrix), rows, bytes, Promotion::TwoLines)
}

/// The type under which TMA moves a matrix's elements unchanged.
fn bits(matrix: &Matrix) -> MapType {
    match matrix.dtype().bytes() {
        1 => MapType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => MapType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4 => MapType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        _ => MapType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
    }
}

/// Boxes of `rows` x `bytes`, swizzled over those bytes.
fn map(
    matrix: &Matrix,
    kind: MapType,
    rows: usize,
    bytes: usize,
    promotion: Promotion,
) -> Result<CUtensorMap> {
    let raw = matrix.raw();
    let element = matrix.dtype().bytes();
    let swizzle =
        if bytes == 128 { Swizzle::CU_TENSOR_MAP_SWIZZLE_128B } else { Swizzle::CU_TENSOR_MAP_SWIZZLE_64B };
    let promotion = match promotion {
        Promotion::Line => CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        Promotion::TwoLines => CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
    };
    let mut map = CUtensorMap { opaque: [0; 16] };
    // SAFETY: the arrays have the lengths that a map of two dimensions takes.
    unsafe {
        cu!(cuTensorMapEncodeTiled(
            &mut map,
            kind,
            2,
            raw.address as *mut c_void,
            [raw.cols as u64, raw.rows as u64].as_ptr(),
            [(raw.pitch * element) as u64].as_ptr(),
            [(bytes / element) as u32, rows as u32].as_ptr(),
            [1_u32, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            promotion,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?;
    }
    Ok(map)
}
