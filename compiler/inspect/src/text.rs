//! The text form of a stage, with the decisions as comments.

use sinter_ir::Listing;
use sinter_plan::Region;

use crate::sheet::sheets;
use crate::view::{Node, View};
use crate::{Argument, Inspection, Layers, Result, Selection, Stage, plain};

impl Inspection {
    /// With [`Layers::All`], the imported graph or a single program parses back.
    pub fn text(&self, selection: Selection) -> Result<String> {
        let programs = self.selected_programs(selection)?;
        let mut sections = Vec::new();
        match selection.stage {
            Stage::Imported => sections.push(listing(&View::new(&self.imported, &[]), selection)),
            Stage::Fused => {}
            Stage::Placed => {
                let lines = self.report_text.lines().map(String::from).chain(self.entry_point_lines());
                sections.push(lines.map(|line| format!("# {}\n", plain(&line))).collect());
            }
        }
        for program in programs {
            let (size, count) = (program.batch_size(), program.graph.node_count());
            let listing = listing(&View::of(program), selection);
            sections.push(format!("# === The program for {size}: {count} nodes ===\n{listing}"));
        }
        Ok(sections.join("\n"))
    }
}

fn listing(view: &View, selection: Selection) -> String {
    let mut comments = vec![String::new(); view.nodes.len()];
    let mut is_shown = vec![false; view.nodes.len()];
    for sheet in sheets(view, selection.layers) {
        for &index in &sheet.nodes {
            let mut lines = Vec::new();
            if index == sheet.nodes[0] && sheet.layers.len() > 1 {
                lines.push(format!("--- {} are identical; --all-layers lists each ---", sheet.title));
            }
            lines.extend(comment(&view.nodes[index], selection.stage));
            comments[index] = lines.iter().map(|line| plain(line) + "\n").collect();
            is_shown[index] = true;
        }
    }
    let layer = if let Layers::Only(layer) = selection.layers { Some(layer) } else { None };
    Listing { graph: view.graph, layer, comments: &comments }.with_nodes(|index| is_shown[index]).to_string()
}

fn comment(node: &Node, stage: Stage) -> Vec<String> {
    let Some(launch) = node.launch.filter(|_| stage == Stage::Placed) else {
        let misses = node.near_misses.iter();
        return misses.map(ToString::to_string).collect();
    };
    let mut lines = vec![match (&launch.kernel, launch.grid) {
        (Some(kernel), Some(grid)) => format!("{kernel} on {}, {} blocks across", launch.device, grid.x),
        _ if node.is_dispatch() => format!("the engine's choice of experts for {}", launch.device),
        _ => format!("a copy to {}", launch.device),
    }];
    for Argument { value, address, bytes, is_buffer, .. } in &launch.arguments {
        let unnamed = if matches!(address.region, Region::Cache(_)) { "(state)" } else { "(temporary)" };
        let (place, unit) = match address.region {
            Region::Weights => (format!("weights+{:#x}", address.offset), "bytes"),
            Region::Scratch => (format!("scratch+{:#x}", address.offset), "bytes"),
            Region::Counters => (format!("counters+{:#x}", address.offset), "bytes"),
            Region::Cache(buffer) if *is_buffer => (format!("buffer {buffer}"), "bytes"),
            Region::Cache(cache) => (format!("cache {cache}"), "a page"),
            Region::Step => continue,
        };
        lines.push(format!("  {place:<22}{bytes:>12} {unit:<7}{}", value.as_deref().unwrap_or(unnamed)));
    }
    lines
}
