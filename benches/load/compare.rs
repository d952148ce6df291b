//! Running ours and a baseline in turns, and reporting the medians.

use std::{fmt::Write, time::Duration};

use crate::traffic::{Keys, Sample, Traffic};

fn setting(name: &str, default: f64) -> f64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

pub(crate) fn turn() -> Duration {
    Duration::from_secs_f64(setting("BENCH_SECONDS", 1.0))
}

pub(crate) fn heading(title: &str, baseline: &str) {
    println!("\n| {title} | Ours /s | p50 ms | p99 ms | {baseline} /s | p50 ms | p99 ms | Ratio |");
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints one row, and returns the two median rates. The ratio is the median of the rounds'.
pub(crate) async fn compare(label: &str, ours: Traffic, baseline: Traffic) -> [f64; 2] {
    let sides = [ours, baseline];
    for side in &sides {
        if let Keys::Repeated(count) = side.keys {
            let first_use =
                Traffic { connections: side.connections.min(count as usize), ..side.clone() };
            first_use.run_while(|sent| sent < count).await;
        }
        side.run(turn() / 4).await;
    }
    let mut rounds = Vec::new();
    for _ in 0..setting("BENCH_ROUNDS", 9.0) as usize {
        let round = [sides[0].run(turn()).await, sides[1].run(turn()).await];
        for (side, sample) in sides.iter().zip(&round) {
            let replays = if matches!(side.keys, Keys::Repeated(_)) { sample.created } else { 0 };
            assert_eq!(sample.replayed, replays, "{label}: replays from {}", side.path);
        }
        rounds.push(round);
    }
    let of = |side: usize, figure: fn(&Sample) -> f64| {
        median(rounds.iter().map(|round| figure(&round[side])))
    };
    let cells = |side| {
        format!(
            "{:.0} | {:.2} | {:.2}",
            of(side, |s| s.rate),
            of(side, |s| s.p50_ms),
            of(side, |s| s.p99_ms)
        )
    };
    let ratio = median(rounds.iter().map(|[ours, baseline]| ours.rate / baseline.rate));
    println!("| {label} | {} | {} | {ratio:.2} |", cells(0), cells(1));
    [of(0, |sample| sample.rate), of(1, |sample| sample.rate)]
}

/// A bar chart of rates, as SVG.
pub(crate) fn chart(rows: &[(String, [f64; 2])]) -> String {
    let longest = rows.iter().flat_map(|(_, rates)| *rates).fold(1.0, f64::max);
    let height = 34 + 38 * rows.len();
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='620' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='620' height='{height}' fill='white'/>\n\
         <text x='8' y='18'>Requests per second on PostgreSQL: <tspan fill='#1f6feb'>this crate</tspan> and \
         <tspan fill='#6e7781'>the textbook store</tspan></text>\n"
    );
    for (row, (label, rates)) in rows.iter().enumerate() {
        let top = 32 + 38 * row;
        writeln!(svg, "<text x='8' y='{}'>{label}</text>", top + 19).unwrap();
        for (rate, (y, colour)) in rates.iter().zip([(top, "#1f6feb"), (top + 15, "#6e7781")]) {
            let width = 370.0 * rate / longest;
            writeln!(svg, "<rect x='195' y='{y}' width='{width:.0}' height='13' fill='{colour}'/>")
                .unwrap();
            writeln!(svg, "<text x='{:.0}' y='{}'>{rate:.0}</text>", 200.0 + width, y + 11)
                .unwrap();
        }
    }
    svg + "</svg>\n"
}
