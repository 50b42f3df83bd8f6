//! A differentiable mixture-of-experts layer for CPUs and NVIDIA GPUs.
