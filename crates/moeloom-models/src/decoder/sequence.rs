//! One text being read and written by a model.

use moeloom_ops::{DType, Device, Tensor, argmax_into, argmax_pair, increment};

use super::{Model, Pass};
use crate::{Error, Result};

/// Tokens in one pass of a prefill. More give each expert more rows, and take more scratch memory.
const CPU_CHUNK: usize = 1024;
const GPU_CHUNK: usize = 8192;

/// A sequence of tokens, with its KV caches and recurrent states.
///
/// Calls to [`extend`](Self::extend) and [`next_token`](Self::next_token) can alternate freely. One
/// that is refused changes nothing; after a device's failure, [`clear`](Self::clear) the sequence.
pub struct Sequence<'m> {
    stepper: Stepper<'m>,
    #[cfg(feature = "cuda")]
    graph: Option<moeloom_ops::cuda::Graph>,
    chunk: usize,
    /// The tokens that the layers have seen.
    seen: usize,
    /// A token that was handed out, and that the layers have yet to see.
    pending: Option<u32>,
}

/// All that a decoding step reads and writes, which stays on the device.
struct Stepper<'m> {
    model: &'m Model,
    capacity: usize,
    states: Vec<Vec<Tensor>>,
    /// i32 `[1]`: the most likely next token.
    token: Tensor,
    /// u32 `[2]`: that token's position, and the length with it.
    cursor: Tensor,
}

impl Stepper<'_> {
    fn step(&self) -> moeloom_ops::Result<()> {
        let (positions, length) = (&self.cursor.narrow(0, 0, 1)?, &self.cursor.narrow(0, 1, 1)?);
        let pass = &mut Pass {
            positions,
            visible: self.capacity,
            length: Some(length),
            chosen_experts: None,
        };
        let hidden = self.model.hidden_states(&self.token, &self.states, pass)?;
        increment(&self.cursor)?;
        argmax_into(&self.model.logits(&hidden)?, &self.token)
    }
}

impl<'m> Sequence<'m> {
    /// An empty sequence with room for `capacity` tokens. On a GPU it captures the decoding step.
    pub fn new(model: &'m Model, capacity: usize) -> Result<Self> {
        let (config, device) = (model.config(), model.device());
        if capacity > config.context {
            return Err(Error::TooLong { tokens: capacity, limit: config.context });
        }
        let of_layer = |shapes: Vec<(Vec<usize>, DType)>| {
            shapes.iter().map(|(shape, dtype)| Tensor::zeros(shape, *dtype, device)).collect()
        };
        let states = config
            .state_shapes(model.dtype(), capacity)
            .into_iter()
            .map(of_layer)
            .collect::<moeloom_ops::Result<_>>()?;
        let (token, cursor) =
            (Tensor::zeros(&[1], DType::I32, device)?, Tensor::zeros(&[2], DType::U32, device)?);
        let stepper = Stepper { model, capacity, states, token, cursor };
        Ok(Self {
            #[cfg(feature = "cuda")]
            graph: device
                .as_cuda()
                .map(|cuda| cuda.capture(|| stepper.step()))
                .transpose()?
                .map(|(graph, ())| graph),
            stepper,
            chunk: if device.is_cpu() { CPU_CHUNK } else { GPU_CHUNK },
            seen: 0,
            pending: None,
        })
    }

    /// The tokens so far, those from [`next_token`](Self::next_token) included.
    pub fn len(&self) -> usize {
        self.seen + usize::from(self.pending.is_some())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Sets the most tokens in one pass of a prefill, which trades memory for speed.
    pub fn set_chunk(&mut self, tokens: usize) {
        self.chunk = tokens.max(1);
    }

    /// Forgets every token.
    pub fn clear(&mut self) -> Result<()> {
        (self.seen, self.pending) = (0, None);
        Ok(self.stepper.states.iter().flatten().try_for_each(|state| state.fill_bytes(0))?)
    }

    /// Appends `ids`.
    pub fn extend(&mut self, ids: &[u32]) -> Result<()> {
        self.prefill(ids, None, &mut |_| Ok(()))
    }

    /// Appends `ids`, and gives the logits after each of them: f32 `[ids, vocabulary]` on the CPU.
    pub fn extend_with_logits(&mut self, ids: &[u32]) -> Result<Tensor> {
        /// Bounds the logits that are on the device at once.
        const ROWS: usize = 256;
        let (model, mut done) = (self.stepper.model, 0);
        self.check_room(ids)?;
        let all =
            Tensor::empty(&[ids.len(), model.config().vocabulary], DType::F32, &Device::cpu())?;
        self.prefill(ids, None, &mut |hidden| {
            for start in (0..hidden.shape()[0]).step_by(ROWS) {
                let rows = ROWS.min(hidden.shape()[0] - start);
                all.narrow(0, done, rows)?
                    .write_bytes(&model.logits(&hidden.narrow(0, start, rows)?)?.to_bytes()?)?;
                done += rows;
            }
            Ok(())
        })?;
        Ok(all)
    }

    /// Appends `ids`, and counts how many of them chose each expert, in each layer that has experts.
    pub fn extend_with_expert_loads(&mut self, ids: &[u32]) -> Result<Vec<Vec<usize>>> {
        let mut chosen = Vec::new();
        self.prefill(ids, Some(&mut chosen), &mut |_| Ok(()))?;
        let experts = self.stepper.model.config().moe.as_ref().map_or(0, |moe| moe.experts);
        let mut loads = vec![vec![0; experts]; chosen.len() / ids.len().div_ceil(self.chunk)];
        let layers = (0..loads.len()).cycle();
        for (layer, ids) in layers.zip(chosen) {
            ids.to_vec::<u32>()?.into_iter().for_each(|id| loads[layer][id as usize] += 1);
        }
        Ok(loads)
    }

    /// Appends the most likely next token, and returns it.
    pub fn next_token(&mut self) -> Result<u32> {
        if self.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        self.check_room(&[0])?;
        self.catch_up()?;
        let token = self.stepper.token.to_vec::<i32>()?[0].cast_unsigned();
        Ok(*self.pending.insert(token))
    }

    fn check_room(&self, ids: &[u32]) -> Result<()> {
        self.stepper.model.config().check_tokens(ids)?;
        let (tokens, limit) = (self.len() + ids.len(), self.stepper.capacity);
        if tokens > limit { Err(Error::TooLong { tokens, limit }) } else { Ok(()) }
    }

    /// Shows the layers the pending token, which is still on the device.
    fn catch_up(&mut self) -> Result<()> {
        if self.pending.take().is_none() {
            return Ok(());
        }
        self.seen += 1;
        #[cfg(feature = "cuda")]
        if let Some(graph) = &self.graph {
            return Ok(graph.replay()?);
        }
        Ok(self.stepper.step()?)
    }

    /// Calls `each_chunk` with the last hidden states of each chunk of `ids`.
    fn prefill(
        &mut self,
        ids: &[u32],
        mut chosen_experts: Option<&mut Vec<Tensor>>,
        each_chunk: &mut dyn FnMut(&Tensor) -> moeloom_ops::Result<()>,
    ) -> Result<()> {
        self.check_room(ids)?;
        self.catch_up()?;
        let Stepper { model, states, token, cursor, .. } = &self.stepper;
        let (upload, end) = (
            |words: &[u32]| Tensor::from_slice(words, &[words.len()], model.device()),
            self.seen + ids.len(),
        );
        cursor.write_slice(&[end as u32, end as u32 + 1])?;
        for chunk in ids.chunks(self.chunk) {
            let visible = self.seen + chunk.len();
            let positions = &upload(&(self.seen as u32..visible as u32).collect::<Vec<_>>())?;
            let pass = &mut Pass {
                positions,
                visible,
                length: None,
                chosen_experts: chosen_experts.as_deref_mut(),
            };
            let hidden = model.hidden_states(&upload(chunk)?, states, pass)?;
            self.seen = visible;
            each_chunk(&hidden)?;
            if visible == end {
                let logits = model.logits(&hidden.narrow(0, chunk.len() - 1, 1)?)?;
                argmax_into(&logits, token)?;
                if !argmax_pair(&logits)?.to_vec::<f32>()?[0].is_finite() {
                    return Err(Error::NotFinite { dtype: model.dtype() });
                }
            }
        }
        Ok(())
    }
}
