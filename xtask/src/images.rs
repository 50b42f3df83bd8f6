//! The committed GPU images, and the source hashes that tell when one is stale.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::{nvcc, root};

/// A `.cu` file. Its image has a `.sha256` file beside it, with the hash it was built from.
struct Source {
    /// The path below `kernels-cu/`, with forward slashes.
    name: String,
    image: PathBuf,
    /// Covers the flags, the file and all that it includes.
    hash: String,
}

impl Source {
    fn stamp(&self) -> PathBuf {
        self.image.with_extension("sha256")
    }

    fn is_stale(&self) -> bool {
        !self.image.exists()
            || !fs::read_to_string(self.stamp()).is_ok_and(|old| old.trim() == self.hash)
    }
}

fn source_folder() -> PathBuf {
    root().join("kernels-cu")
}

fn image_folder() -> PathBuf {
    root().join("crates/moeloom-kernels/images")
}

fn files_below(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("reading {}", folder.display()))? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files_below(&path, extension)?);
        } else if path.extension().is_some_and(|actual| actual == extension) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// Reads `path` and the files that it includes in quotes.
fn read_with_includes(path: &Path, texts: &mut BTreeMap<PathBuf, String>) -> Result<()> {
    let path = path.canonicalize().with_context(|| format!("reading {}", path.display()))?;
    if texts.contains_key(&path) {
        return Ok(());
    }
    let text = fs::read_to_string(&path)?;
    texts.insert(path.clone(), text.clone());
    let mut included =
        text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next());
    included.try_for_each(|name| read_with_includes(&path.with_file_name(name), texts))
}

fn sources() -> Result<Vec<Source>> {
    let folder = source_folder();
    let describe = |path: PathBuf| {
        let relative = path.strip_prefix(&folder)?;
        let name = relative.to_string_lossy().replace('\\', "/");
        let mut texts = BTreeMap::new();
        read_with_includes(&path, &mut texts)?;
        let mut hasher = Sha256::new_with_prefix(nvcc::flags(&name).join(" "));
        // By line, so that a checkout with other line endings has the same hash.
        for line in texts.values().flat_map(|text| text.lines()) {
            hasher.update(line);
            hasher.update("\n");
        }
        let image = image_folder().join(relative).with_extension("fatbin");
        Ok(Source { name, image, hash: format!("{:x}", hasher.finalize()) })
    };
    files_below(&folder, "cu")?.into_iter().map(describe).collect()
}

/// Images whose source is gone.
fn orphans(sources: &[Source]) -> Result<Vec<PathBuf>> {
    let mut images = files_below(&image_folder(), "fatbin")?;
    images.retain(|image| sources.iter().all(|source| source.image != *image));
    Ok(images)
}

/// Rebuilds the stale images whose source matches a filter, or all stale ones.
pub fn build(filters: &[String]) -> Result<()> {
    let (nvcc, sources) = (nvcc::find()?, sources()?);
    let wanted = |source: &Source| {
        filters.is_empty() || filters.iter().any(|part| source.name.contains(part))
    };
    for source in sources.iter().filter(|source| wanted(source) && source.is_stale()) {
        fs::create_dir_all(source.image.parent().context("an image has a folder")?)?;
        nvcc::compile(&nvcc, &source_folder(), &source.name, &source.image)?;
        fs::write(source.stamp(), format!("{}\n", source.hash))?;
    }
    for image in orphans(&sources)? {
        fs::remove_file(image.with_extension("sha256"))?;
        fs::remove_file(image)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_match_their_sources() {
        let sources = sources().unwrap();
        let stale: Vec<_> =
            sources.iter().filter(|source| source.is_stale()).map(|source| &source.name).collect();
        assert!(stale.is_empty(), "run `cargo xtask build-kernels`: {stale:?} changed");
        assert_eq!(orphans(&sources).unwrap(), Vec::<PathBuf>::new());
    }

    #[test]
    fn images_fit_in_a_published_crate() {
        let bytes: u64 =
            sources().unwrap().iter().map(|source| source.image.metadata().unwrap().len()).sum();
        assert!(bytes < 8_000_000, "the images take {bytes} bytes");
    }
}
