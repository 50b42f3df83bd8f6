//! Trains two stacked layers to imitate a fixed one, until the loss has fallen to a tenth.
//!
//! Run it with `cargo run --release -p moeloom-autograd --example train`.

use moeloom_autograd::{
    Device, Error, MoeGradients, MoeLayer, Result, RoutingOptions, SwiGluExperts, Tensor,
};

const TOKENS: usize = 128;
const HIDDEN: usize = 32;
const INTERMEDIATE: usize = 32;
const EXPERTS: usize = 4;
const LEARNING_RATE: f32 = 0.05;
const MOST_STEPS: usize = 2000;

/// Seeded uniform values with the given variance.
fn random(seed: &mut u64, shape: &[usize], variance: f32, device: &Device) -> Result<Tensor> {
    let next = |_| {
        *seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        ((*seed >> 40) as f32 / (1 << 23) as f32 - 1.0) * (3.0 * variance).sqrt()
    };
    let values: Vec<f32> = (0..shape.iter().product()).map(next).collect();
    Tensor::from_slice(&values, shape, device)
}

/// A layer, and the weights that it shares with the optimiser.
struct Trainable {
    layer: MoeLayer,
    weights: [Tensor; 3],
}

impl Trainable {
    fn new(seed: &mut u64, device: &Device) -> Result<Self> {
        let mut weight = |shape: &[usize]| random(seed, shape, 1.0 / HIDDEN as f32, device);
        let router = weight(&[EXPERTS, HIDDEN])?;
        let gate_up = weight(&[EXPERTS, 2 * INTERMEDIATE, HIDDEN])?;
        let down = weight(&[EXPERTS, HIDDEN, INTERMEDIATE])?;
        let experts = SwiGluExperts::from_fused(gate_up.clone(), down.clone())?;
        let routing = RoutingOptions { top_k: 2, renormalize: true };
        Ok(Self {
            layer: MoeLayer::new(router.clone(), experts, routing)?,
            weights: [router, gate_up, down],
        })
    }

    /// One step of gradient descent, in place.
    fn update(&self, gradients: &MoeGradients) -> Result<()> {
        let gradients = [&gradients.router, &gradients.gate_up, &gradients.down];
        for (weight, gradient) in self.weights.iter().zip(gradients) {
            let pairs = weight.to_f32()?.into_iter().zip(gradient.to_f32()?);
            weight.write_slice(&pairs.map(|(w, g)| w - LEARNING_RATE * g).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let (device, seed) = (Device::auto(), &mut 1);
    let tokens = random(seed, &[TOKENS, HIDDEN], 1.0, &device)?;
    let target = Trainable::new(seed, &device)?.layer.infer(&tokens)?.to_f32()?;
    let (first, second) = (Trainable::new(seed, &device)?, Trainable::new(seed, &device)?);

    let mut initial_loss = None;
    for step in 0..MOST_STEPS {
        let (middle, first_tape) = first.layer.forward(&tokens)?;
        let (output, second_tape) = second.layer.forward(&middle)?;

        // The loss is the mean over tokens of the squared error.
        let errors: Vec<f32> = output.to_f32()?.iter().zip(&target).map(|(y, t)| y - t).collect();
        let loss = errors.iter().map(|error| error * error).sum::<f32>() / TOKENS as f32;
        let finished = loss < *initial_loss.get_or_insert(loss) / 10.0;
        if step % 50 == 0 || finished {
            println!("step {step:4} on {device}: loss {loss:.4}");
        }
        if finished {
            return Ok(());
        }

        let grad: Vec<f32> = errors.iter().map(|error| 2.0 * error / TOKENS as f32).collect();
        let second_gradients =
            second_tape.backward(&Tensor::from_slice(&grad, output.shape(), &device)?)?;
        first.update(&first_tape.backward(&second_gradients.tokens)?)?;
        second.update(&second_gradients)?;
    }
    Err(Error::invalid("loss", "a tenth of its first value", "still higher"))
}

#[test]
fn the_loss_falls() {
    main().unwrap();
}
