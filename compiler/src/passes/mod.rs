//! Rewrites an imported graph into the nodes of one program.
//!
//! A rule looks at one node and proposes patches. The [`driver`] alone changes the graph, and the
//! verifier runs after each pass.

mod driver;
mod fusion;
mod operands;
mod order;
mod outputs;
mod task;
#[cfg(test)]
mod tests;

use sinter_ir::{Encoding, Graph, Rows, Weight};
use sinter_kernels::{Context, Task, Unsupported};

pub use driver::NearMiss;
use driver::{Driver, Rule};
pub use task::canonical_task;

use crate::{Error, Result};

/// What the rules ask of the kernel generators, for each device in one program.
pub trait Generators {
    fn max_tokens(&self) -> u32;
    fn check(&self, device: u32, task: &Task) -> Result<(), Unsupported>;
    fn input_encoding(&self, device: u32, weight: &Weight, rows: Rows) -> Result<Encoding, Unsupported>;
    fn expert_tile(&self, device: u32, rows: Rows, experts: u32, used: u32) -> Option<u32>;
}

/// Each is one pass over the graph.
const NARROWING_RULES: &[Rule] = &[
    Rule::new("drop_selection", outputs::drop_selection),
    Rule::new("hoist_selection", outputs::hoist_selection),
];

const FUSION_RULES: &[Rule] = &[
    Rule::new("quantize_input", operands::quantize_input),
    Rule::new("tile_by_expert", operands::tile_by_expert),
    Rule::new("flash_attention", fusion::flash_attention).required(),
    Rule::new("columns_in_reader", fusion::columns_in_reader),
    Rule::new("joined_products", fusion::joined_products),
    Rule::new("epilogue", fusion::epilogue),
    Rule::new("row_chain", fusion::row_chain_up_to_norm),
    Rule::new("prologue", fusion::prologue),
    Rule::new("row_chain", fusion::row_chain),
    Rule::new("joined_chains", fusion::joined_chains),
];

/// The rules without which a model still compiles.
pub const OPTIONAL_RULES: &[&str] =
    &["joined_products", "epilogue", "row_chain", "prologue", "joined_chains"];

/// Decides which nodes run for every token, and which only for those whose logits are wanted.
pub fn narrow(graph: &mut Graph, generators: &dyn Generators) -> Result<()> {
    let mut driver = Driver::new(graph, generators, &[]);
    NARROWING_RULES.iter().try_for_each(|rule| driver.run(rule))
}

/// Runs the other passes, and refuses the merges of the rules in `no_fuse`. Returns the merges that did
/// not happen.
pub fn fuse(graph: &mut Graph, generators: &dyn Generators, no_fuse: &[String]) -> Result<Vec<NearMiss>> {
    if let Some(rule) = no_fuse.iter().find(|rule| !OPTIONAL_RULES.contains(&rule.as_str())) {
        return Err(Error::Refused(format!(
            "{rule:?} is not one of the rules {}",
            OPTIONAL_RULES.join(", ")
        )));
    }
    let mut driver = Driver::new(graph, generators, no_fuse);
    for rule in FUSION_RULES {
        driver.run(rule)?;
    }
    Ok(driver.finish())
}

/// The context of each device.
impl Generators for Vec<Context> {
    fn max_tokens(&self) -> u32 {
        self[0].max_tokens
    }

    fn check(&self, device: u32, task: &Task) -> Result<(), Unsupported> {
        sinter_kernels::check(task, &self[device as usize])
    }

    fn input_encoding(&self, device: u32, weight: &Weight, rows: Rows) -> Result<Encoding, Unsupported> {
        sinter_kernels::input_encoding(weight, rows, &self[device as usize])
    }

    fn expert_tile(&self, device: u32, rows: Rows, experts: u32, used: u32) -> Option<u32> {
        sinter_kernels::expert_tile(rows, experts, used, &self[device as usize])
    }
}
