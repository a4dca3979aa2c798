//! The functions that a plan exports, and their inputs and outputs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Command, Region, RowCount};

/// The first entry point of a plan that generates, and the name of its output.
pub const LOGITS: &str = "logits";
/// The input of an entry point that reads the batch's tokens.
pub const IDS: &str = "ids";

/// A function of one batch. All entry points of a plan share its devices, weights and page numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EntryPoint {
    pub name: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// In order of `max_tokens`. A call runs the first that holds the batch.
    pub programs: Vec<Program>,
}

/// An input or an output: a matrix of 32-bit elements.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Port {
    /// Unique in its entry point.
    pub name: String,
    pub element: Element,
    pub rows: RowCount,
    pub columns: u32,
    /// Absent for an output, and for an input that the caller writes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Element {
    U32,
    F32,
}

/// What fills an input that the caller does not write.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Source {
    /// The batch's token ids, which must be below `vocabulary`. They lie in [`Region::Step`].
    Batch { vocabulary: u32 },
    /// An output of an earlier entry point, which stays on its device.
    Output { entry_point: String, port: String },
}

/// The code for batches of up to `max_tokens` tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    pub max_tokens: u32,
    /// Runs once in a call.
    pub body: Vec<Command>,
    /// Runs after the body, once for every [`Capacity::outputs`](crate::Capacity::outputs) outputs, and
    /// leaves the body's results intact.
    pub head: Vec<Command>,
    /// Where each port lies, by name, unless it comes from the batch.
    pub ports: BTreeMap<String, Location>,
}

/// Where a port's rows lie. An output in the scratch lasts until the next call. An input lies in a
/// [buffer](crate::Retention::Buffer), at the same place in every program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Location {
    pub device: u32,
    pub region: Region,
    pub offset: u64,
    pub row_bytes: u64,
}

impl EntryPoint {
    /// Token ids in, and a row of logits for each output. Each program has the port [`LOGITS`].
    pub fn of_model(name: &str, vocabulary: u32, programs: Vec<Program>) -> Self {
        let ids = Port::new(IDS, Element::U32, RowCount::Tokens, 1);
        Self {
            name: name.into(),
            inputs: vec![Port { source: Some(Source::Batch { vocabulary }), ..ids }],
            outputs: vec![Port::new(LOGITS, Element::F32, RowCount::Outputs, vocabulary)],
            programs,
        }
    }

    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.inputs.iter().chain(&self.outputs)
    }

    /// The bound on token ids, if it reads them.
    pub fn vocabulary(&self) -> Option<u32> {
        self.inputs.iter().find_map(|port| match port.source {
            Some(Source::Batch { vocabulary }) => Some(vocabulary),
            _ => None,
        })
    }
}

impl Port {
    pub fn new(name: &str, element: Element, rows: RowCount, columns: u32) -> Self {
        Self { name: name.into(), element, rows, columns, source: None }
    }
}

impl Program {
    /// A program of [`EntryPoint::of_model`].
    pub fn with_logits(max_tokens: u32, body: Vec<Command>, head: Vec<Command>, logits: Location) -> Self {
        Self { max_tokens, body, head, ports: [(LOGITS.to_owned(), logits)].into() }
    }

    pub fn commands(&self) -> impl Iterator<Item = &Command> + Clone {
        self.body.iter().chain(&self.head)
    }
}

impl Location {
    pub fn in_scratch(device: u32, offset: u64, row_bytes: u64) -> Self {
        Self { device, region: Region::Scratch, offset, row_bytes }
    }
}
