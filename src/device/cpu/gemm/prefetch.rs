//! Software prefetching, which lets a GEMM's arithmetic hide its reads from memory.

const LINE: usize = 64;

/// What later tiles need.
#[derive(Default)]
pub struct Ahead {
    pub a: Lines,
    pub b: Lines,
    pub c: Lines,
}

impl Ahead {
    #[inline(always)]
    pub fn take_turn(&mut self) {
        self.a.take_turn();
        self.b.take_turn();
        self.c.take_turn();
    }
}

/// The cache lines of a part of a matrix, on their way to L2. They go a few at a time, since a burst would stall the core.
#[derive(Clone, Copy, Default)]
pub struct Lines {
    /// The address of the current row. This and the next three are in bytes.
    row: usize,
    offset: usize,
    length: usize,
    pitch: usize,
    left: usize,
    per_turn: usize,
}

impl Lines {
    /// `rows` of `length` elements, `pitch` apart.
    #[inline(always)]
    pub fn new<T>(first: *const T, rows: usize, length: usize, pitch: usize) -> Self {
        let [length, pitch] = [length, pitch].map(|elements| elements * size_of::<T>());
        let (rows, length) =
            if pitch <= length + LINE { (rows.min(1), rows * pitch) } else { (rows, length) };
        // A row need not start on a cache line.
        let lines = length.div_ceil(LINE) + 1;
        let left = rows * lines;
        Self { row: first as usize, offset: 0, length: lines * LINE, pitch, left, per_turn: 0 }
    }

    /// Spreads them over so many turns.
    #[inline(always)]
    pub fn over(self, turns: usize) -> Self {
        Self { per_turn: self.left.div_ceil(turns), ..self }
    }

    #[inline(always)]
    fn take_turn(&mut self) {
        if self.left == 0 {
            return;
        }
        let Self { mut row, mut offset, .. } = *self;
        let count = self.per_turn.min(self.left);
        for _ in 0..count {
            to_l2(row + offset);
            offset += LINE;
            if offset == self.length {
                offset = 0;
                row += self.pitch;
            }
        }
        *self = Self { row, offset, left: self.left - count, ..*self };
    }
}

#[inline(always)]
fn to_l2(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it faults on no address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address as _);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction changes nothing, and faults on no address.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
}
