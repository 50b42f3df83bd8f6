//! Runs the Rust examples of the README and the docs. The conformance suite is in `conformance/`.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/models.md")]
#[doc = include_str!("../../docs/parallel.md")]
#[doc = include_str!("../../docs/quantization.md")]
struct Manual;
