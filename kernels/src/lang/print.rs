//! The kernel IR as text, for people to read. Nothing parses it.
//!
//! Constants, arguments and variables stand where they are used, so that a line is an instruction.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};

use super::ir::{Access, Kernel, Op, Scalar, Space, Statement, Type, ValueId};

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { name, arguments, threads, local_bytes, .. } = self;
        writeln!(f, "kernel {name}(arguments={arguments}, threads={threads}, local_bytes={local_bytes}) {{")?;
        for (index, table) in self.tables.iter().enumerate() {
            writeln!(f, "  table{index}: {} words", table.len())?;
        }
        Printer { kernel: self, inline: HashMap::new() }.statements(f, &self.body, 1)?;
        writeln!(f, "}}")
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(match self.scalar {
            Scalar::Bool => "bool",
            Scalar::I32 => "i32",
            Scalar::F32 => "f32",
            Scalar::Pointer(Space::Global) => "*global",
            Scalar::Pointer(Space::Local) => "*local",
        })?;
        if self.lanes > 1 { write!(f, "x{}", self.lanes) } else { Ok(()) }
    }
}

struct Printer<'a> {
    kernel: &'a Kernel,
    /// The text of each value that has no line of its own.
    inline: HashMap<ValueId, String>,
}

impl Printer<'_> {
    fn statements(&mut self, f: &mut Formatter, statements: &[Statement], depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        for statement in statements {
            match statement {
                Statement::Do { op, operands, results } => {
                    if let Some(line) = self.operation(op, operands, results) {
                        writeln!(f, "{indent}{line}")?;
                    }
                }
                Statement::If { condition, then, otherwise } => {
                    writeln!(f, "{indent}if {} {{", self.list(&[*condition]))?;
                    self.statements(f, then, depth + 1)?;
                    if !otherwise.is_empty() {
                        writeln!(f, "{indent}}} else {{")?;
                        self.statements(f, otherwise, depth + 1)?;
                    }
                    writeln!(f, "{indent}}}")?;
                }
                Statement::While { head, condition, body } => {
                    writeln!(f, "{indent}loop {{")?;
                    self.statements(f, head, depth + 1)?;
                    writeln!(f, "{indent}  break unless {}", self.list(&[*condition]))?;
                    self.statements(f, body, depth + 1)?;
                    writeln!(f, "{indent}}}")?;
                }
            }
        }
        Ok(())
    }

    fn operation(&mut self, op: &Op, operands: &[ValueId], results: &[ValueId]) -> Option<String> {
        let ty = results.first().map(|result| self.kernel.values[result.0 as usize]);
        if let Some(text) = ty.and_then(|ty| inline_text(op, ty)) {
            self.inline.insert(results[0], text);
            return None;
        }
        let list = self.list(operands);
        let expression = match op {
            Op::Get(variable) => format!("var{variable}"),
            Op::Set(variable) => format!("var{variable} = {list}"),
            Op::Offset { stride } => {
                format!("{} + {} * {stride}", self.list(&operands[..1]), self.list(&operands[1..]))
            }
            Op::Load { element, offset, access: Access::Plain } => {
                format!("load.{} [{list}{offset:+}]", words(element))
            }
            Op::Load { element, offset, access } => {
                format!("load.{}.{} [{list}{offset:+}]", words(element), words(access))
            }
            Op::Store { element, offset } => {
                format!(
                    "store.{} [{}{offset:+}], {}",
                    words(element),
                    self.list(&operands[..1]),
                    self.list(&operands[1..])
                )
            }
            _ => format!("{} {list}", mnemonic(op)),
        };
        let defined = ty.map(|ty| format!("{}: {ty} = ", self.list(results))).unwrap_or_default();
        Some(defined + expression.trim_end())
    }

    fn list(&self, values: &[ValueId]) -> String {
        let text =
            |value: &ValueId| self.inline.get(value).cloned().unwrap_or_else(|| format!("v{}", value.0));
        values.iter().map(text).collect::<Vec<_>>().join(", ")
    }
}

fn inline_text(op: &Op, ty: Type) -> Option<String> {
    Some(match (op, ty.scalar) {
        (&Op::Constant(bits), Scalar::F32) => format!("{:?}", f32::from_bits(bits)),
        (&Op::Constant(bits), Scalar::Bool) => (bits != 0).to_string(),
        (&Op::Constant(bits), _) if (bits as i32).unsigned_abs() < 1 << 18 => (bits as i32).to_string(),
        (Op::Constant(bits), _) => format!("{bits:#010x}"),
        (Op::Argument(index), _) => format!("arg{index}"),
        (Op::Table(index), _) => format!("table{index}"),
        (Op::BlockX | Op::BlockY | Op::LocalBase, _) => words(op),
        _ => return None,
    })
}

pub(super) fn mnemonic(op: &Op) -> String {
    match op {
        Op::Unary(inner) => words(inner),
        Op::Binary(inner) => words(inner),
        Op::Compare(inner) => words(inner),
        Op::Cpu(inner) => words(inner),
        Op::Gpu(inner) => words(inner),
        _ => words(op),
    }
}

/// `ShuffleXor(4)` as `shuffle_xor(4)`, so that a new operation needs no entry here.
fn words(op: &impl fmt::Debug) -> String {
    let mut text = String::new();
    for character in format!("{op:?}").chars() {
        if character.is_ascii_uppercase() && text.ends_with(|last: char| last.is_ascii_alphanumeric()) {
            text.push('_');
        }
        text.push(character.to_ascii_lowercase());
    }
    text
}

#[test]
fn a_line_is_an_instruction() {
    use super::*;
    let kernel = trace("double", 1, || argument(0).store(F32, argument(1).load(F32, 4) * 2.0));
    let text = kernel.to_string();
    assert_eq!(text.lines().count(), 5, "{text}");
    for part in [": f32x4 = load.f32 [arg1+0]", "= mul v", ", 2.0\n", "  store.f32 [arg0+0], v"] {
        assert!(text.contains(part), "{text}");
    }
}
