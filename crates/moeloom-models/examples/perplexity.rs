//! A model's perplexity on a text, counted as `llama-perplexity -c 512` counts it.
//!
//! The text is cut into chunks. Each starts afresh, and only its second half is scored.

use std::{env, error::Error, fs};

use moeloom_models::{Checkpoint, Model, Sequence, Tokenizer};
use moeloom_ops::{DType, Device};

const CHUNK: usize = 512;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [model, text, chunks] = &arguments[..] else {
        return Err("usage: perplexity MODEL TEXT_FILE CHUNKS".into());
    };
    let mut checkpoint = Checkpoint::open(model)?;
    let ids = Tokenizer::read(&checkpoint)?.encode(&fs::read_to_string(text)?)?;
    let model = Model::load(&mut checkpoint, DType::BF16, &Device::auto(), &mut |_, _| {})?;
    let mut sequence = Sequence::new(&model, CHUNK)?;

    let (mut surprise, mut scored) = (0.0, 0);
    for chunk in ids.chunks_exact(CHUNK).take(chunks.parse()?) {
        let (context, rest) = chunk.split_at(CHUNK / 2);
        sequence.clear()?;
        sequence.extend(context)?;
        let logits = sequence.extend_with_logits(rest)?.to_vec::<f32>()?;
        for (row, &next) in logits.chunks(model.config().vocabulary).zip(&rest[1..]) {
            let odds = |&logit: &f32| f64::from(logit - row[next as usize]).exp();
            surprise += row.iter().map(odds).sum::<f64>().ln();
            scored += 1;
        }
        println!("{scored} tokens: {:.4}", (surprise / f64::from(scored)).exp());
    }
    if scored == 0 { Err(format!("no whole chunk of {CHUNK} tokens").into()) } else { Ok(()) }
}
