//! Runs the README's example. The conformance suite is in `conformance/`.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
