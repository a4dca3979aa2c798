//! Runs one generated kernel by itself, in strict mode, on a step of chosen spans.

use sinter_codegen::{CpuCodegen, Machine};
use sinter_ir::{Op, Operation, ValueId};
use sinter_kernels::{Argument, Context, Task, generate};
use sinter_plan::{Capacity, Limits, StepCounts, StepLayout};
use sinter_sim::Device;

use crate::{STRICT, launch};

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub position: u32,
    pub tokens: u32,
}

/// Span `i` has state slot `i`.
pub struct Step<'a> {
    pub target: &'a str,
    pub limits: Limits,
    pub spans: &'a [Span],
}

pub struct Outcome {
    pub result: Vec<f32>,
    pub state: Vec<f32>,
}

pub fn spans(positions_and_tokens: &[(u32, u32)]) -> Vec<Span> {
    positions_and_tokens.iter().map(|&(position, tokens)| Span { position, tokens }).collect()
}

pub fn operation(op: Op, inputs: &[u32], result: u32) -> Operation {
    Operation { op, inputs: inputs.iter().copied().map(ValueId).collect(), result: ValueId(result) }
}

/// Seeded numbers between -1 and 1.
pub fn noise(seed: u64, count: u32) -> Vec<f32> {
    let number = |index: u64| {
        let mixed = (index + (seed << 32) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count.into()).map(number).collect()
}

pub fn bytes_of(floats: &[f32]) -> Vec<u8> {
    floats.iter().flat_map(|float| float.to_le_bytes()).collect()
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Each run of `size` numbers must be within a few roundings to half floats, by its own length or the
/// typical one. A run can be short because its terms cancel, and their errors do not.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], size: u32) {
    assert_eq!(actual.len(), expected.len());
    let typical = dot(expected, expected) * size as f32 / expected.len() as f32;
    for (index, (actual, expected)) in
        actual.chunks(size as usize).zip(expected.chunks(size as usize)).enumerate()
    {
        let errors: Vec<f32> = actual.iter().zip(expected).map(|(a, b)| a - b).collect();
        let error = (dot(&errors, &errors) / dot(expected, expected).max(typical)).sqrt();
        assert!(error < 3e-3, "run {index} has a relative error of {error}");
    }
}

impl Step<'_> {
    pub fn tokens(&self) -> u32 {
        self.spans.iter().map(|span| span.tokens).sum()
    }

    /// The span and the position of each token.
    pub fn places(&self) -> impl Iterator<Item = (u32, u32)> {
        let places = |(index, span): (u32, &Span)| {
            (span.position..span.position + span.tokens).map(move |at| (index, at))
        };
        (0..).zip(self.spans).flat_map(places)
    }

    /// The pool's pages, and a sequence's. They lie backwards, among those of the others.
    pub fn pages(&self) -> u32 {
        self.spans.len() as u32 * StepLayout::new(Capacity::of(self.limits)).pages_per_sequence
    }

    pub fn page(&self, span: u32, index: u32) -> u32 {
        self.pages() - 1 - (index * self.spans.len() as u32 + span)
    }

    /// `inputs` are the task's first values, and its one output has `width` floats for each token.
    pub fn run(&self, task: &Task, inputs: &[Vec<u8>], state: &[f32], width: u32) -> Outcome {
        let target = Machine::parse(self.target, CpuCodegen::Auto).unwrap().target();
        let generated =
            generate(task, &Context::new(target, Capacity::of(self.limits), self.limits.step_tokens))
                .unwrap();
        let contents = |argument: &Argument| match *argument {
            Argument::Step => self.words().into_iter().flat_map(u32::to_le_bytes).collect(),
            Argument::Value(value) if task.outputs.contains(&value) => {
                vec![0xff; (4 * width * self.tokens()) as usize]
            }
            Argument::Value(value) => inputs[value.0 as usize].clone(),
            Argument::State { .. } => bytes_of(state),
            Argument::Temporary { bytes } => vec![0xff; bytes as usize],
            Argument::Counters { bytes } => vec![0; bytes as usize],
            Argument::Port { .. } | Argument::ImageRows { .. } => unreachable!("no task here has a port"),
        };
        let buffers: Vec<Vec<u8>> = generated.arguments.iter().map(contents).collect();
        let mut device = Device::new(STRICT).unwrap();
        let upload = |bytes: &Vec<u8>| {
            let address = device.allocate(bytes.len() as u64).unwrap();
            device.upload(address, bytes).unwrap();
            address
        };
        let addresses: Vec<u64> = buffers.iter().map(upload).collect();
        let counts = StepCounts { tokens: self.tokens(), outputs: 0, spans: self.spans.len() as u32 };
        launch(&mut device, &generated.kernel, [generated.grid.x, generated.grid.y(counts)], &addresses)
            .unwrap();

        let mut outcome = Outcome { result: Vec::new(), state: Vec::new() };
        for ((argument, address), mut bytes) in generated.arguments.iter().zip(addresses).zip(buffers) {
            device.download(address, &mut bytes).unwrap();
            let floats = || bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
            match argument {
                Argument::Value(value) if task.outputs.contains(value) => outcome.result = floats(),
                Argument::State { .. } => outcome.state = floats(),
                Argument::Counters { .. } => {
                    assert!(bytes.iter().all(|&byte| byte == 0), "a counter is left over")
                }
                _ => {}
            }
        }
        outcome
    }

    /// What the step does not set is far out of any range.
    fn words(&self) -> Vec<u32> {
        let layout = StepLayout::new(Capacity::of(self.limits));
        let mut words = vec![0x0fff_ffff; layout.words as usize];
        let mut set = |array: u32, index: u32, value: u32| words[(array + index) as usize] = value;
        set(StepLayout::TOKEN_COUNT, 0, self.tokens());
        set(StepLayout::SPAN_COUNT, 0, self.spans.len() as u32);
        for (token, (index, position)) in (0..).zip(self.places()) {
            set(layout.positions, token, position);
            set(layout.token_spans, token, index);
            set(layout.seats, token, index);
            if position == self.spans[index as usize].position {
                set(layout.spans, 2 * index, token);
            }
        }
        for (index, span) in (0..).zip(self.spans) {
            set(layout.spans, 2 * index + 1, span.tokens);
            for page in 0..(span.position + span.tokens).div_ceil(sinter_plan::PAGE_POSITIONS) {
                set(layout.page_tables, index * layout.pages_per_sequence + page, self.page(index, page));
            }
        }
        words
    }
}
