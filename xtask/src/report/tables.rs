//! The Markdown tables of the performance page.

use super::results::{Case, FINE_GRAINED, Results};

const TRAIN: Case = Case::new("moe-train", 16384);
const TRAIN_SMALL: Case = Case::new("moe-train", 2048);
const SERVERS: &[&str] = &["vllm", "torch"];

/// A label, a case, and the peers whose fastest it is compared with.
pub const HEADLINES: [(&str, Case, &[&str]); 7] = [
    ("training, 16384 tokens, against SonicMoE", TRAIN, &["sonic"]),
    ("training, 2048 tokens, against PyTorch", TRAIN_SMALL, &["torch"]),
    ("inference, 1 token, against vLLM", Case::new("moe-infer", 1), SERVERS),
    ("inference, 8 tokens, against vLLM", Case::new("moe-infer", 8), SERVERS),
    ("inference, 64 tokens, against vLLM", Case::new("moe-infer", 64), SERVERS),
    ("inference, 512 tokens, against vLLM or PyTorch", Case::new("moe-infer", 512), SERVERS),
    ("inference, 4096 tokens, against vLLM or PyTorch", Case::new("moe-infer", 4096), SERVERS),
];

fn number(value: Option<f64>) -> String {
    value.map_or("–".into(), |value| format!("{value:.*}", usize::from(value < 100.0)))
}

fn ratio(value: Option<f64>) -> String {
    value.map_or("–".into(), |value| format!("{value:.2}x"))
}

/// A row for each key: the key, then its `cells`.
fn table(heading: &str, keys: &[&str], cells: impl Fn(&str) -> Vec<String>) -> String {
    let rule = "|---".repeat(heading.split('|').count());
    let rows: String =
        keys.iter().map(|key| format!("| {key} | {} |\n", cells(key).join(" | "))).collect();
    format!("| {heading} |\n{rule}|\n{rows}")
}

/// Each table with the name of its place in the page.
pub fn all(results: &Results) -> Vec<(&'static str, String)> {
    let time = |case, shape: &str| number(results.micros(case, shape));
    let headlines = table("case | speedup", &HEADLINES.map(|headline| headline.0), |label| {
        let found = HEADLINES.iter().find(|headline| headline.0 == label);
        vec![ratio(found.and_then(|&(_, case, peers)| results.mean_speedup(case, peers)))]
    });
    let heading = "shape | moeloom | TFLOP/s | SonicMoE | PyTorch compiled | PyTorch | speedup | saved MiB (SonicMoE's)";
    let training = table(heading, &results.shapes(TRAIN), |shape| {
        let saved = |case| number(results.field(case, shape, "saved_mib"));
        vec![
            time(TRAIN, shape),
            number(results.field(TRAIN, shape, "tflops")),
            time(TRAIN.by("sonic"), shape),
            time(TRAIN.by("compiled"), shape),
            time(TRAIN.by("torch"), shape),
            ratio(results.speedup(TRAIN, &["sonic", "compiled", "torch"], shape)),
            format!("{} ({})", saved(TRAIN), saved(TRAIN.by("sonic"))),
        ]
    });
    let heading = "shape | 2048 tokens (PyTorch) | skewed (PyTorch) | f16 | `mma.sync` kernels";
    let variants = table(heading, &results.shapes(TRAIN_SMALL), |shape| {
        let pair =
            |case: Case| format!("{} ({})", time(case, shape), time(case.by("torch"), shape));
        vec![
            pair(TRAIN_SMALL),
            pair(TRAIN.with("skewed")),
            time(TRAIN.with("f16"), shape),
            time(TRAIN.with("portable"), shape),
        ]
    });
    let serving = |case, shape: &str| {
        let (peer, floor) = (results.fastest(case, SERVERS, shape), results.floor(case, shape));
        format!("**{}** / {} / {}", time(case, shape), number(peer), number(floor))
    };
    let shapes = results.shapes(Case::new("moe-infer", 1));
    let inference = table("shape | 1 token | 8 | 64 | 512 | 4096", &shapes, |shape| {
        [1, 8, 64, 512, 4096].map(|tokens| serving(Case::new("moe-infer", tokens), shape)).into()
    });
    let skewed = table("shape | 512 tokens, skewed | 4096", &FINE_GRAINED, |shape| {
        [512, 4096]
            .map(|tokens| serving(Case::new("moe-infer", tokens).with("skewed"), shape))
            .into()
    });
    let ops = ["route", "dispatch", "combine", "dispatch-backward", "combine-backward"];
    let steps = table("step | 1 token | 16384 tokens | floor", &ops, |name| {
        let op = ops.into_iter().find(|op| *op == name).unwrap_or_default();
        let (large, shape) = (Case::new(op, 16384), FINE_GRAINED[0]);
        vec![time(Case::new(op, 1), shape), time(large, shape), number(results.floor(large, shape))]
    });
    vec![
        ("headlines", headlines),
        ("training", training),
        ("variants", variants),
        ("inference", inference),
        ("skewed", skewed),
        ("steps", steps),
    ]
}
