//! Why a checkpoint could not be read.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

/// The result of reading a checkpoint.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint could not be read, or a model could not be run.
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
    /// The weights and the cache need more memory than the device has free.
    #[error("the model needs {:.1} GB, but {device} has {:.1} GB free", *needed as f64 / 1e9, *free as f64 / 1e9)]
    TooLarge { needed: u128, free: usize, device: String },
    /// A sequence would be longer than the model's context, or than its own capacity.
    #[error("{tokens} tokens do not fit the context of {limit}")]
    TooLong { tokens: usize, limit: usize },
    /// A token is not in the vocabulary.
    #[error("token id {id} is out of range: the vocabulary has {vocabulary}")]
    TokenOutOfRange { id: u32, vocabulary: usize },
    /// There is no token to continue from.
    #[error("the prompt has no tokens")]
    EmptyPrompt,
    /// The model's values overflowed, or its weights are damaged.
    #[error("the logits are not finite in {dtype}: the weights are damaged, or need a wider dtype")]
    NotFinite { dtype: moeloom_core::DType },
    /// Text could not be turned into tokens, or back.
    #[error("{0}")]
    Text(String),
    /// A tensor could not be made or moved.
    #[error(transparent)]
    Core(#[from] moeloom_core::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}
