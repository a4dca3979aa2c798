//! The verifier of the kernel IR, which every kernel passes before it is lowered.
//!
//! A new operation needs an arm in [`signature`], and one in [`capability`] unless every target has it.

mod capability;
mod local_bounds;
mod signature;
#[cfg(test)]
mod tests;

use self::local_bounds::{LocalBounds, Reach};
use super::ir::{Kernel, Op, Statement, Type, ValueId};
use super::print::mnemonic;
use crate::Target;

/// A kernel that breaks a rule of the IR, or asks for what its target lacks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{generator} made a bad kernel `{kernel}`: {place}: {reason}")]
pub struct VerifyError {
    /// See [`Kernel::generator`].
    pub generator: &'static str,
    pub kernel: String,
    /// The operation, with its values as the kernel's text numbers them.
    pub place: String,
    pub reason: String,
}

type Verdict = Result<(), String>;

pub fn verify(kernel: &Kernel, target: &Target) -> Result<(), VerifyError> {
    let mut verifier = Verifier {
        kernel,
        target,
        values: vec![Definition::NotYet; kernel.values.len()],
        in_scope: Vec::new(),
        bounds: LocalBounds::new(kernel, target),
    };
    capability::launch(kernel, target).map_err(|reason| verifier.error("its launch".into(), reason))?;
    verifier.statements(&kernel.body, Reach::CERTAIN)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Definition {
    NotYet,
    InScope,
    OutOfScope,
}

struct Verifier<'a> {
    kernel: &'a Kernel,
    target: &'a Target,
    values: Vec<Definition>,
    /// In the order of their definitions.
    in_scope: Vec<ValueId>,
    bounds: LocalBounds,
}

impl Verifier<'_> {
    fn statements(&mut self, statements: &[Statement], reach: Reach) -> Result<(), VerifyError> {
        statements.iter().try_for_each(|statement| self.statement(statement, reach))
    }

    fn statement(&mut self, statement: &Statement, reach: Reach) -> Result<(), VerifyError> {
        match statement {
            Statement::Do { op, operands, results } => self
                .operation(op, operands, results, reach)
                .map_err(|reason| self.error(describe(op, operands, results), reason)),
            Statement::If { condition, then, otherwise } => {
                self.condition("if", *condition)?;
                for (statements, taken) in [(then, true), (otherwise, false)] {
                    let reach = self.bounds.reach_if(reach, *condition, taken);
                    self.scope(|verifier| verifier.statements(statements, reach))?;
                }
                Ok(())
            }
            Statement::While { head, condition, body } => self.scope(|verifier| {
                verifier.statements(head, reach)?;
                verifier.condition("while", *condition)?;
                verifier.statements(body, verifier.bounds.reach_if(reach, *condition, true))
            }),
        }
    }

    fn scope(&mut self, check: impl FnOnce(&mut Self) -> Result<(), VerifyError>) -> Result<(), VerifyError> {
        let outer = self.in_scope.len();
        check(self)?;
        for value in self.in_scope.drain(outer..) {
            self.values[value.0 as usize] = Definition::OutOfScope;
        }
        Ok(())
    }

    fn condition(&self, keyword: &str, condition: ValueId) -> Result<(), VerifyError> {
        let verdict = self.used(condition).and_then(|ty| {
            require(ty == Type::BOOL, || format!("its condition is {ty}, and must be {}", Type::BOOL))
        });
        verdict.map_err(|reason| self.error(format!("`{keyword} v{}`", condition.0), reason))
    }

    fn operation(&mut self, op: &Op, operands: &[ValueId], results: &[ValueId], reach: Reach) -> Verdict {
        let takes = operands.iter().map(|&value| self.used(value)).collect::<Result<Vec<_>, _>>()?;
        let gives = results.iter().map(|&value| self.define(value)).collect::<Result<Vec<_>, _>>()?;
        let found = signature::Signature { takes, gives };
        capability::operation(op, &found, self.target)?;
        signature::check(op, &found, self.kernel)?;
        self.bounds.operation(op, operands, results, &found, reach)
    }

    fn used(&self, value: ValueId) -> Result<Type, String> {
        match self.values.get(value.0 as usize) {
            Some(Definition::InScope) => Ok(self.kernel.values[value.0 as usize]),
            Some(Definition::OutOfScope) => {
                Err(format!("v{} is used outside the branch or loop that defines it", value.0))
            }
            Some(Definition::NotYet) | None => Err(format!("v{} is used before its definition", value.0)),
        }
    }

    fn define(&mut self, value: ValueId) -> Result<Type, String> {
        let definition =
            self.values.get_mut(value.0 as usize).ok_or_else(|| format!("v{} has no type", value.0))?;
        require(*definition == Definition::NotYet, || format!("v{} is defined twice", value.0))?;
        *definition = Definition::InScope;
        self.in_scope.push(value);
        Ok(self.kernel.values[value.0 as usize])
    }

    fn error(&self, place: String, reason: String) -> VerifyError {
        VerifyError { generator: self.kernel.generator, kernel: self.kernel.name.clone(), place, reason }
    }
}

fn require(holds: bool, reason: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(reason()) }
}

fn describe(op: &Op, operands: &[ValueId], results: &[ValueId]) -> String {
    let list = |values: &[ValueId]| {
        values.iter().map(|value| format!("v{}", value.0)).collect::<Vec<_>>().join(", ")
    };
    let name = mnemonic(op);
    let defined = if results.is_empty() { String::new() } else { list(results) + " = " };
    format!("`{}`", format!("{defined}{name} {}", list(operands)).trim_end())
}
