//! Latency against load as an SVG: a panel for each percentile, on the same logarithmic axes.

use std::ops::Range;

use crate::report::{Row, value};

/// They stay apart for colour-blind readers.
const COLOURS: [&str; 5] = ["#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#666666"];
const PANELS: [(&str, Range<f64>); 2] = [("p50 ms", 60.0..420.0), ("p99 ms", 500.0..860.0)];
const HEIGHT: Range<f64> = 340.0..60.0;

/// The ticks `start`, times or divided by powers of `base`, that enclose some values.
struct Axis(Vec<f64>);

impl Axis {
    fn around(values: impl Iterator<Item = f64>, start: f64, base: f64) -> Self {
        // The slack keeps a value that is barely past a tick from adding another.
        let powers = values.map(|value| (value / start).log(base));
        let (low, high) = powers.fold((0.0, 1.0), |(low, high): (f64, f64), power| (low.min(power), high.max(power)));
        let powers = (low.max(-3.0) + 0.1).floor() as i32..=(high - 0.05).ceil() as i32;
        Self(powers.map(|power| start * base.powi(power)).collect())
    }

    fn place(&self, value: f64, pixels: &Range<f64>) -> f64 {
        let (low, high) = (self.0[0], self.0[self.0.len() - 1]);
        pixels.start + (pixels.end - pixels.start) * (value / low).log(high / low).max(-0.02)
    }
}

fn text(x: f64, y: f64, anchor: &str, words: impl std::fmt::Display) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}'>{words}</text>\n")
}

/// Each row is a line, and each of its runs a point.
pub fn svg(curves: &[Row]) -> String {
    let all = |name| curves.iter().flat_map(move |curve| curve.values(name));
    let load = Axis::around(all("tx/s"), 1000.0, 2.0);
    let delay = Axis::around(all("p50 ms").chain(all("p99 ms")), 1.0, 10.0);
    let mut svg = String::from(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 890 395' font-family='sans-serif' font-size='13' fill='#222'>\n\
         <title>Latency from commit to reader against load</title>\n<rect width='890' height='395' fill='white'/>\n",
    );
    for (name, width) in &PANELS {
        svg += &text(width.start, 50.0, "start", format_args!("{name}, from commit to reader"));
        svg += &text(width.start.midpoint(width.end), 382.0, "middle", "transactions a second");
        for &tick in &load.0 {
            let x = load.place(tick, width);
            svg += &format!("<path d='M{x:.0} {}V{}' stroke='#e4e4e4'/>\n", HEIGHT.start, HEIGHT.end);
            svg += &text(x, HEIGHT.start + 20.0, "middle", tick);
        }
        for &tick in &delay.0 {
            let y = delay.place(tick, &HEIGHT);
            svg += &format!("<path d='M{} {y:.0}H{}' stroke='#e4e4e4'/>\n", width.start, width.end);
            svg += &text(width.start - 8.0, y + 4.0, "end", tick as f32);
        }
        for (curve, colour) in curves.iter().zip(COLOURS.iter().cycle()) {
            let mut line = String::new();
            for (rate, ms) in curve.runs.iter().filter_map(|step| value(step, "tx/s").zip(value(step, name))) {
                let (x, y) = (load.place(rate, width), delay.place(ms, &HEIGHT));
                svg += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='3' fill='{colour}'/>\n");
                line += &format!("{x:.1},{y:.1} ");
            }
            svg += &format!("<polyline points='{line}' fill='none' stroke='{colour}' stroke-width='2'/>\n");
        }
    }
    for (index, (curve, colour)) in curves.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let x = 60.0 + 150.0 * index as f64;
        svg += &format!("<path d='M{x} 18h20' stroke='{colour}' stroke-width='3'/>\n");
        svg += &text(x + 26.0, 22.0, "start", &curve.name);
    }
    svg + "</svg>\n"
}
