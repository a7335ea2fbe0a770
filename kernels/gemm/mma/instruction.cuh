// The mma.sync instruction: a warp multiplies 16 rows of A by 8 columns of B, 8 words of K deep.
//
// A word is an fp64, a tf32, or two 16-bit elements, and then all types have one register layout.
// With g = lane / 4 and t = lane % 4, a thread holds
//   of A: word t of rows g and g + 8, then word t + 4 of the same rows;
//   of B: words t and t + 4 of column g;
//   of C: columns 2t and 2t + 1 of row g, then of row g + 8.
#pragma once
#include "common/ptx.cuh"

#if DTYPE == FP64
using Word = double;

INLINE void mma(double (&c)[4], const Word (&a)[4], Word b0, Word b1) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
#else
  // Ampere has only a quarter of that shape.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(i < 2 ? b0 : b1));
  }
#endif
}
#else
using Word = u32;

#if DTYPE == TF32
#define SHAPE "m16n8k8.row.col.f32.tf32.tf32.f32"
#elif DTYPE == BF16
#define SHAPE "m16n8k16.row.col.f32.bf16.bf16.f32"
#else
#define SHAPE "m16n8k16.row.col.f32.f16.f16.f32"
#endif

INLINE void mma(float (&c)[4], const Word (&a)[4], Word b0, Word b1) {
  asm("mma.sync.aligned." SHAPE " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif
