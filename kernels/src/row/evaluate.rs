//! The arithmetic of row-wise operations, on one vector of columns.

use std::collections::HashMap;

use sinter_ir::{Angles, Binary, Blend, DIGIT_BASE, ImageRows, Op, Operation, Pool, Type, Unary, ValueId};
use sinter_plan::{IMAGE_TOKEN, PAGE_POSITIONS, offload};

use super::Chain;
use super::chain::split_operands;
use super::pool::pooled;
use crate::Argument;
use crate::frame::Frame;
use crate::lang::*;
use crate::storage::{CacheRows, RoutingRow, padded_width};

/// A vector of columns of one row, and the values worked out for it so far.
pub(super) struct Cell {
    pub column: Val,
    known: HashMap<ValueId, Val>,
}

pub(super) struct Evaluator<'a> {
    pub frame: &'a Frame<'a>,
    pub chain: &'a Chain<'a>,
    pub row: Val,
    pub anchor: &'a dyn Fn(ValueId, Val) -> Val,
    /// By the norm's result: what it subtracts and what it then multiplies by.
    pub norms: HashMap<ValueId, (Option<Val>, Val)>,
}

impl Cell {
    pub fn new(column: Val) -> Self {
        Self { column, known: HashMap::new() }
    }

    /// Supplies a result that takes several cells to work out.
    pub fn set(&mut self, value: ValueId, vector: Val) {
        self.known.insert(value, vector);
    }
}

impl Evaluator<'_> {
    pub fn value(&self, value: ValueId, cell: &mut Cell) -> Val {
        if let Some(&known) = cell.known.get(&value) {
            return known;
        }
        let result = match self.chain.operations.iter().find(|operation| operation.result == value) {
            Some(operation) => self.apply(operation, cell),
            None if self.chain.anchors.contains(&value) => (self.anchor)(value, cell.column),
            None => self.load(value, self.row, cell.column),
        };
        cell.known.insert(value, result);
        result
    }

    /// Issues a cell's loads ahead of the reductions, so that their latencies overlap.
    pub fn preload(&self, cell: &mut Cell) {
        for operation in &self.chain.operations {
            let (inputs, _) = split_operands(self.frame.task, operation);
            for &input in inputs.iter().filter(|&&input| self.frame.task.producer(input).is_none()) {
                self.value(input, cell);
            }
        }
    }

    fn load(&self, value: ValueId, row: Val, column: Val) -> Val {
        let frame = self.frame;
        let width = frame.task.width(value);
        let repeats =
            matches!(frame.task.ty(value), Type::Weight(_)) && padded_width(width) != self.chain.width;
        self.start(value, row).at(if repeats { column % width } else { column }, 4).load(F32, frame.lanes())
    }

    /// The first number of a vector, or of a row of an activation.
    fn start(&self, value: ValueId, row: Val) -> Ptr {
        match self.frame.task.ty(value) {
            Type::Weight(_) => self.frame.value(value),
            _ => self.frame.row(value, row),
        }
    }

    /// What a column meets in a vector that has a part for each expert.
    fn expert_part(&self, parts: ValueId, routing: ValueId, column: Val) -> Val {
        let frame = self.frame;
        let Type::Routing { experts, used, .. } = *frame.task.ty(routing) else {
            unreachable!("a verified third operand is a routing")
        };
        let (slice, length) = (self.chain.width / used, frame.task.width(parts) / experts);
        let expert = RoutingRow::new(frame.value(routing), used, self.row).expert(column / slice).load_int();
        let part = frame.value(parts).at(expert, 4 * length);
        if length == 1 { part.load_float() } else { part.at(column % slice, 4).load(F32, frame.lanes()) }
    }

    /// Zero for an expert that another device computes. Its slice is undefined, and reading it would
    /// waste bandwidth, so the load goes to the table.
    fn expert_output(&self, inputs: &[ValueId], expert: Ptr, column: Val) -> Val {
        let &[slices, _, table] = inputs else { return self.load(inputs[0], self.row, column) };
        let table = self.frame.value(table);
        let is_here = table.at(expert.load_int(), 4).load_int().differs(offload::ABSENT as u32);
        let place = self.start(slices, self.row).at(column, 4).if_else(is_here, table);
        is_here.select(place.load(F32, self.frame.lanes()), 0.0)
    }

    fn apply(&self, operation: &Operation, cell: &mut Cell) -> Val {
        let (frame, inputs, column) = (self.frame, &operation.inputs, cell.column);
        let mut input = |index: usize| self.value(inputs[index], cell);
        match operation.op {
            Op::Unary(unary) => self.unary(unary, input(0)),
            Op::Binary(binary) => {
                let (x, y) = match *split_operands(frame.task, operation).1 {
                    [] => (input(0), input(1)),
                    [parts, routing] => (input(0), self.expert_part(parts, routing, column)),
                    _ => {
                        let count = frame.task.width(inputs[1]);
                        let index = if count == 1 { int(0) } else { column / (self.chain.width / count) };
                        (input(0), self.start(inputs[1], self.row).at(index, 4).load_float())
                    }
                };
                if binary == Binary::Add { x + y } else { x * y }
            }
            Op::Columns { first, .. } => self.load(inputs[0], self.row, column + first),
            Op::Spread { first, times, .. } => {
                let of = |lane| {
                    self.start(inputs[0], self.row).at((column + lane) / times + first, 4).load_float()
                };
                match frame.lanes() {
                    lanes if times.is_multiple_of(lanes) => of(0).splat(lanes),
                    lanes => vector_from_fn(lanes, of),
                }
            }
            Op::Resize { from, to } => {
                let of = |lane| {
                    let (group, index) = ((column + lane) / to, (column + lane) % to);
                    let place = self.start(inputs[0], self.row).at(group * from + index.min(from - 1), 4);
                    index.lt(from).select(place.load_float(), 0.0)
                };
                vector_from_fn(frame.lanes(), of)
            }
            Op::Temperature { length, scale } => {
                let steps = 0..frame.context.limits.context.div_ceil(length);
                let factors: Vec<u32> =
                    steps.map(|step| (1.0 + scale * (step as f32).ln_1p()).to_bits()).collect();
                let step = frame.step_word(frame.step.positions, self.row) / length;
                table(&factors).at(step, 4).load_float().splat(frame.lanes())
            }
            Op::Earlier { lag } => {
                let (first_token, _) = frame.span(frame.step_word(frame.step.token_spans, self.row));
                let row = self.row - lag;
                row.ge(first_token).select(self.load(inputs[0], row.max(first_token), column), 0.0)
            }
            Op::CacheRead { lag } => self.cached(inputs[0], lag, column),
            Op::Pool { stride } => pooled(frame, inputs, stride, self.row, column),
            Op::Blend(blend) => self.blend(blend, inputs, column),
            Op::TokenDigits => {
                let number = frame.step_word(frame.step.ids, self.row) + 1;
                let mut lanes = vec![float(0.0); frame.lanes() as usize];
                lanes[..2].copy_from_slice(&[number % DIGIT_BASE, number / DIGIT_BASE].map(Val::to_float));
                column.equals(0).select(vector(&lanes), 0.0)
            }
            Op::Norm { .. } => {
                let (x, (mean, scale)) = (input(0), self.norms[&operation.result]);
                mean.map_or(x, |mean| x - mean) * scale
            }
            Op::Angles(angles) => self.angles(angles, inputs.first().copied(), column),
            Op::Rope { head_size } => self.rope(input(0), inputs[1], head_size, column % head_size),
            Op::SelectOutputs => self.load(inputs[0], frame.step_word(frame.step.outputs, self.row), column),
            Op::ImageRows(ImageRows { first, rows, width, .. }) => {
                let id = frame.step_word(frame.step.ids, self.row);
                let (is_image, text) = (id.lt(0), if inputs.is_empty() { float(0.0) } else { input(0) });
                let buffer =
                    frame.argument(Argument::ImageRows { bytes: 4 * u64::from(rows) * u64::from(width) });
                let row = is_image.select((id & !IMAGE_TOKEN).min(rows - 1), 0);
                is_image
                    .select(buffer.at(row, 4 * width).at(column + first, 4).load(F32, frame.lanes()), text)
            }
            Op::Concat => {
                let left = frame.task.width(inputs[0]);
                let is_left = column.lt(left);
                let start = frame.row(inputs[0], self.row).if_else(is_left, frame.row(inputs[1], self.row));
                start.at(is_left.select(column, column - left), 4).load(F32, frame.lanes())
            }
            Op::Collect(pool) => self.collected(pool, inputs[0], column),
            Op::Input { width } => {
                let port = frame.argument(Argument::Port { of: operation.result, columns: width });
                port.at(self.row, 4 * width).at(column, 4).load(F32, frame.lanes())
            }
            Op::Combine => {
                let used = frame.task.width(inputs[0]) / self.chain.width;
                let routing = RoutingRow::new(frame.value(inputs[1]), used, self.row);
                (0..used).fold(float(0.0), |sum, rank| {
                    let output =
                        self.expert_output(inputs, routing.expert(rank), column + rank * self.chain.width);
                    output.mul_add(routing.factor(rank).load_float(), sum)
                })
            }
            // Their rounding happens in the store.
            Op::Quantize(_) | Op::CacheWrite { .. } => input(0),
            _ => unreachable!("{:?} is not row-wise", operation.op),
        }
    }

    fn blend(&self, Blend { inputs, outputs, first }: Blend, operands: &[ValueId], column: Val) -> Val {
        let slice = self.chain.width / outputs;
        let (output, offset) = if outputs == 1 { (int(0), column) } else { (column / slice, column % slice) };
        (0..inputs).fold(float(0.0), |sum, input| {
            let factor = operands.get(1).map_or(float(1.0), |&factors| {
                self.start(factors, self.row).at(output + (first + input * outputs), 4).load_float()
            });
            self.load(operands[0], self.row, offset + input * slice).mul_add(factor, sum)
        })
    }

    /// A mean adds its tokens in order, so it does not depend on where they lie in the step.
    fn collected(&self, pool: Pool, x: ValueId, column: Val) -> Val {
        let (frame, width) = (self.frame, self.frame.task.width(x));
        let own = frame.step_word(frame.step.outputs, self.row);
        let load =
            |token: Val, column: Val| frame.row(x, token.max(0)).at(column, 4).load(F32, frame.lanes());
        let (first, count) = match pool {
            Pool::Span => frame.span(frame.step_word(frame.step.token_spans, own)),
            Pool::Mean(count) => (own - (count - 1), int(count)),
            Pool::Join(count) => return load(own - (count - 1) + column / width, column % width),
        };
        let sum = Var::new(float(0.0).splat(frame.lanes()));
        repeat(count, |token| sum.update(|sum| sum + load(first + token, column)));
        sum.get() * frame.reciprocal(count.to_float())
    }

    fn cached(&self, value: ValueId, lag: u32, column: Val) -> Val {
        let (frame, cache) = (self.frame, self.frame.task.cache(value));
        let wanted = frame.step_word(frame.step.positions, self.row) - lag;
        let (span, position) = (frame.step_word(frame.step.token_spans, self.row), wanted.max(0));
        let page = frame.page(cache, (span, self.row), position);
        let rows = CacheRows::new(frame.value(value), cache, page, column / cache.head_size);
        wanted
            .ge(0)
            .select(rows.skip(position % PAGE_POSITIONS).load(column % cache.head_size, frame.lanes()), 0.0)
    }

    fn unary(&self, unary: Unary, x: Val) -> Val {
        let sigmoid = |x| self.frame.sigmoid(x);
        match unary {
            Unary::Silu => x * sigmoid(x),
            // (1 + tanh y) / 2 is the sigmoid of 2y.
            Unary::Gelu => {
                x * sigmoid((x * x).mul_add(0.044_715, 1.0) * x * (8.0 / std::f32::consts::PI).sqrt())
            }
            Unary::GeluErf => x * sigmoid(math::normal_logit(x)),
            Unary::Sigmoid => sigmoid(x),
            Unary::Tanh => self.frame.tanh(x),
            Unary::Softplus => self.frame.softplus(x),
            Unary::SignedRoot { least } => {
                x.abs().max(least).sqrt() * x.gt(0.0).select(1.0, x.lt(0.0).select(-1.0, x))
            }
            Unary::Scale(factor) => x * factor,
            Unary::Offset(by) => x + by,
            Unary::Clamp { low, high } => x.max(low).min(high),
        }
    }

    fn angles(&self, angles: Angles, divisors: Option<ValueId>, column: Val) -> Val {
        let (frame, lanes) = (self.frame, self.frame.lanes());
        let frequencies: Vec<u32> =
            (0..self.chain.width).map(|column| angles.frequency(column / 2).to_bits()).collect();
        let mut frequency = table(&frequencies).at(column, 4).load(F32, lanes);
        if let Some(divisors) = divisors {
            let divisors = frame.value(divisors).at(column, 2);
            frequency = frequency / vector_from_fn(lanes, |lane| divisors.plus(lane / 2 * 4).load_float());
        }
        let position = match angles.settled {
            true => frame.settled(frame.step_word(frame.step.token_spans, self.row)),
            false => frame.step_word(frame.step.positions, self.row),
        };
        let position = angles.sections.zip(frame.step.axes).map_or(position, |(sections, axes)| {
            let of_columns = Vec::from_iter((0..self.chain.width).map(|column| sections.axis(column / 2)));
            let axis = table(&of_columns).at(column, 4).load(I32, lanes);
            let [time, height, width] = [0, 1, 2].map(|axis| frame.step_word(axes + axis, self.row * 3));
            axis.equals(0).select(time, axis.equals(1).select(height, width))
        });
        let (cos, sin) = math::cos_sin(frequency * (position - position % angles.stride).to_float());
        cos.shuffle_with(sin, |lane| lane + lane % 2 * lanes) * angles.magnitude
    }

    fn rope(&self, x: Val, angles: ValueId, head_size: u32, index: Val) -> Val {
        let (lanes, rotated) = (self.frame.lanes(), self.frame.task.width(angles));
        let partial = rotated < head_size;
        let turn = self.load(
            angles,
            self.row,
            if partial { index.min(padded_width(rotated) - lanes) } else { index },
        );
        let (cos, sin) = (turn.shuffle(|lane| lane & !1), turn.shuffle(|lane| lane | 1));
        let signs: Vec<Val> = (0..lanes).map(|lane| float(if lane % 2 == 0 { -1.0 } else { 1.0 })).collect();
        let turned = x.mul_add(cos, x.shuffle(|lane| lane ^ 1) * (sin * vector(&signs)));
        if !partial {
            return turned;
        }
        (vector_from_fn(lanes, int) + index).lt(rotated).select(turned, x)
    }
}
