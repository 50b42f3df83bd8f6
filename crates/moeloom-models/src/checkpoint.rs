//! A model as transformers saves it: a configuration, and tensors in one file or in shards.

use std::{
    collections::{HashMap, hash_map::Entry},
    path::{Component, Path, PathBuf},
};

use moeloom_core::Tensor;
use serde_json::Value;

use crate::{Error, ModelConfig, MoeConfig, Result, TensorFile, config::read_json};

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

/// An open checkpoint. Each shard is mapped when one of its tensors is first read.
pub struct Checkpoint {
    files: Box<dyn Files>,
    config_path: PathBuf,
    config: Value,
    /// Each tensor's file. It is read on first use, so that a wrong layer costs no download.
    places: Option<HashMap<String, String>>,
    shards: HashMap<String, TensorFile>,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

impl Checkpoint {
    /// Opens the checkpoint in a folder.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if !folder.is_dir() {
            return Err(Error::file(
                folder,
                format!("not a folder: give the one that holds {CONFIG}"),
            ));
        }
        Self::from_files(Box::new(folder.to_owned()))
    }

    /// Opens a checkpoint whose files come from anywhere, such as a model hub.
    pub fn from_files(files: Box<dyn Files>) -> Result<Self> {
        let (_, config_path) = first_of(&*files, &[CONFIG])?;
        Ok(Self {
            config: read_json(&config_path)?,
            config_path,
            files,
            places: None,
            shards: HashMap::new(),
        })
    }

    /// What the configuration says about the experts.
    pub fn moe_config(&self) -> Result<MoeConfig> {
        MoeConfig::parse(&self.config).map_err(|problem| Error::file(&self.config_path, problem))
    }

    /// What it says about the whole model. A feature that the decoder lacks is an error.
    pub fn model_config(&self) -> Result<ModelConfig> {
        ModelConfig::parse(&self.config).map_err(|problem| Error::file(&self.config_path, problem))
    }

    /// The tokens that end a text, by `config.json` and `generation_config.json` together.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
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

    /// Whether there is a tensor of this name.
    pub fn contains(&mut self, name: &str) -> Result<bool> {
        Ok(self.places()?.contains_key(name))
    }

    /// The floating-point tensor `name`, on the CPU and read-only, which must have this shape.
    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Some(place) = self.places()?.get(name).cloned() else {
            return Err(Error::MissingTensor { place: self.files.name(), name: name.into() });
        };
        let shard = match self.shards.entry(place) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (_, path) = first_of(&*self.files, &[entry.key()])?;
                entry.insert(TensorFile::open(path)?)
            }
        };
        let tensor = shard.float_tensor(name)?;
        if tensor.shape()[..] != *shape {
            let problem = format!("has shape {}, but {CONFIG} implies {shape:?}", tensor.shape());
            return Err(Error::Tensor { name: name.into(), problem });
        }
        Ok(tensor)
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
