//! `moeloom generate`: streams a model's greedy continuation of a prompt.

use std::{
    io::{self, Write},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use moeloom_models::{Checkpoint, Error, Sequence, Tokenizer, write_tensors};
use serde_json::json;

use crate::{
    hub::{load_model, open_checkpoint},
    options::{Target, check_destination},
};

/// Continue a prompt greedily with a whole model
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The checkpoint: a folder, a GGUF file, or a Hugging Face id
    #[arg(long, value_name = "DIR|FILE|HUB_ID")]
    model: PathBuf,
    /// What the user says
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt as token ids, such as 1,2,3. This needs no tokenizer
    #[arg(long, value_name = "IDS", group = "input", value_delimiter = ',')]
    prompt_ids: Vec<u32>,
    /// Continue the prompt as it stands, without the chat template
    #[arg(long)]
    raw: bool,
    /// Stop after this many tokens, if the model has not ended by then
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// Print one JSON object at the end, with the ids, the text and the speeds
    #[arg(long)]
    json: bool,
    /// Write `logits` [prompt tokens, vocabulary] to a safetensors file
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let (device, dtype) = (args.target.device()?, args.target.dtype);
    args.logits
        .as_deref()
        .map(|path| check_destination("--logits", path, Some(&args.model)))
        .transpose()?;
    let mut checkpoint = open_checkpoint(&args.model)?;
    let config = checkpoint.model_config()?;
    let (tokenizer, prompt) = read_prompt(args, &checkpoint)?;
    config.check_tokens(&prompt)?;
    let mut end_tokens = checkpoint.end_tokens()?;
    end_tokens.extend(tokenizer.as_ref().and_then(Tokenizer::end_token));
    let capacity = prompt.len().saturating_add(args.max_tokens).min(config.context);
    let model = load_model(&mut checkpoint, dtype, &device, capacity)?;

    let mut sequence = Sequence::new(&model, capacity)?;
    let start = Instant::now();
    let logits = match args.logits {
        Some(_) => Some(sequence.extend_with_logits(&prompt)?),
        None => sequence.extend(&prompt).map(|()| None)?,
    };
    let prefill = rate(prompt.len(), start.elapsed());
    if let Some((path, logits)) = args.logits.as_ref().zip(logits) {
        write_tensors(path, [("logits", &logits)])?;
    }

    let (out, mut stream) = (&mut io::stdout().lock(), tokenizer.as_ref().map(Tokenizer::stream));
    let (start, mut ids, mut stop) = (Instant::now(), Vec::new(), "max_tokens");
    while ids.len() < args.max_tokens {
        if sequence.len() == capacity {
            stop = "context";
            break;
        }
        let id = sequence.next_token()?;
        ids.push(id);
        if end_tokens.contains(&id) {
            stop = "end_token";
            break;
        }
        if !args.json {
            let bare = || Ok(format!("{}{id}", if ids.len() > 1 { "," } else { "" }));
            write!(out, "{}", stream.as_mut().map_or_else(bare, |stream| stream.push(id))?)?;
            out.flush()?;
        }
    }
    // The prefill chose the first token.
    let decode = rate(ids.len().saturating_sub(1), start.elapsed());

    if args.json {
        let spoken = &ids[..ids.len() - usize::from(stop == "end_token")];
        let report = json!({
            "prompt_ids": prompt, "ids": ids, "text": tokenizer.as_ref().map(|tokenizer| tokenizer.decode(spoken)).transpose()?,
            "stop": stop, "prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode,
            "device": device.to_string(), "dtype": dtype.name(),
        });
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(out, "{}", stream.map(|stream| stream.held_back()).transpose()?.unwrap_or_default())?;
    let speed = |rate: Option<f64>| rate.map(|rate| format!(" at {rate}/s")).unwrap_or_default();
    let remark = if stop == "context" { "; stopped as the context is full" } else { "" };
    let counts = format!(
        "read {} tokens{}, wrote {}{}",
        prompt.len(),
        speed(prefill),
        ids.len(),
        speed(decode)
    );
    Ok(writeln!(io::stderr(), "{counts} on {device} in {dtype}{remark}")?)
}

/// The tokenizer, which only `--prompt-ids` can do without, and the prompt's tokens.
fn read_prompt(args: &Args, checkpoint: &Checkpoint) -> Result<(Option<Tokenizer>, Vec<u32>)> {
    let (tokenizer, text) = match (Tokenizer::read(checkpoint), &args.prompt) {
        (Err(Error::MissingFile { .. }), None) => return Ok((None, args.prompt_ids.clone())),
        (tokenizer, None) => return Ok((Some(tokenizer?), args.prompt_ids.clone())),
        (tokenizer, Some(text)) => (tokenizer?, text),
    };
    let ids = if args.raw {
        tokenizer.encode(text)?
    } else {
        tokenizer.encode_chat(text).context("--raw would skip the chat template")?
    };
    Ok((Some(tokenizer), ids))
}

/// Tokens each second, to one decimal.
fn rate(tokens: usize, time: Duration) -> Option<f64> {
    (tokens > 0).then(|| (tokens as f64 / time.as_secs_f64() * 10.0).round() / 10.0)
}
