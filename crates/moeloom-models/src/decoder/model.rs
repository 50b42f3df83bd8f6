//! A model's weights, and one pass through its layers.

use moeloom_ops::{
    DType, Device, Tensor, Weights, add_rms_norm, dequantize_rows, linear_into, rms_norm,
    scale_add_into, take_rows,
};

use super::{
    ModelConfig, Pass, attention::Attention, delta::Delta, feed_forward::FeedForward,
    memory::survey, seeded::Seeded, seeded_blocks::SeededBlocks,
};
use crate::{
    Checkpoint, Result,
    loader::{Loader, PREFIXES},
};

const HEAD: &str = "lm_head.weight";

/// A decoder's weights on a device. Any number of [`Sequence`](crate::Sequence)s can share it.
pub struct Model {
    config: ModelConfig,
    dtype: DType,
    embedding: Weights,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Weights,
}

struct Layer {
    norms: [Tensor; 2],
    mixer: Mixer,
    feed_forward: FeedForward,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each layer, and it never moves")]
enum Mixer {
    Attention(Attention),
    Delta(Delta),
}

impl Model {
    /// Loads a checkpoint. `progress` is told the bytes done and the bytes in all.
    ///
    /// The size, and then every tensor's name and shape, are checked before any weight is read. On
    /// the CPU most weights that are quantised or stored in `dtype` stay in the mapped files.
    pub fn load(
        checkpoint: &mut Checkpoint,
        dtype: DType,
        device: &Device,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let config = checkpoint.model_config()?;
        checkpoint.check_fits(dtype, device, 0)?;
        let source = checkpoint.source();
        let total = survey(&config, source, dtype)?;
        // Only the files tell which tensors were left unquantised.
        config.check_room(total, dtype, device, 0)?;
        let (total, mut done) = (total as usize, 0);
        let made = &mut |bytes| {
            done += bytes;
            progress(done, total);
        };
        Self::assemble(&config, &mut Loader { source, dtype, device: Some(device), made })
    }

    /// A model of random weights, for timing an architecture whose checkpoint is not at hand.
    ///
    /// They are cut from `noise`, a vector of deviation 1 that gives the dtype and the device. It
    /// needs 8 values for each row of the tallest tensor. With [`ModelConfig::quantization`], the
    /// large matrices are random blocks of that format.
    pub fn seeded(config: &ModelConfig, noise: &Tensor) -> Result<Self> {
        let (dtype, device) = (noise.dtype(), noise.device());
        config.check_fits(dtype, device, 0)?;
        let source =
            &mut Seeded { noise, made: 0, blocks: config.quantization.map(SeededBlocks::new) };
        Self::assemble(
            config,
            &mut Loader { source, dtype, device: Some(device), made: &mut |_| {} },
        )
    }

    pub(super) fn assemble(config: &ModelConfig, loader: &mut Loader<'_>) -> Result<Self> {
        let mut prefix = PREFIXES[0];
        for candidate in PREFIXES {
            if loader.source.contains(&format!("{candidate}embed_tokens.weight"))? {
                prefix = candidate;
            }
        }
        let norm = |loader: &mut Loader<'_>, name: String| {
            loader.parameters(&name, &[config.hidden], config.norm_factor)
        };
        let table = [config.vocabulary, config.hidden];
        let embedding = loader.whole(&format!("{prefix}embed_tokens.weight"), &table)?;
        let mut layers = Vec::new();
        for (index, &is_recurrent) in config.is_recurrent.iter().enumerate() {
            let layer = &format!("{prefix}layers.{index}.");
            layers.push(Layer {
                norms: [
                    norm(loader, format!("{layer}input_layernorm.weight"))?,
                    norm(loader, format!("{layer}post_attention_layernorm.weight"))?,
                ],
                mixer: if is_recurrent {
                    Mixer::Delta(Delta::load(loader, config, layer)?)
                } else {
                    Mixer::Attention(Attention::load(loader, config, layer)?)
                },
                feed_forward: FeedForward::load(loader, config, layer, index)?,
            });
        }
        let is_tied = config.ties_head && !loader.source.contains(HEAD)?;
        let head = if is_tied { embedding.clone() } else { loader.whole(HEAD, &table)? };
        Ok(Self {
            config: config.clone(),
            dtype: loader.dtype,
            embedding,
            layers,
            norm: norm(loader, format!("{prefix}norm.weight"))?,
            head,
        })
    }

    /// The architecture.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        self.embedding.device()
    }

    /// The dtype of activations, and of weights that are not quantised.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The normalised last hidden states `[T,H]` of `ids [T]`. It advances each layer's `states`.
    pub(super) fn hidden_states(
        &self,
        ids: &Tensor,
        states: &[Vec<Tensor>],
        pass: &mut Pass<'_>,
    ) -> moeloom_ops::Result<Tensor> {
        let ([embedding_scale, residual_scale, _], eps) =
            (self.config.multipliers, self.config.eps);
        let residual = &match &self.embedding {
            Weights::Plain(table) => take_rows(table, ids)?,
            Weights::Quantized(table) => dequantize_rows(table, ids, self.dtype)?,
        };
        if embedding_scale != 1.0 {
            scale_add_into(residual, embedding_scale, None, residual)?;
        }
        let add_and_normalize = |update: Option<&Tensor>, weight: &Tensor| match update {
            Some(update) if residual_scale == 1.0 => add_rms_norm(update, residual, weight, eps),
            _ => {
                update
                    .map(|update| scale_add_into(update, residual_scale, Some(residual), residual))
                    .transpose()?;
                rms_norm(residual, weight, eps)
            }
        };
        let mut update = None;
        for (layer, states) in self.layers.iter().zip(states) {
            let x = add_and_normalize(update.as_ref(), &layer.norms[0])?;
            let mixed = match &layer.mixer {
                Mixer::Attention(attention) => attention.forward(&x, &states[0], pass)?,
                Mixer::Delta(delta) => delta.forward(&x, &states[0], &states[1])?,
            };
            update = Some(
                layer
                    .feed_forward
                    .forward(&add_and_normalize(Some(&mixed), &layer.norms[1])?, pass)?,
            );
        }
        add_and_normalize(update.as_ref(), &self.norm)
    }

    /// The f32 logits `[T,vocabulary]` of hidden states.
    pub(super) fn logits(&self, hidden: &Tensor) -> moeloom_ops::Result<Tensor> {
        let logits =
            Tensor::empty(&[hidden.shape()[0], self.config.vocabulary], DType::F32, self.device())?;
        linear_into(hidden, &self.head, &logits)?;
        if self.config.multipliers[2] != 1.0 {
            scale_add_into(&logits, self.config.multipliers[2], None, &logits)?;
        }
        Ok(logits)
    }
}
