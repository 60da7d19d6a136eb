//! Draws a roofline.

use std::{error::Error, path::Path};

use plotters::{element::DashedPathElement, prelude::*, style::register_font};

use super::roofline::{Point, Roofs};

/// Told apart also by the colour-blind.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];
const GREY: RGBColor = RGBColor(110, 110, 110);
const FONT: &str = "sans-serif";

/// The memory roof follows the first of the named `series`.
pub(crate) fn draw(
    path: &Path,
    title: &str,
    x_label: &str,
    series: &[(String, Vec<Point>)],
    roofs: Roofs,
) -> Result<(), Box<dyn Error>> {
    // Embedded, as a server may have no fonts.
    register_font(FONT, FontStyle::Normal, dejavu::sans::regular())
        .map_err(|_| "the font is bad")?;
    let all = || series.iter().flat_map(|(_, points)| points);
    let right = all().map(|point| point.x).fold(1.0, f64::max) * 1.02;
    let top = all().map(Point::teraflops).fold(roofs.teraflops, f64::max) * 1.08;

    let area = BitMapBackend::new(path, (1000, 640)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, (FONT, 24))
        .margin(20)
        .x_label_area_size(55)
        .y_label_area_size(80)
        .build_cartesian_2d(0.0..right, 0.0..top)?;
    let short = |value: &f64| format!("{}", (value * 1e6).round() / 1e6);
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(RGBColor(228, 228, 228))
        .x_desc(x_label)
        .y_desc("TFLOP/s")
        .x_label_formatter(&short)
        .y_label_formatter(&short)
        .label_style((FONT, 19))
        .draw()?;
    let key = |style: ShapeStyle, dash: i32| {
        move |(x, y)| DashedPathElement::new([(x, y), (x + 24, y)], dash, 4, style)
    };

    let grey = GREY.stroke_width(2);
    let fed = |point: &Point| (point.x, point.flops / point.bytes * roofs.terabytes_per_second);
    let memory = rising_to(roofs.teraflops, series[0].1.iter().map(fed));
    let knee = memory.last().filter(|last| last.1 >= roofs.teraflops).map_or(0.0, |last| last.0);
    chart
        .draw_series(DashedLineSeries::new(memory, 10, 6, grey))?
        .label(format!("memory roof, {:.2} TB/s", roofs.terabytes_per_second))
        .legend(key(grey, 10));
    chart
        .draw_series(DashedLineSeries::new(
            [knee, right].map(|x| (x, roofs.teraflops)),
            3,
            4,
            grey,
        ))?
        .label(format!("compute roof, {:.0} TFLOP/s", roofs.teraflops))
        .legend(key(grey, 3));

    for ((name, points), colour) in series.iter().zip(COLOURS.iter().cycle()) {
        let line = points.iter().map(|point| (point.x, point.teraflops()));
        chart
            .draw_series(LineSeries::new(line, colour.filled().stroke_width(2)).point_size(3))?
            .label(name)
            .legend(key(colour.stroke_width(3), 24));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .background_style(WHITE)
        .border_style(GREY)
        .legend_area_size(36)
        .label_font((FONT, 19))
        .draw()?;
    Ok(area.present()?)
}

/// The line from the origin through `points`, up to where it meets `ceiling`.
fn rising_to(ceiling: f64, points: impl Iterator<Item = (f64, f64)>) -> Vec<(f64, f64)> {
    let mut line = vec![(0.0, 0.0)];
    for (x, y) in points {
        let (last_x, last_y) = line[line.len() - 1];
        if y >= ceiling {
            line.push((last_x + (x - last_x) * (ceiling - last_y) / (y - last_y), ceiling));
            break;
        }
        line.push((x, y));
    }
    line
}
