//! CPU and CUDA kernels behind moeloom's operators.
