//! Draws sheets as SVG.
//!
//! A layer is a long, thin graph. It is cut where all that later nodes read comes from one node,
//! such as the residual after attention, and the parts stand side by side.

use std::collections::HashMap;

use indicatif::HumanBytes;
use sinter_ir::{Type, WeightShape};

use crate::escape::markup;
use crate::layout::{Layout, Piece, Rectangle, layout};
use crate::sheet::{Sheet, sheets};
use crate::view::{Node, View};
use crate::{Inspection, Result, Selection, Stage, plain};

/// They read on both a light and a dark ground. The host has the first.
const DEVICE_COLOURS: [&str; 9] =
    ["#3b82f6", "#10a37f", "#a855f7", "#ec4899", "#0ea5b7", "#84a80b", "#e0653a", "#6366f1", "#a1824a"];
const GREY: &str = "#8a93a3";
const AMBER: &str = "#e09100";

/// The advance of a monospace font at 12 pixels.
const CHARACTER: f64 = 7.25;
const LINE: f64 = 15.0;
const WRAP_CHARACTERS: usize = 24;
const MOST_CHARACTERS: usize = 44;
/// Room beside a title, where the page puts the time from a profile.
const TIME_WIDTH: f64 = 54.0;
const COLUMN_GAP: f64 = 44.0;
/// A column that is taller than this is cut, where it can be.
const COLUMN_HEIGHT: f64 = 600.0;
const MARGIN: f64 = 20.0;

pub struct Drawing {
    /// SVG elements. The box of a node has its place in the sheet as `data-node`.
    pub elements: String,
    pub width: f64,
    pub height: f64,
}

/// A node, or an oval for a value from outside its column.
struct Shape<'a> {
    node: Option<usize>,
    value: &'a str,
    lines: Vec<String>,
}

struct Column<'a> {
    shapes: Vec<Shape<'a>>,
    /// The shapes at its ends, and the values that it carries.
    edges: Vec<((usize, usize), Vec<&'a str>)>,
    layout: Layout,
}

pub fn device_colour(device: Option<u32>) -> &'static str {
    match device {
        None => GREY,
        Some(0) => DEVICE_COLOURS[0],
        Some(gpu) => DEVICE_COLOURS[1 + (gpu as usize - 1) % (DEVICE_COLOURS.len() - 1)],
    }
}

impl Inspection {
    /// The sheets of one graph, one below the other.
    pub fn svg(&self, selection: Selection) -> Result<String> {
        let (view, subject) = self.pictured(selection)?;
        let heading = format!("{}: {subject}", clipped(&self.model_name));
        let mut body = format!("<text y=\"12\" font-weight=\"bold\">{}</text>\n", markup(&heading));
        let mut width = text_width(&heading);
        let mut legend_end = 0.0;
        for (index, device) in (0..).zip(&self.devices).filter(|_| selection.stage != Stage::Imported) {
            let (name, colour) = (format!("■ {}", clipped(&device.name)), device_colour(Some(index)));
            body +=
                &format!("<text x=\"{legend_end}\" y=\"32\" fill=\"{colour}\">{}</text>\n", markup(&name));
            legend_end += text_width(&name) + MARGIN;
        }
        let mut top = 44.0;
        for sheet in sheets(&view, selection.layers) {
            let drawing = draw(&view, &sheet, selection.stage);
            body += &format!(
                "<text y=\"{}\" font-weight=\"bold\">{}</text>\n<g transform=\"translate(0 {})\">\n{}</g>\n",
                top + 24.0,
                sheet.title,
                top + 44.0,
                drawing.elements
            );
            width = width.max(drawing.width).max(text_width(&sheet.title)).max(legend_end);
            top += drawing.height + 56.0;
        }
        let (width, height) = (width + 2.0 * MARGIN, top + 2.0 * MARGIN);
        Ok(format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             viewBox=\"0 0 {width} {height}\" font-family=\"monospace\" font-size=\"12\" fill=\"#1c2330\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
             <g transform=\"translate({MARGIN} {MARGIN})\">\n{body}</g>\n</svg>\n"
        ))
    }
}

pub fn draw(view: &View, sheet: &Sheet, stage: Stage) -> Drawing {
    let mut drawing = Drawing { elements: String::new(), width: -COLUMN_GAP, height: 0.0 };
    let mut previous: Option<(usize, Rectangle)> = None;
    for nodes in cut(view, sheet, &sheet.nodes, stage) {
        let column = Column::new(view, sheet, nodes, stage);
        let left = drawing.width + COLUMN_GAP;
        let moved = |place: &Rectangle| Rectangle { x: place.x + left, ..*place };
        for ((ends, values), route) in column.edges.iter().zip(&column.layout.routes) {
            let reader = column.shapes[ends.1].node.expect("an oval reads nothing");
            drawing.elements += &edge(view, sheet, reader, values, route, left);
        }
        for (shape, place) in column.shapes.iter().zip(column.layout.boxes.iter().map(moved)) {
            let Some(index) = shape.node else {
                drawing.elements += &oval(view, shape, place);
                if let Some((_, from)) = previous.filter(|last| last.0 == view.producers[shape.value]) {
                    drawing.elements += &continuation(from, place, left - COLUMN_GAP / 2.0);
                }
                continue;
            };
            drawing.elements += &node_box(&view.nodes[index], place_in(sheet, index), shape, place);
        }
        previous = nodes.last().copied().zip(column.layout.boxes.last().map(moved));
        drawing.width = left + column.layout.width;
        drawing.height = drawing.height.max(column.layout.height + 12.0);
    }
    drawing
}

/// Cuts a tall run of nodes in two, as evenly as its narrow places allow, and so on with each part.
fn cut<'n>(view: &View, sheet: &Sheet, nodes: &'n [usize], stage: Stage) -> Vec<&'n [usize]> {
    let height = |nodes| Column::new(view, sheet, nodes, stage).layout.height;
    let is_narrow = |&at: &usize| {
        let sources = nodes[at..].iter().flat_map(|&index| &view.nodes[index].inputs);
        sources.filter_map(|input| view.producers.get(input)).all(|source| !nodes[..at - 1].contains(source))
    };
    let whole = height(nodes);
    let cuts = (1..nodes.len()).filter(|_| whole > COLUMN_HEIGHT).filter(is_narrow);
    let best = cuts
        .map(|at| (at, height(&nodes[..at]).max(height(&nodes[at..]))))
        .min_by(|a, b| a.1.total_cmp(&b.1));
    match best {
        Some((at, taller)) if taller < 0.75 * whole => {
            [cut(view, sheet, &nodes[..at], stage), cut(view, sheet, &nodes[at..], stage)].concat()
        }
        _ => vec![nodes],
    }
}

impl<'a> Column<'a> {
    fn new(view: &View<'a>, sheet: &Sheet, nodes: &[usize], stage: Stage) -> Self {
        let (mut shapes, mut edges) = (Vec::new(), Vec::<((usize, usize), Vec<&str>)>::new());
        let mut sources: HashMap<&str, usize> = HashMap::new();
        for &index in nodes {
            let node = &view.nodes[index];
            let inputs = || node.inputs.iter().copied().filter(|input| view.producers.contains_key(input));
            for input in inputs() {
                sources.entry(input).or_insert_with(|| {
                    shapes.push(Shape { node: None, value: input, lines: vec![clipped(sheet.short(input))] });
                    shapes.len() - 1
                });
            }
            for input in inputs() {
                let ends = (sources[input], shapes.len());
                match edges.iter_mut().find(|edge| edge.0 == ends) {
                    Some(edge) => edge.1.push(input),
                    None => edges.push((ends, vec![input])),
                }
            }
            sources.extend(node.results().map(|result| (result, shapes.len())));
            shapes.push(Shape {
                node: Some(index),
                value: node.name,
                lines: box_lines(view, sheet, node, stage),
            });
        }
        let size = |shape: &Shape| {
            let widest = shape.lines.iter().map(|line| text_width(line)).fold(0.0, f64::max);
            let has_time = stage == Stage::Fused && shape.lines.len() > 1;
            let widest = widest.max(text_width(&shape.lines[0]) + if has_time { TIME_WIDTH } else { 0.0 });
            (
                widest + 20.0,
                LINE * shape.lines.len() as f64
                    + if stage == Stage::Imported || shape.lines.len() == 1 { 5.0 } else { 11.0 },
            )
        };
        let ends: Vec<_> = edges.iter().map(|edge| edge.0).collect();
        let gap = if stage == Stage::Imported { 17.0 } else { 24.0 };
        let layout = layout(&shapes.iter().map(size).collect::<Vec<_>>(), &ends, gap);
        Self { shapes, edges, layout }
    }
}

/// The node's name, its operations, and its matrices or its kernel.
fn box_lines(view: &View, sheet: &Sheet, node: &Node, stage: Stage) -> Vec<String> {
    if let Some(copy) = node.launch.filter(|launch| launch.kernel.is_none()) {
        let what = if node.is_dispatch() { "experts for" } else { "to" };
        return vec![clipped(&format!("{what} {}", copy.device))];
    }
    let mut formats: Vec<&str> = Vec::new();
    for input in &node.inputs {
        if let Type::Weight(weight) = view.values[input].details
            && matches!(weight.shape, WeightShape::Matrices { .. })
            && !formats.contains(&&*weight.format)
        {
            formats.push(&weight.format);
        }
    }
    let mut words = node.op_names();
    if !formats.is_empty() {
        let bytes = node.launch.map(|launch| format!(" {}", HumanBytes(launch.weights_bytes())));
        words.push(format!("[{}{}]", formats.join(" "), bytes.unwrap_or_default()));
    }
    let matmuls = node.operations.iter().filter(|operation| operation.op == "matmul");
    let others = matmuls.filter(|matmul| matmul.result != node.name);
    words.splice(0..0, others.map(|matmul| format!("+{}", sheet.short(matmul.result))));
    let mut lines = vec![clipped(sheet.short(node.name))];
    for word in words.iter().map(|word| clipped(word)) {
        match &mut lines[1..] {
            [.., last] if last.chars().count() + word.chars().count() < WRAP_CHARACTERS => {
                *last += &format!(" {word}")
            }
            _ => lines.push(word),
        }
    }
    lines.extend(node.kernel().filter(|_| stage == Stage::Placed).map(clipped));
    lines
}

fn node_box(node: &Node, number: usize, shape: &Shape, place: Rectangle) -> String {
    let (Rectangle { x, y, width, height }, colour) = (place, device_colour(node.device));
    let mut notes = vec![node.name.to_owned()];
    notes.extend(
        node.launch.map(|launch| format!("{} on {}", node.kernel().unwrap_or("a copy"), launch.device)),
    );
    notes.extend((!node.rules.is_empty()).then(|| format!("by {}", node.rules.join(", "))));
    notes.extend(node.near_misses.iter().map(ToString::to_string));
    let mut svg = format!(
        "<g class=\"node\" data-node=\"{number}\" transform=\"translate({x} {y})\"><title>{}</title>\
         <rect width=\"{width}\" height=\"{height}\" rx=\"6\" fill=\"{colour}\" fill-opacity=\".13\" stroke=\"{colour}\"/>",
        notes.iter().map(|note| markup(note)).collect::<Vec<_>>().join("\n")
    );
    let first = (height - LINE * shape.lines.len() as f64) / 2.0 + 11.5;
    for (row, line) in shape.lines.iter().enumerate() {
        let style = if row == 0 { "font-weight=\"bold\"" } else { "opacity=\".78\"" };
        svg += &format!("<text x=\"10\" y=\"{}\" {style}>{}</text>", first + LINE * row as f64, markup(line));
    }
    if !node.near_misses.is_empty() {
        svg += &format!("<circle cx=\"{}\" cy=\"2\" r=\"4.5\" fill=\"{AMBER}\"/>", width - 2.0);
    }
    svg + "</g>\n"
}

fn oval(view: &View, shape: &Shape, Rectangle { x, y, width, height }: Rectangle) -> String {
    let colour = device_colour(view.nodes[view.producers[shape.value]].device);
    format!(
        "<g transform=\"translate({x} {y})\"><title>{}</title><rect width=\"{width}\" height=\"{height}\" rx=\"10\" \
         fill=\"none\" stroke=\"{colour}\" stroke-opacity=\".6\"/><text x=\"10\" y=\"14\" opacity=\".7\">{}</text></g>\n",
        markup(&format!("{}: {}", shape.value, view.values[shape.value].ty)),
        markup(&shape.lines[0])
    )
}

/// An edge between devices is dashed.
fn edge(view: &View, sheet: &Sheet, reader: usize, values: &[&str], route: &[Piece], left: f64) -> String {
    let source = view.producers[values[0]];
    let mut path = format!("M{} {}V{}", route[0].x + left, route[0].top, route[0].bottom);
    for pair in route.windows(2) {
        let (from, to, middle) = (pair[0].x + left, pair[1].x + left, (pair[0].bottom + pair[1].top) / 2.0);
        path += &format!("C{from} {middle} {to} {middle} {to} {}V{}", pair[1].top, pair[1].bottom);
    }
    let end = route[route.len() - 1];
    let is_transfer = view.nodes[source].device != view.nodes[reader].device;
    let (colour, dashes) = if is_transfer { (AMBER, " stroke-dasharray=\"5 3\"") } else { (GREY, "") };
    let carried: Vec<_> =
        values.iter().map(|value| markup(&format!("{value}: {}", view.values[value].ty))).collect();
    format!(
        "<g class=\"edge\" data-ends=\"{} {}\" color=\"{colour}\"><title>{}</title>\
         <path d=\"{path}\" fill=\"none\" stroke=\"currentColor\" stroke-width=\"1.3\"{dashes}/>\
         <path d=\"M{} {}l-3.5-5h7z\" fill=\"currentColor\"/></g>\n",
        sheet.nodes.binary_search(&source).map_or("-".into(), |place| place.to_string()),
        place_in(sheet, reader),
        carried.join("\n"),
        end.x + left,
        end.bottom
    )
}

/// From the foot of one column, up the gutter, to an oval of the next.
fn continuation(from: Rectangle, to: Rectangle, gutter: f64) -> String {
    format!(
        "<path d=\"M{} {}v4q0 6 6 6H{}q6 0 6-6V-4q0-6 6-6H{}q6 0 6 6V{}\" fill=\"none\" stroke=\"{GREY}\" stroke-dasharray=\"2 3\"/>\n",
        from.x + from.width / 2.0,
        from.y + from.height,
        gutter - 6.0,
        to.x + to.width / 2.0 - 6.0,
        to.y
    )
}

fn place_in(sheet: &Sheet, node: usize) -> usize {
    sheet.nodes.binary_search(&node).expect("the node is on the sheet")
}

fn text_width(text: &str) -> f64 {
    (CHARACTER * text.chars().count() as f64).ceil()
}

fn clipped(text: &str) -> String {
    let text = plain(text);
    match text.char_indices().nth(MOST_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
