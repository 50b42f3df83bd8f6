//! The `moeloom` binary, run as users run it.

mod generate;
mod gguf;
mod hub;
mod layer;
mod sandbox;
