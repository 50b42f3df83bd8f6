//! Checked mixture-of-experts operators for CPUs and NVIDIA GPUs.
