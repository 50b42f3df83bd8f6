//! What an expert computes between its two products.

use std::f64::consts::{FRAC_2_PI, TAU};

use crate::math::{sigmoid, silu, silu_derivative};

/// A function of the products `g`, with `gate`, and `u`, with `up`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    /// `silu(g) · u`.
    #[default]
    SwiGlu,
    /// `g · sigmoid(alpha · g) · (u + 1)`, with `g` at most `limit` and `u` within ±`limit`.
    ClampedSwiGlu {
        /// The slope inside the sigmoid.
        alpha: f64,
        /// The bound.
        limit: f64,
    },
    /// `g · Φ(g) · u`, where Φ is the standard normal distribution's integral.
    GeGlu,
    /// The same with the tanh approximation of Φ.
    GeGluTanh,
    /// `max(u, 0)²`. Such experts have no `gate`.
    ReluSquared,
}

impl Activation {
    /// The value, and its derivatives by `g` and by `u`.
    pub fn at(self, g: f64, u: f64) -> [f64; 3] {
        let gated = |opened: f64, slope: f64| [opened * u, slope * u, opened];
        match self {
            Self::SwiGlu => gated(silu(g), silu_derivative(g)),
            Self::ClampedSwiGlu { alpha, limit } => {
                let (gate, up) = (g.clamp(f64::NEG_INFINITY, limit), u.clamp(-limit, limit));
                let opened = gate * sigmoid(alpha * gate);
                let by_gate = if gate == g { silu_derivative(alpha * g) * (up + 1.0) } else { 0.0 };
                [opened * (up + 1.0), by_gate, if up == u { opened } else { 0.0 }]
            }
            Self::GeGlu => {
                gated(g * normal_integral(g), normal_integral(g) + g * normal_density(g))
            }
            Self::GeGluTanh => {
                let (scale, bend) = (FRAC_2_PI.sqrt(), 0.044715 * g * g);
                let tanh = (scale * g * (1.0 + bend)).tanh();
                let slope = 1.0 + tanh + g * (1.0 - tanh * tanh) * scale * (1.0 + 3.0 * bend);
                gated(g * (1.0 + tanh) / 2.0, slope / 2.0)
            }
            Self::ReluSquared => [u.max(0.0).powi(2), 0.0, 2.0 * u.max(0.0)],
        }
    }
}

fn normal_density(x: f64) -> f64 {
    (-x * x / 2.0).exp() / TAU.sqrt()
}

/// By the series `1/2 + density · (x + x³/3 + x⁵/(3·5) + …)`. Past ±9 it is 0 or 1 in `f64`.
fn normal_integral(x: f64) -> f64 {
    let x = x.clamp(-9.0, 9.0);
    let terms = (0..150)
        .scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 3))));
    0.5 + normal_density(x) * terms.sum::<f64>()
}
