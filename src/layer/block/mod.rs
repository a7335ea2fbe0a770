//! Megatron's tensor-parallel transformer block. The ranks divide the heads and the features of the ffn.
//!
//! | forward                        | backward                                                   |
//! |--------------------------------|------------------------------------------------------------|
//! | N1 = norm(X)                   | dX = dR + norm′(X, dN1)                                    |
//! | Q, K, V = N1 Wqᵀ, N1 Wkᵀ, N1 Wvᵀ | dN1 = dQ Wq + dK Wk + dV Wv, dWq = dQᵀ N1, and so on       |
//! | O = attention(RoPE Q, RoPE K, V) | dQ, dK and dV from dO                                      |
//! | A = O Woᵀ                      | dO = dR Wo, dWo = dRᵀ O                                    |
//! | R = X + A, N2 = norm(R)        | dR = dY + norm′(R, dN2)                                    |
//! | Y = R + M, where M = MLP(N2)   | dN2 and the MLP's dW from dY                               |
//!
//! A, M, dN2 and dN1 are sums over the ranks. With sequence parallelism each rank runs the norms and residuals on its
//! own tokens, so N1, N2, dY and dR are gathered, N1 and N2 are gathered again for their dW, and the gradients of the
//! norms' parameters are sums too. The linear layers have no biases.
//!
//! `stages` lists what a rank runs, and `reference` what that must give. They meet in the names of `tensors`.

mod reference;
mod stages;
mod tensors;
