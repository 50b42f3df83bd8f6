//! The `moeloom` binary, run as users run it.

mod generate;
mod hub;
mod layer;
mod sandbox;
