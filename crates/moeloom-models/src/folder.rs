//! A model as transformers saves it: a configuration, and tensors in one file or in shards.

use std::{
    collections::{HashMap, hash_map::Entry},
    path::{Component, Path, PathBuf},
};

use moeloom_ops::{DType, QuantizedTensor, Tensor, Weights, cast};
use serde_json::Value;

use crate::{
    Error, Result, TensorFile,
    config::read_json,
    loader::{Source, scale_shape},
};

const CONFIG: &str = "config.json";
const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Where a checkpoint's files come from. They are asked for only when they are needed.
pub trait Files {
    /// The checkpoint's name in messages.
    fn name(&self) -> String;

    /// The path of the file `name` if it is on this machine already.
    fn local(&self, name: &str) -> Option<PathBuf>;

    /// Brings the file `name` to this machine. `None` means that the checkpoint has no such file.
    fn fetch(&self, _name: &str) -> Result<Option<PathBuf>> {
        Ok(None)
    }
}

/// A folder.
impl Files for PathBuf {
    fn name(&self) -> String {
        self.display().to_string()
    }

    fn local(&self, name: &str) -> Option<PathBuf> {
        Some(self.join(name)).filter(|path| path.exists())
    }
}

/// Each shard is mapped when one of its tensors is first read.
pub(crate) struct Folder {
    files: Box<dyn Files>,
    pub config_path: PathBuf,
    pub config: Value,
    /// Each tensor's file. It is read on first use, so that a wrong layer costs no download.
    places: Option<HashMap<String, String>>,
    shards: HashMap<String, TensorFile>,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

impl Folder {
    pub(crate) fn open(files: Box<dyn Files>) -> Result<Self> {
        let (_, config_path) = first_of(&*files, &[CONFIG])?;
        Ok(Self {
            config: read_json(&config_path)?,
            config_path,
            files,
            places: None,
            shards: HashMap::new(),
        })
    }

    pub(crate) fn end_tokens(&self) -> Result<Vec<u32>> {
        let generation = self.optional_json("generation_config.json")?;
        let listed = [&generation, &self.config, &self.config["text_config"]]
            .map(|config| &config["eos_token_id"]);
        let ids = listed
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        Ok(ids.filter_map(|id| id.as_u64()?.try_into().ok()).collect())
    }

    /// The path of one of the checkpoint's files.
    pub(crate) fn file(&self, name: &str) -> Result<PathBuf> {
        first_of(&*self.files, &[name]).map(|(_, path)| path)
    }

    pub(crate) fn local_file(&self, name: &str) -> Option<PathBuf> {
        self.files.local(name)
    }

    pub(crate) fn optional_file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.files.local(name).map_or_else(|| self.files.fetch(name), |path| Ok(Some(path)))
    }

    /// The contents of a JSON file, or null if there is none.
    pub(crate) fn optional_json(&self, name: &str) -> Result<Value> {
        self.optional_file(name)?.map_or(Ok(Value::Null), |path| read_json(&path))
    }

    /// The file that holds the tensor `name`.
    fn shard(&mut self, name: &str) -> Result<&TensorFile> {
        let Some(place) = self.places()?.get(name).cloned() else {
            return Err(Error::MissingTensor { place: self.files.name(), name: name.into() });
        };
        Ok(match self.shards.entry(place) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (_, path) = first_of(&*self.files, &[entry.key()])?;
                entry.insert(TensorFile::open(path)?)
            }
        })
    }

    fn places(&mut self) -> Result<&HashMap<String, String>> {
        let places = match self.places.take() {
            Some(places) => places,
            None => match first_of(&*self.files, &[SINGLE_FILE, INDEX])? {
                (INDEX, path) => read_index(&path)?,
                (name, path) => {
                    let file = self.shards.entry(name.into()).or_insert(TensorFile::open(path)?);
                    file.names().into_iter().map(|tensor| (tensor, name.into())).collect()
                }
            },
        };
        Ok(self.places.insert(places))
    }
}

impl Source for Folder {
    fn contains(&mut self, name: &str) -> Result<bool> {
        Ok(self.places()?.contains_key(name))
    }

    fn weights(&mut self, name: &str, shape: &[usize]) -> Result<Weights> {
        let shard = self.shard(name)?;
        let Some(values) = shard.fp8_bytes(name)? else {
            return Ok(with_shape(name, shard.float_tensor(name)?, shape)?.into());
        };
        let values = with_shape(name, values, shape)?;
        // Despite their name, these multiply the values.
        let name = &format!("{name}_scale_inv");
        let scales = with_shape(name, self.shard(name)?.float_tensor(name)?, &scale_shape(shape))?;
        Ok(QuantizedTensor::from_fp8(values, cast(&scales, DType::F32)?)?.into())
    }
}

fn with_shape(name: &str, tensor: Tensor, shape: &[usize]) -> Result<Tensor> {
    if tensor.shape()[..] != *shape {
        let problem = format!("has shape {}, but {CONFIG} implies {shape:?}", tensor.shape());
        return Err(Error::Tensor { name: name.into(), problem });
    }
    Ok(tensor)
}

/// The first of `names` that is on this machine, or else the first that can be fetched.
fn first_of<'a>(files: &dyn Files, names: &[&'a str]) -> Result<(&'a str, PathBuf)> {
    if let Some(found) = names.iter().find_map(|&name| Some((name, files.local(name)?))) {
        return Ok(found);
    }
    for &name in names {
        if let Some(path) = files.fetch(name)? {
            return Ok((name, path));
        }
    }
    Err(Error::MissingFile { checkpoint: files.name(), name: names.join(" or ") })
}

fn read_index(path: &Path) -> Result<HashMap<String, String>> {
    let places = read_json::<Index>(path)?.weight_map;
    let is_inside = |shard: &str| {
        Path::new(shard).components().all(|part| matches!(part, Component::Normal(_)))
    };
    match places.values().find(|shard| !is_inside(shard)) {
        Some(shard) => {
            Err(Error::file(path, format!("the shard `{shard}` is outside the checkpoint")))
        }
        None => Ok(places),
    }
}
