//! The headline chart, as SVG.

use super::{
    results::{FINE_GRAINED, Results},
    tables::HEADLINES,
};

const ROW: usize = 30;
const TOP: usize = 44;
/// Where a speedup of 0 lies, and the width of 1x.
const LEFT: f64 = 330.0;
const SCALE: f64 = 140.0;

/// A bar for each mean speedup, with a dot for each shape.
pub fn draw(results: &Results) -> String {
    let (x, bottom) = (|speedup: f64| LEFT + SCALE * speedup, TOP + ROW * HEADLINES.len());
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='780' height='{}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='22' font-weight='bold'>Speedup on an H100 in bf16. Bars: geometric mean of five shapes. Dots: each shape.</text>\n",
        bottom + 28
    );
    for (row, (label, case, peers)) in HEADLINES.into_iter().enumerate() {
        let Some(mean) = results.mean_speedup(case, peers) else { continue };
        let middle = TOP + ROW * row + ROW / 2;
        let (top, baseline) = (middle - 10, middle + 5);
        svg += &format!(
            "<text x='{}' y='{baseline}' text-anchor='end'>{label}</text>\n\
             <rect x='{LEFT}' y='{top}' width='{:.1}' height='20' fill='#9cc3e6'/>\n\
             <text x='{}' y='{baseline}'>{mean:.2}x</text>\n",
            LEFT - 8.0,
            SCALE * mean,
            LEFT + 6.0
        );
        for speedup in FINE_GRAINED.iter().filter_map(|shape| results.speedup(case, peers, shape)) {
            svg +=
                &format!("<circle cx='{:.1}' cy='{middle}' r='3' fill='#1f4e79'/>\n", x(speedup));
        }
    }
    for (speedup, colour) in [(1, "#333"), (2, "#ccc"), (3, "#ccc")] {
        let (at, baseline) = (x(speedup.into()), bottom + 18);
        svg += &format!(
            "<path d='M{at} {TOP}V{bottom}' stroke='{colour}'/>\n\
             <text x='{at}' y='{baseline}' text-anchor='middle'>{speedup}x</text>\n"
        );
    }
    svg + "</svg>\n"
}
