//! GGUF files, whole or split, as llama.cpp's tools write them.

mod config;
mod encoding;
mod header;
mod source;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

pub(crate) use config::in_file_terms;
use memmap2::Mmap;
use serde_json::Value;

use self::header::{Header, MOST_ENTRIES, TensorInfo};
use crate::{Error, Result, tensor_file::map_file};

/// A model's GGUF files, mapped into memory.
pub(crate) struct Gguf {
    /// The first file, which holds the metadata.
    first: Part,
    tensors: HashMap<String, (Arc<Mmap>, TensorInfo)>,
    /// The metadata in the form of `config.json`.
    config: Value,
}

struct Part {
    path: PathBuf,
    bytes: Arc<Mmap>,
    header: Header,
}

impl Part {
    fn open(path: &Path) -> Result<Self> {
        let bytes = Arc::new(map_file(path)?);
        let header = Header::parse(&bytes).map_err(|problem| Error::file(path, problem))?;
        Ok(Self { path: path.to_owned(), bytes, header })
    }

    fn value(&self, key: &str) -> Value {
        self.header.value(&self.bytes, key)
    }

    /// Which file of the model this is, from 0, and of how many.
    fn place(&self) -> [u64; 2] {
        let number = |key| self.value(key).as_u64().unwrap_or(0);
        [number("split.no"), number("split.count").max(1)]
    }

    /// The file that has `index` in the same model.
    fn sibling(&self, index: u64) -> Result<Self> {
        let [own, count] = self.place();
        let suffix = |index: u64| format!("-{:05}-of-{count:05}.gguf", index.saturating_add(1));
        let name = self.path.file_name().and_then(|name| name.to_str());
        let Some(stem) = name.and_then(|name| name.strip_suffix(&suffix(own))) else {
            let problem =
                format!("it is part of a split model, so its name must end in {}", suffix(own));
            return Err(Error::file(&self.path, problem));
        };
        let sibling = Self::open(&self.path.with_file_name(format!("{stem}{}", suffix(index))))?;
        if sibling.place() != [index, count] {
            return Err(Error::file(&sibling.path, "it is not the part that its name says"));
        }
        Ok(sibling)
    }
}

impl Gguf {
    /// Opens the model that the file at `path` is, or is any part of.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let given = Part::open(path)?;
        let [index, count] = given.place();
        let first = if index == 0 { given } else { given.sibling(0)? };
        let mut model = Self { first, tensors: HashMap::new(), config: Value::Null };
        let own = std::mem::take(&mut model.first.header.tensors);
        model.add_tensors(&model.first.bytes.clone(), own)?;
        for index in 1..count {
            let part = model.first.sibling(index)?;
            model.add_tensors(&part.bytes, part.header.tensors)?;
        }
        model.config = model.read_config().map_err(|problem| model.error(problem))?;
        Ok(model)
    }

    fn add_tensors(&mut self, file: &Arc<Mmap>, tensors: Vec<(String, TensorInfo)>) -> Result<()> {
        if self.tensors.len() + tensors.len() > MOST_ENTRIES {
            return Err(self.error(format!("its parts hold over {MOST_ENTRIES} tensors")));
        }
        for (name, info) in tensors {
            if self.tensors.insert(name.clone(), (file.clone(), info)).is_some() {
                return Err(self.error(format!("tensor `{name}` appears twice")));
            }
        }
        Ok(())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.first.path
    }

    /// The metadata in the form of `config.json`.
    pub(crate) fn config(&self) -> &Value {
        &self.config
    }

    /// The metadata value of `key`, or null.
    pub(crate) fn value(&self, key: &str) -> Value {
        self.first.value(key)
    }

    /// Like [`value`](Self::value), for a key that may hold an array.
    pub(crate) fn array(&self, key: &str) -> Value {
        self.first.header.array(&self.first.bytes, key)
    }

    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(self.path(), problem)
    }

    fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(_, info)| &info.shape[..])
    }
}
