//! Tensors, devices and errors for the moeloom mixture-of-experts kernels.
