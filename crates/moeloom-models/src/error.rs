//! Why a checkpoint could not be read.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

/// The result of reading a checkpoint.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint or a tensor file could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows its fields")]
pub enum Error {
    /// A file is unreadable, damaged or of another kind.
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    /// A checkpoint lacks a file.
    #[error("{checkpoint} has no {name}")]
    MissingFile { checkpoint: String, name: String },
    /// A file could not be fetched.
    #[error("could not fetch {name} of {checkpoint}: {reason}")]
    Fetch { checkpoint: String, name: String, reason: String },
    /// A tensor is not there.
    #[error("{place} has no tensor `{name}`")]
    MissingTensor { place: String, name: String },
    /// A tensor is not what the configuration describes, or is of a kind that is not supported.
    #[error("tensor `{name}` {problem}")]
    Tensor { name: String, problem: String },
    /// The model has no such layer.
    #[error("layer {layer} is out of range: the model's layers are 0 to {}", layers - 1)]
    LayerOutOfRange { layer: usize, layers: usize },
    /// The layer has a dense MLP.
    #[error("layer {layer} is dense: it has no experts")]
    DenseLayer { layer: usize },
    /// A tensor could not be made or moved.
    #[error(transparent)]
    Core(#[from] moeloom_core::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}
