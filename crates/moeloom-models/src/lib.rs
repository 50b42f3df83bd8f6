//! Checkpoint readers for moeloom.
