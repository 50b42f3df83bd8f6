//! A model's files, in either of the forms that models are published in.

use std::path::Path;

use moeloom_ops::Weights;
use serde_json::Value;

use crate::{
    Error, Files, ModelConfig, MoeConfig, Result,
    folder::Folder,
    gguf::{Gguf, in_file_terms},
    loader::Source,
    text::vocabulary,
};

/// An open checkpoint: safetensors files as transformers saves them, or GGUF.
///
/// Its files are mapped into memory, so they must not be changed in place while it or its weights
/// are in use.
pub struct Checkpoint {
    pub(crate) store: Store,
}

pub(crate) enum Store {
    Folder(Folder),
    Gguf(Gguf),
}

impl Checkpoint {
    /// Opens a folder that holds `config.json`, or a GGUF file, or any part of a split one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        match path.as_ref() {
            folder if folder.is_dir() => Self::from_files(Box::new(folder.to_owned())),
            file => Ok(Self { store: Store::Gguf(Gguf::open(file)?) }),
        }
    }

    /// Opens a safetensors checkpoint whose files come from anywhere, such as a model hub.
    pub fn from_files(files: Box<dyn Files>) -> Result<Self> {
        Ok(Self { store: Store::Folder(Folder::open(files)?) })
    }

    /// What the configuration says about the experts.
    pub fn moe_config(&self) -> Result<MoeConfig> {
        self.parse(MoeConfig::parse)
    }

    /// What it says about the whole model. A feature that the decoder lacks is an error.
    pub fn model_config(&self) -> Result<ModelConfig> {
        let config = self.parse(ModelConfig::parse)?;
        Ok(if let Store::Gguf(_) = self.store { config.as_in_gguf() } else { config })
    }

    fn parse<T>(&self, parse: fn(&Value) -> Result<T, String>) -> Result<T> {
        match &self.store {
            Store::Folder(folder) => {
                parse(&folder.config).map_err(|problem| Error::file(&folder.config_path, problem))
            }
            Store::Gguf(file) => {
                parse(file.config()).map_err(|problem| file.error(in_file_terms(problem)))
            }
        }
    }

    /// The tokens that end a text, by a GGUF file or by `config.json` and `generation_config.json`.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        match &self.store {
            Store::Folder(folder) => folder.end_tokens(),
            Store::Gguf(file) => {
                vocabulary::end_tokens(file).map_err(|problem| file.error(problem))
            }
        }
    }

    /// Whether there is a tensor of this name. Names are transformers', for GGUF too.
    pub fn contains(&mut self, name: &str) -> Result<bool> {
        self.source().contains(name)
    }

    /// The weights `name` in their stored form, on the CPU and read-only. They must have this shape.
    pub fn weights(&mut self, name: &str, shape: &[usize]) -> Result<Weights> {
        self.source().weights(name, shape)
    }

    pub(crate) fn source(&mut self) -> &mut dyn Source {
        match &mut self.store {
            Store::Folder(folder) => folder,
            Store::Gguf(file) => file,
        }
    }
}
