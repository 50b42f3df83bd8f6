//! A seeded layer with its inputs, and its check against the reference.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
};

use super::*;

/// T, H, I, E and k.
pub type Sizes = [usize; 5];

/// Inputs scaled so that outputs are near 1.
#[derive(Clone)]
pub struct LayerCase {
    pub sizes: Sizes,
    pub routing: Routing,
    pub tokens: Tensor,
    pub grad: Tensor,
    pub router: Tensor,
    pub gate_up: Tensor,
    pub down: Tensor,
}

/// The reference's output and gradients.
pub type Expected = (Vec<f64>, reference::LayerGradients);

impl LayerCase {
    pub fn new(sizes: Sizes, dtype: DType, device: &Device) -> Result<Self> {
        let [tokens, hidden, intermediate, experts, top_k] = sizes;
        let mut rng = Rng(sizes.iter().fold(0, |seed, &size| seed * 131 + size as u64));
        let mut tensor = |shape: &[usize], fan_in: usize| {
            let (count, deviation) = (shape.iter().product(), (fan_in.max(1) as f32).powf(-0.5));
            let draw = if dtype == F32 { Rng::values } else { Rng::half_values };
            Tensor::from_f32(&draw(&mut rng, count, deviation), shape, dtype, device)
        };
        Ok(Self {
            sizes,
            routing: RoutingOptions { top_k, renormalize: true }.into(),
            tokens: tensor(&[tokens, hidden], 1)?,
            grad: tensor(&[tokens, hidden], 1)?,
            router: tensor(&[experts, hidden], hidden)?,
            gate_up: tensor(&[experts, 2 * intermediate, hidden], hidden)?,
            down: tensor(&[experts, hidden, intermediate], intermediate)?,
        })
    }

    /// The same case with each tensor passed through `change`.
    pub fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            tokens: change(&self.tokens)?,
            grad: change(&self.grad)?,
            router: change(&self.router)?,
            gate_up: change(&self.gate_up)?,
            down: change(&self.down)?,
            ..self.clone()
        })
    }

    pub fn experts(&self) -> Result<SwiGluExperts> {
        SwiGluExperts::from_fused(self.gate_up.clone(), self.down.clone())
    }

    pub fn layer(&self) -> Result<MoeLayer> {
        MoeLayer::new(self.router.clone(), self.experts()?, self.routing.clone())
    }

    /// The output, then the four gradients.
    pub fn step(&self) -> Result<[Tensor; 5]> {
        let (output, tape) = self.layer()?.forward(&self.tokens)?;
        let MoeGradients { tokens, router, gate_up, down, .. } = tape.backward(&self.grad)?;
        Ok([output, tokens, router, gate_up, down])
    }

    pub fn describe(&self) -> String {
        let tuning = self.tokens.device().tuning();
        format!("T,H,I,E,k = {:?}, {:?}, {tuning:?}", self.sizes, self.tokens)
    }

    /// Calls `body` with the reference's version of this layer.
    pub fn with_reference<T>(&self, body: impl FnOnce(reference::Layer<'_>) -> T) -> T {
        let [_, hidden, intermediate, _, top_k] = self.sizes;
        let [router, gate_up, down] = [&self.router, &self.gate_up, &self.down].map(f64s);
        let experts = reference::Experts {
            hidden,
            intermediate,
            gate_up: &gate_up,
            down: &down,
            variant: Default::default(),
        };
        let options = reference_options(self.routing.weight_options());
        body(reference::Layer { router: &router, experts, top_k, options })
    }

    /// The reference's results for `ids`. They are slow to compute, so all backends share them.
    pub fn expected(&self, ids: &[i64]) -> Arc<Expected> {
        type Key = (Sizes, bool, String, Vec<i64>);
        static KNOWN: Mutex<BTreeMap<Key, Arc<OnceLock<Arc<Expected>>>>> =
            Mutex::new(BTreeMap::new());
        let options = format!("{:?}", self.routing.weight_options());
        let key = (self.sizes, self.tokens.dtype() == F32, options, ids.to_vec());
        let entry = KNOWN.lock().unwrap().entry(key).or_default().clone();
        let (tokens, grad) = (f64s(&self.tokens), f64s(&self.grad));
        let compute = |layer: reference::Layer<'_>| {
            Arc::new((layer.forward(&tokens, ids), layer.backward(&tokens, ids, &grad)))
        };
        entry.get_or_init(|| self.with_reference(compute)).clone()
    }

    /// Checks a forward and a backward pass with the layer's own routing.
    pub fn check(&self) -> Result<()> {
        let (layer, what) = (self.layer()?, self.describe());
        let logits = self.with_reference(|layer| layer.logits(&f64s(&self.tokens)));
        assert_close(&format!("logits, {what}"), &layer.router().logits(&self.tokens)?, &logits);
        let (output, tape) = layer.forward(&self.tokens)?;
        if let Routing::Softmax(_) = self.routing {
            let chosen = ids_of(tape.routing().expert_indices());
            let [.., experts, top_k] = self.sizes;
            let (best, _) = reference::route(&logits, experts, top_k, true);
            for (slot, (&chosen, &best)) in chosen.iter().zip(&best).enumerate() {
                let logit = |id: i64| logits[slot / top_k * experts + id as usize];
                assert!((logit(chosen) - logit(best)).abs() < 1e-4, "slot {slot}, {what}");
            }
        }
        self.check_tape(&output, &tape)?;
        assert_same_bits(&format!("inference, {what}"), &layer.infer(&self.tokens)?, &output);
        Ok(())
    }

    /// Checks `output` and the tape's gradients, given the tape's own ids.
    pub fn check_tape(&self, output: &Tensor, tape: &MoeTape) -> Result<()> {
        let (ids, what) = (ids_of(tape.routing().expert_indices()), self.describe());
        let (expected_output, expected) = &*self.expected(&ids);
        assert_close(&format!("output, {what}"), output, expected_output);
        let gradients = tape.backward(&self.grad)?;
        assert_close(&format!("down's gradient, {what}"), &gradients.down, &expected.down);
        assert_close(&format!("gate_up's gradient, {what}"), &gradients.gate_up, &expected.gate_up);
        assert_close(&format!("router's gradient, {what}"), &gradients.router, &expected.router);
        assert_close(&format!("tokens' gradient, {what}"), &gradients.tokens, &expected.tokens);
        for idle in (0..self.sizes[3]).filter(|&expert| !ids.contains(&(expert as i64))).take(4) {
            assert_zeros("an idle expert's gate_up", &gradients.gate_up.select(0, idle)?);
            assert_zeros("an idle expert's down", &gradients.down.select(0, idle)?);
        }
        Ok(())
    }
}

pub fn reference_options(options: RouterWeightOptions) -> reference::WeightOptions {
    let scoring = match options.scoring {
        RouterScoring::Softmax => reference::Scoring::Softmax,
        RouterScoring::Sigmoid => reference::Scoring::Sigmoid,
    };
    reference::WeightOptions {
        scoring,
        renormalize: options.renormalize,
        scale: options.scale.into(),
    }
}

/// Two results of [`LayerCase::step`] have the same bits.
#[track_caller]
pub fn assert_same_step(what: &str, actual: &[Tensor; 5], expected: &[Tensor; 5]) {
    let names = ["output", "tokens", "router", "gate_up", "down"];
    for ((name, actual), expected) in names.iter().zip(actual).zip(expected) {
        assert_same_bits(&format!("{name}, {what}"), actual, expected);
    }
}
