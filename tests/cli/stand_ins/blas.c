// A CBLAS for the layout nt, with integers of the type INT. It adds ERROR to the last element of C.

#define GEMM(name, T)                                                                                        \
    void name(int order, int transpose_a, int transpose_b, INT m, INT n, INT k, T alpha, const T *a, INT lda, \
              const T *b, INT ldb, T beta, T *c, INT ldc) {                                                  \
        for (INT i = 0; i < m; i++) {                                                                        \
            for (INT j = 0; j < n; j++) {                                                                    \
                T sum = 0;                                                                                   \
                for (INT term = 0; term < k; term++) sum += a[i * lda + term] * b[j * ldb + term];           \
                c[i * ldc + j] = alpha * sum;                                                                \
            }                                                                                                \
        }                                                                                                    \
        c[(m - 1) * ldc + n - 1] += ERROR;                                                                   \
    }

GEMM(cblas_sgemm, float)
GEMM(cblas_dgemm, double)
