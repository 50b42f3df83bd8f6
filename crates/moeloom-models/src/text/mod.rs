//! Text to tokens and back, with a checkpoint's own tokenizer and chat template.

mod chat;
pub(crate) mod vocabulary;

use std::{fs, path::PathBuf};

use serde_json::Value;

use self::chat::render;
use crate::{Checkpoint, Error, Result, checkpoint::Store, folder::Folder};

/// A checkpoint's tokenizer and chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// `tokenizer_config.json`, or null.
    settings: Value,
    template: Option<String>,
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Text(format!("the tokenizer failed: {error}"))
}

impl Tokenizer {
    /// Reads a GGUF file's vocabulary and template, or else `tokenizer.json` and any
    /// `tokenizer_config.json` and `chat_template.jinja`.
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        match &checkpoint.store {
            Store::Folder(folder) => Self::from_folder(folder),
            Store::Gguf(file) if vocabulary::is_present(file) => {
                vocabulary::build(file).map_err(|problem| file.error(problem))
            }
            Store::Gguf(file) => Err(Error::MissingFile {
                checkpoint: file.path().display().to_string(),
                name: "tokenizer".into(),
            }),
        }
    }

    fn from_folder(checkpoint: &Folder) -> Result<Self> {
        let path = checkpoint.file("tokenizer.json")?;
        let mut inner =
            tokenizers::Tokenizer::from_file(&path).map_err(|error| Error::file(&path, error))?;
        // A tokenizer that was saved from training may be set to cut or pad what it encodes.
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        let settings = checkpoint.optional_json("tokenizer_config.json")?;
        let template = match &settings["chat_template"] {
            Value::String(template) => Some(template.clone()),
            Value::Array(named) => {
                let default = named.iter().find(|template| template["name"] == "default");
                default.and_then(|template| template["template"].as_str()).map(String::from)
            }
            _ => None,
        };
        let read =
            |path: PathBuf| fs::read_to_string(&path).map_err(|error| Error::file(&path, error));
        // A template in its own file wins. It is not fetched if the settings have one.
        let own_file = if template.is_some() {
            checkpoint.local_file(chat::FILE)
        } else {
            checkpoint.optional_file(chat::FILE)?
        };
        Ok(Self { inner, settings, template: own_file.map(read).transpose()?.or(template) })
    }

    /// The token that ends a turn, if the settings name one.
    pub fn end_token(&self) -> Option<u32> {
        self.inner.token_to_id(chat::special_token(&self.settings, "eos_token")?)
    }

    /// The tokens of `text` as it stands. Special tokens that are spelt out in it count as such.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, true).map_err(failed)?.get_ids().into())
    }

    /// The tokens of a chat in which a user says `message` and the assistant is about to answer.
    ///
    /// The message stays text, even where it spells out a special token.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        let template = self
            .template
            .as_deref()
            .ok_or_else(|| Error::Text("the checkpoint has no chat template".into()))?;
        let encode = |tokenizer: &tokenizers::Tokenizer, text: &str| -> Result<Vec<u32>> {
            Ok(tokenizer.encode_fast(text, false).map_err(failed)?.get_ids().into())
        };
        let chat = render(template, &self.settings, message)?;
        let added = self.inner.get_added_tokens_decoder();
        if !added.values().any(|token| token.special && message.contains(&token.content)) {
            return encode(&self.inner, &chat);
        }

        const MARK: &str = "\u{E000}message\u{E000}";
        let frame = render(template, &self.settings, MARK)?;
        let parts = frame.split_once(MARK).and_then(|(before, after)| {
            Some([before, chat.strip_prefix(before)?.strip_suffix(after)?, after])
        });
        let unplaced = || {
            Error::Text("the message spells out a special token, and the chat template does not keep it apart".into())
        };
        let [before, message, after] = parts.ok_or_else(unplaced)?;
        let mut literal = self.inner.clone();
        literal.set_encode_special_tokens(true);
        Ok([encode(&self.inner, before)?, encode(&literal, message)?, encode(&self.inner, after)?]
            .concat())
    }

    /// The text of `ids`, without special tokens. Broken UTF-8 becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(failed)
    }

    /// A decoder for tokens that arrive one at a time.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream { tokenizer: self, ids: Vec::new(), shown: 0 }
    }
}

/// Turns tokens into text as they arrive, holding back a character until all of its bytes are there.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The last tokens that were shown, which can affect the spacing of the next, then those held back.
    ids: Vec<u32>,
    shown: usize,
}

impl TextStream<'_> {
    /// The text that `id` completes, which may be empty.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let text = self.held_back()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.shown);
        self.shown = self.ids.len();
        Ok(text)
    }

    /// The text that has not been given out yet: at the end, an unfinished character.
    pub fn held_back(&self) -> Result<String> {
        let (before, all) =
            (self.tokenizer.decode(&self.ids[..self.shown])?, self.tokenizer.decode(&self.ids)?);
        Ok(all.strip_prefix(&before).unwrap_or(&all).into())
    }
}
