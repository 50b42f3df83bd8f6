//! The `moeloom` binary, run as users run it.

mod hub;
mod layer;
mod sandbox;
