//! Prints the experts that each layer chooses for some tokens, for `bench/expert_cache.py`.
//!
//!     record_routing PLAN < IDS
//!
//! The plan is for a CPU. Each line has a layer, its number of experts, and one token's choices.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use sinter_inspect::Inspection;
use sinter_ir::{Rows, Type};
use sinter_plan::{Address, Launch, PlanFile};
use sinter_runtime::{Engine, Span};

fn main() -> Result<()> {
    let plan = PlanFile::open(std::env::args().nth(1).context("usage: record_routing PLAN < IDS")?)?;
    let ids: Vec<u32> =
        io::read_to_string(io::stdin())?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    let (inspection, kernels) = (Inspection::of_plan(&plan)?, &plan.manifest().devices[0].kernels);
    ensure!(plan.manifest().devices.len() == 1, "the plan must be for a CPU");
    let program = inspection.programs.last().context("the plan has no programs")?;
    let mut engine = Engine::load(&plan, &Default::default())?;
    let (graph, pages): (_, Vec<u32>) = (&program.graph, (0..engine.pages()).collect());

    let (step, mut output) = (program.max_tokens as usize, io::BufWriter::new(io::stdout()));
    for (position, tokens) in (0..).step_by(step).zip(ids.chunks(step)) {
        let mut probe =
            engine.probe(&[Span { tokens, position, pages: &pages, seat: Some(0), outputs: 0 }])?;
        let nodes = graph.schedule().into_iter().zip(&program.decisions);
        for (node, decisions) in nodes.take_while(|&(node, _)| graph.rows(node) == Rows::Tokens) {
            let recorded = &decisions.launch;
            let kernel = kernels.iter().position(|kernel| Some(&kernel.name) == recorded.kernel.as_ref());
            let (kernel, grid) =
                kernel.zip(recorded.grid).context("the plan's graphs do not match its kernels")?;
            let arguments = recorded.arguments.iter().map(|argument| argument.address).collect();
            // SAFETY: the launches are the plan's own record of one program, and run in its order.
            unsafe { probe.launch(0, &Launch { kernel: kernel as u32, grid, arguments }) }?;

            let result = graph.value(graph.node(node).operations[0].result);
            let Type::Routing { experts, used, .. } = result.ty else { continue };
            let place =
                recorded.arguments.iter().find(|argument| argument.value.as_ref() == Some(&result.name));
            let (address, row_bytes): (Address, _) = (
                place.context("a routing lies nowhere")?.address,
                sinter_kernels::routing_row_bytes(used) as usize,
            );
            for row in probe.read(0, address, (tokens.len() * row_bytes) as u64)?.chunks(row_bytes) {
                write!(output, "{} {experts}", graph.node(node).layer.unwrap_or(0))?;
                sinter_kernels::decode_routing(used, row)
                    .iter()
                    .try_for_each(|(expert, _)| write!(output, " {expert}"))?;
                writeln!(output)?;
            }
        }
    }
    Ok(output.flush()?)
}
