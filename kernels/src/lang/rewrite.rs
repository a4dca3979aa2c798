//! What the passes share that change a kernel after it was traced.

use super::ir::{Kernel, Op, Statement, ValueId};
use super::trace::{nested, trace, with_kernel};
use super::{Val, exchange, wmma};
use crate::{Gpu, Target};

/// Replaces the shuffles or the wgmmas that a target lacks.
pub(crate) fn legalize(kernel: Kernel, target: &Target) -> Kernel {
    match *target {
        Target::Gpu(Gpu { shuffles: false, .. }) => exchange::replace_shuffles(kernel),
        Target::Gpu(Gpu { wmma: Some(fragments), .. }) => wmma::replace_wgmmas(kernel, fragments),
        _ => kernel,
    }
}

/// Traces a kernel anew, with its values, variables and memory. `record` gets its old statements.
pub(super) fn retrace(mut kernel: Kernel, record: impl FnOnce(Vec<Statement>)) -> Kernel {
    let body = std::mem::take(&mut kernel.body);
    trace("", kernel.threads, || {
        with_kernel(|open| *open = kernel);
        record(body);
    })
}

/// A value of the kernel that is being retraced.
pub(super) fn old_value(id: ValueId) -> Val {
    Val { id, ty: with_kernel(|kernel| kernel.values[id.0 as usize]), known: None }
}

/// Records statements again. `expand` may record others in place of an operation, and then gives the value of
/// its last one, which stands for the operation's one result.
pub(super) fn expand_operations(statements: Vec<Statement>, expand: &dyn Fn(&Op, &[ValueId]) -> Option<Val>) {
    let inner = |statements| nested(|| expand_operations(statements, expand)).0;
    for statement in statements {
        let kept = match statement {
            Statement::Do { op, operands, results } => match expand(&op, &operands) {
                Some(last) => redefine(last, results),
                None => Statement::Do { op, operands, results },
            },
            Statement::If { condition, then, otherwise } => {
                Statement::If { condition, then: inner(then), otherwise: inner(otherwise) }
            }
            Statement::While { head, condition, body } => {
                Statement::While { head: inner(head), condition, body: inner(body) }
            }
        };
        with_kernel(|kernel| kernel.body.push(kept));
    }
}

/// Takes back the statement that has just defined `last`, and gives it with other results.
fn redefine(last: Val, results: Vec<ValueId>) -> Statement {
    match with_kernel(|kernel| kernel.body.pop()) {
        Some(Statement::Do { op, operands, results: own }) if own == [last.id] => {
            Statement::Do { op, operands, results }
        }
        _ => unreachable!("an expansion ends with its result"),
    }
}
