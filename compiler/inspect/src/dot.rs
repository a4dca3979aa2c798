//! A stage for Graphviz.

use std::collections::{BTreeSet, HashMap};

use crate::escape::dot;
use crate::sheet::sheets;
use crate::svg::device_colour;
use crate::view::{Node, View};
use crate::{Inspection, Result, Selection, Stage};

impl Inspection {
    /// One cluster for each sheet. A value from a layer that is not shown is an oval.
    pub fn dot(&self, selection: Selection) -> Result<String> {
        let (view, subject) = self.pictured(selection)?;
        let sheets = sheets(&view, selection.layers);
        let mut lines = vec![
            "digraph sinter {".to_owned(),
            format!("  label=\"{}: {subject}\"; labelloc=t; fontname=monospace;", dot(&self.model_name)),
            "  node [shape=box, style=\"rounded,filled\", fontname=monospace, fontsize=10];".into(),
            "  edge [fontname=monospace, fontsize=9];".into(),
        ];
        for (number, sheet) in sheets.iter().enumerate() {
            lines.push(format!("  subgraph cluster_{number} {{\n    label=\"{}\";", sheet.title));
            for &index in &sheet.nodes {
                let node = &view.nodes[index];
                let label: String =
                    label(&view, node, selection.stage).iter().map(|line| dot(line) + "\\l").collect();
                let colour = device_colour(node.device);
                lines.push(format!(
                    "    n{index} [label=\"{label}\", color=\"{colour}\", fillcolor=\"{colour}22\"];"
                ));
            }
            lines.push("  }".into());
        }

        let shown: BTreeSet<usize> = sheets.iter().flat_map(|sheet| sheet.nodes.iter().copied()).collect();
        let mut ovals = HashMap::new();
        for &index in &shown {
            for &input in &view.nodes[index].inputs {
                let Some(&source) = view.producers.get(input) else { continue };
                let next = ovals.len();
                let tail = if shown.contains(&source) {
                    format!("n{source}")
                } else {
                    let oval = ovals.entry(input).or_insert_with(|| {
                        lines
                            .push(format!("  v{next} [label=\"{}\", shape=oval, style=dashed];", dot(input)));
                        next
                    });
                    format!("v{oval}")
                };
                let style =
                    if view.nodes[source].device == view.nodes[index].device { "solid" } else { "dashed" };
                lines.push(format!(
                    "  {tail} -> n{index} [label=\" {}\", style={style}];",
                    dot(&view.values[input].ty)
                ));
            }
        }
        Ok(lines.join("\n") + "\n}\n")
    }
}

fn label(view: &View, node: &Node, stage: Stage) -> Vec<String> {
    let mut lines = Vec::new();
    for operation in &node.operations {
        let weights = operation.inputs.iter().filter(|input| view.is_weight(input));
        let weights: String = weights.flat_map(|weight| [" ", &view.values[weight].ty]).collect();
        lines.push(format!("{} = {}{weights}", node.short(operation.result), operation.op));
    }
    if !node.rules.is_empty() {
        lines.push(format!("by {}", node.rules.join(", ")));
    }
    if let (Stage::Placed, Some(launch)) = (stage, node.launch) {
        lines.push(format!("{} on {}", node.kernel().unwrap_or("a copy"), launch.device));
    }
    lines
}
