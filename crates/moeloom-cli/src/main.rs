//! The `moeloom` command.

fn main() {}
