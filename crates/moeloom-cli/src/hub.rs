//! Checkpoints by folder or by Hugging Face id, through the cache that other hub clients share.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use moeloom_core::{DType, Device};
use moeloom_models::{Checkpoint, Error, Files, Model};
use ureq::{
    Agent, Body,
    config::RedirectAuthHeaders,
    http::{Response, StatusCode},
    tls::{RootCerts, TlsConfig},
};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Opens `model`: a path if it exists, and otherwise an id of the form `owner/name`.
pub fn open_checkpoint(model: &Path) -> Result<Checkpoint> {
    if model.exists() {
        return Ok(Checkpoint::open(model)?);
    }
    let is_gguf = model.extension().is_some_and(|extension| extension == "gguf");
    ensure!(!is_gguf, "there is no file {}", model.display());
    let Some(id) = model.to_str().filter(|id| is_hub_id(id)) else {
        bail!("{} is neither a folder nor a hub id of the form owner/name", model.display());
    };
    Ok(Checkpoint::from_files(Box::new(HubModel::new(id)?))?)
}

/// Loads a model behind a progress bar, once it is known to fit with a sequence of `tokens` tokens.
pub fn load_model(
    checkpoint: &mut Checkpoint,
    dtype: DType,
    device: &Device,
    tokens: usize,
) -> Result<Model> {
    let limit = checkpoint.model_config()?.context;
    ensure!(tokens <= limit, Error::TooLong { tokens, limit });
    checkpoint.check_fits(dtype, device, tokens)?;
    let bar = byte_bar("loading", 0)?;
    let model = Model::load(checkpoint, dtype, device, &mut |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    })?;
    bar.finish_and_clear();
    Ok(model)
}

fn is_hub_id(text: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// One model on the hub. All of its files come from the commit at which the first was fetched.
struct HubModel {
    id: String,
    /// Its folder in the cache.
    folder: PathBuf,
    token_file: PathBuf,
}

impl HubModel {
    fn new(id: &str) -> Result<Self> {
        let caches = setting("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")));
        let home =
            setting("HF_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("huggingface")));
        let home = home.context("there is no home folder for the hub's cache: set HF_HOME")?;
        let cache = setting("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
        let folder = cache.join(format!("models--{}", id.replace('/', "--")));
        Ok(Self { id: id.into(), folder, token_file: home.join("token") })
    }

    fn commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    fn cached(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    /// The file at a commit from byte `start` on, or with no commit the headers of the latest file.
    /// `None` means that the model has no such file.
    fn request(
        &self,
        commit: Option<&str>,
        name: &str,
        start: u64,
    ) -> Result<Option<Response<Body>>> {
        let endpoint = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let revision = commit.unwrap_or("main");
        let url =
            format!("{}/{}/resolve/{revision}/{name}", endpoint.trim_end_matches('/'), self.id);
        let mut request = if commit.is_some() { agent().get(url) } else { agent().head(url) };
        if let Some(token) =
            setting("HF_TOKEN").or_else(|| fs::read_to_string(&self.token_file).ok())
        {
            request = request.header("authorization", format!("Bearer {}", token.trim()));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let response = request.call().with_context(|| format!("cannot reach {endpoint}"))?;
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(Some(response)),
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::RANGE_NOT_SATISFIABLE if start > 0 => self.request(commit, name, 0),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                bail!(
                    "there is no such folder or public model; a private or gated one needs HF_TOKEN"
                )
            }
            status => bail!("the hub answered {status}"),
        }
    }

    /// Asks which commit `name` now comes from, and records it.
    fn pin_commit(&self, name: &str) -> Result<Option<String>> {
        let Some(response) = self.request(None, name, 0)? else { return Ok(None) };
        let commit =
            response.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
        let commit =
            commit.filter(|commit| is_commit(commit)).context("the answer names no commit")?;
        let refs = self.folder.join("refs");
        let recorded =
            fs::create_dir_all(&refs).and_then(|()| fs::write(refs.join("main"), commit));
        recorded.with_context(|| format!("cannot write to {}", refs.display()))?;
        Ok(Some(commit.into()))
    }

    fn download(&self, name: &str) -> Result<Option<PathBuf>> {
        let offline = setting("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase()));
        ensure!(!offline, "it is not in the cache, and HF_HUB_OFFLINE is set");
        let Some(commit) =
            self.commit().map_or_else(|| self.pin_commit(name), |commit| Ok(Some(commit)))?
        else {
            return Ok(None);
        };
        let path = self.cached(&commit, name);
        let partial = path.with_added_extension("incomplete");
        let mut file =
            open_locked(&partial).with_context(|| format!("cannot write {}", partial.display()))?;
        if path.exists() {
            // Another process finished it while this one waited for the lock.
            return Ok(Some(path));
        }
        let Some(response) = self.request(Some(&commit), name, file.metadata()?.len())? else {
            fs::remove_file(partial)?;
            return Ok(None);
        };
        if response.status() == StatusCode::OK {
            file.set_len(0)?;
        }
        let (done, body) = (file.metadata()?.len(), response.into_body());
        let bar = byte_bar(name, done + body.content_length().unwrap_or(0))?.with_position(done);
        io::copy(&mut bar.wrap_read(body.into_reader()), &mut file)
            .context("the download stopped; run again to resume it")?;
        file.sync_all()?;
        fs::rename(partial, &path)?;
        Ok(Some(path))
    }
}

impl Files for HubModel {
    fn name(&self) -> String {
        format!("the hub's {}", self.id)
    }

    fn local(&self, name: &str) -> Option<PathBuf> {
        Some(self.cached(&self.commit()?, name)).filter(|path| path.exists())
    }

    fn fetch(&self, name: &str) -> moeloom_models::Result<Option<PathBuf>> {
        self.download(name).map_err(|error| Error::Fetch {
            checkpoint: self.id.clone(),
            name: name.into(),
            reason: format!("{error:#}"),
        })
    }
}

/// A progress bar on standard error, which shows only on a terminal.
fn byte_bar(label: &str, bytes: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
    )?;
    Ok(ProgressBar::new(bytes).with_style(style).with_message(label.to_owned()))
}

fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|digit| digit.is_ascii_hexdigit())
}

/// Opens a file for appending, once no other process is downloading into it.
fn open_locked(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().create(true).append(true).open(path)?;
    file.lock().map(|()| file)
}

/// A client that trusts the system's certificates, and keeps the token from other hosts.
fn agent() -> Agent {
    #[allow(
        deprecated,
        reason = "public weights need no post-quantum key exchange, which ring lacks"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider);
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("moeloom/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(TIMEOUT))
        .timeout_recv_response(Some(TIMEOUT))
        .build()
        .into()
}
