//! The ratios as a bar chart, on a scale of powers of two.

pub fn svg(ratios: &[(String, f64)]) -> String {
    const LINE: usize = 18;
    let x = |ratio: f64| 520.0 + 55.0 * ratio.log2().clamp(-2.0, 5.0);
    let height = 50 + LINE * ratios.len();
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 {height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        r#"<text x="10" y="22" font-weight="bold">How many times better than the best peer</text>"#
            .into(),
    ];
    for tick in [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0] {
        let (x, colour) = (x(tick), if tick == 1.0 { "#555" } else { "#ddd" });
        parts.push(format!(r#"<path d="M{x} 30V{height}" stroke="{colour}"/><text x="{x}" y="22" text-anchor="middle">{tick}x</text>"#));
    }
    for (at, (name, ratio)) in ratios.iter().enumerate() {
        let (top, left, right) = (38 + LINE * at, x(ratio.min(1.0)), x(ratio.max(1.0)));
        let (colour, name) = (
            if *ratio < 1.0 { "#c2502a" } else { "#2458d3" },
            name.replace('&', "&amp;").replace('`', ""),
        );
        parts.push(format!(
            r#"<text x="400" y="{y}" text-anchor="end">{name}</text><rect x="{left:.0}" y="{top}" width="{:.0}" height="12" fill="{colour}"/><text x="{:.0}" y="{y}">{ratio:.1}x</text>"#,
            right - left,
            right + 5.0,
            y = top + 10,
        ));
    }
    parts.join("\n") + "\n</svg>\n"
}
