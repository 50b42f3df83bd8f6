//! Building a tokenizer from the vocabulary in a GGUF file.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::{
    AddedToken, SplitDelimiterBehavior,
    models::bpe::{BPE, Vocab},
    normalizers::NFC,
    pre_tokenizers::{
        byte_level::ByteLevel,
        sequence::Sequence,
        split::{Split, SplitPattern},
    },
    processors::template::TemplateProcessing,
};

use super::Tokenizer;
use crate::gguf::Gguf;

const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
/// The time to add tokens of those two types grows with the square of their number.
const MOST_ADDED: usize = 8192;

/// The special tokens that a chat template may use, and what the file calls them.
const SPECIAL_TOKENS: [(&str, &str); 4] =
    [("bos", "bos"), ("eos", "eos"), ("pad", "padding"), ("unk", "unknown")];
/// Qwen ends on either of these, but its files have room for only one id.
const END_TEXTS: [&str; 2] = ["<|im_end|>", "<|endoftext|>"];

fn optional<T: DeserializeOwned>(file: &Gguf, key: &str) -> Result<Option<T>, String> {
    let key = format!("tokenizer.{key}");
    serde_json::from_value(file.array(&key)).map_err(|error| format!("`{key}`: {error}"))
}

fn required<T: DeserializeOwned>(file: &Gguf, key: &str) -> Result<T, String> {
    optional(file, key)?.ok_or_else(|| format!("`tokenizer.{key}` is missing"))
}

pub(super) fn is_present(file: &Gguf) -> bool {
    let model = file.value("tokenizer.ggml.model");
    !(model.is_null() || model == "none" || model == "no_vocab")
}

/// The tokens that end a text or a turn.
pub(crate) fn end_tokens(file: &Gguf) -> Result<Vec<u32>, String> {
    let mut ids = Vec::new();
    for kind in ["eos", "eot", "eom"] {
        ids.extend(optional::<u32>(file, &format!("ggml.{kind}_token_id"))?);
    }
    let tokens: Vec<String> = optional(file, "ggml.tokens")?.unwrap_or_default();
    let named = tokens.iter().zip(0..).filter(|(token, _)| END_TEXTS.contains(&token.as_str()));
    ids.extend(named.map(|(_, id)| id));
    Ok(ids)
}

pub(super) fn build(file: &Gguf) -> tokenizers::Result<Tokenizer> {
    let model: String = required(file, "ggml.model")?;
    if model != "gpt2" {
        return Err(format!("the tokenizer is {model:?}, but only \"gpt2\" is supported").into());
    }
    let words = word_pattern(&required::<String>(file, "ggml.pre")?)?;
    let tokens: Vec<String> = required(file, "ggml.tokens")?;
    let kinds: Vec<i32> = required(file, "ggml.token_type")?;
    if kinds.len() != tokens.len() {
        return Err(format!("{} tokens have {} types", tokens.len(), kinds.len()).into());
    }
    let mut inner =
        tokenizers::Tokenizer::new(byte_pairs(&tokens, required(file, "ggml.merges")?)?);
    let bytes = ByteLevel::new(false, false, words.is_none());
    inner.with_decoder(Some(bytes));
    match words {
        None => inner.with_pre_tokenizer(Some(bytes)),
        Some(words) => {
            let split =
                Split::new(SplitPattern::Regex(words), SplitDelimiterBehavior::Isolated, false)?;
            inner
                .with_normalizer(Some(NFC))
                .with_pre_tokenizer(Some(Sequence::new(vec![split.into(), bytes.into()])))
        }
    };
    let added = tokens.iter().zip(kinds).filter(|(_, kind)| [CONTROL, USER_DEFINED].contains(kind));
    let added =
        added.map(|(token, kind)| AddedToken::from(token, kind == CONTROL).normalized(false));
    let added: Vec<_> = added.take(MOST_ADDED + 1).collect();
    if added.len() > MOST_ADDED {
        return Err(format!("its special tokens are over the limit of {MOST_ADDED}").into());
    }
    inner.add_tokens(&added);

    let special = |kind: &str| -> Result<Option<(&str, u32)>, String> {
        let Some(id) = optional::<u32>(file, &format!("ggml.{kind}_token_id"))? else {
            return Ok(None);
        };
        let absent = || format!("the {kind} token, {id}, is not in the vocabulary");
        Ok(Some((tokens.get(id as usize).ok_or_else(absent)?, id)))
    };
    let mut settings = Value::Null;
    for (name, kind) in SPECIAL_TOKENS {
        settings[format!("{name}_token")] = json!(special(kind)?.map(|(text, _)| text));
    }
    if let (Some(true), Some((_, id))) = (optional(file, "ggml.add_bos_token")?, special("bos")?) {
        let mut opening = TemplateProcessing::builder();
        opening.try_single("bos $A")?.special_tokens(vec![("bos", id)]);
        inner.with_post_processor(Some(opening.build()?));
    }
    Ok(Tokenizer { inner, settings, template: optional(file, "chat_template")? })
}

/// How a pre-tokenizer cuts text into words, unless it is GPT-2's way.
///
/// Granite's files say `refact`, for which llama.cpp also cuts at digits. Granite's own tokenizer
/// does not, and the two differ on runs of spaces before a digit.
fn word_pattern(name: &str) -> Result<Option<String>, String> {
    let letter = match name {
        "gpt-2" | "refact" => return Ok(None),
        "qwen2" => r"\p{L}",
        "qwen35" => r"\p{L}\p{M}",
        _ => {
            return Err(format!(
                "the pre-tokenizer is {name:?}, expected gpt-2, refact, qwen2 or qwen35"
            ));
        }
    };
    let alternatives = [
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        &format!(r"[^\r\n\p{{L}}\p{{N}}]?[{letter}]+"),
        r"\p{N}",
        &format!(r" ?[^\s{letter}\p{{N}}]+[\r\n]*"),
        r"\s*[\r\n]+|\s+(?!\S)|\s+",
    ];
    Ok(Some(alternatives.join("|")))
}

fn byte_pairs(tokens: &[String], merges: Vec<String>) -> tokenizers::Result<BPE> {
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();
    let pair = |merge: String| match merge.split_once(' ') {
        Some((left, right)) if vocabulary.contains_key(&[left, right].concat()) => {
            Ok((left.to_owned(), right.to_owned()))
        }
        _ => Err(format!("the merge {merge:?} is not two parts of a token")),
    };
    let merges = merges.into_iter().map(pair).collect::<Result<_, _>>()?;
    BPE::builder().vocab_and_merges(vocabulary, merges).build()
}
