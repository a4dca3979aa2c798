//! Joins compiled functions into position-independent code.

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::{ExternalName, Function, UserExternalName};
use cranelift_codegen::{CompiledCode, FinalizedRelocTarget};

use crate::machine::arm;
use crate::{Error, Result};

const ALIGNMENT: usize = 64;

/// Something that a function reaches relative to itself.
#[derive(Clone, Copy)]
pub(super) enum Symbol {
    /// An offset in the code so far.
    Code(u64),
    /// One of the function's own tables.
    Table(u32),
}

/// A function followed by its tables.
pub(super) struct Object {
    bytes: Vec<u8>,
    tables: Vec<usize>,
    references: Vec<Reference>,
    /// Both are empty unless a listing was asked for.
    pub clif: String,
    pub listing: String,
}

struct Reference {
    offset: usize,
    kind: Reloc,
    symbol: Symbol,
    addend: i64,
}

impl Symbol {
    /// An offset that is cut short here belongs to code too long for [`Object::append_to`].
    pub fn name(self) -> UserExternalName {
        match self {
            Self::Code(offset) => UserExternalName::new(0, offset as u32),
            Self::Table(index) => UserExternalName::new(1, index),
        }
    }

    fn named(name: &UserExternalName) -> Self {
        if name.namespace == 0 { Self::Code(name.index.into()) } else { Self::Table(name.index) }
    }
}

impl Object {
    pub fn new(code: &CompiledCode, function: &Function, tables: &[Vec<u32>]) -> Result<Self> {
        let references = code.buffer.relocs().iter().map(|reloc| match &reloc.target {
            FinalizedRelocTarget::ExternalName(ExternalName::User(name)) => Ok(Reference {
                offset: reloc.offset as usize,
                kind: reloc.kind,
                symbol: Symbol::named(&function.params.user_named_funcs()[*name]),
                addend: reloc.addend,
            }),
            other => Err(Error::Internal(format!("Cranelift code refers to {other:?}, outside the plan"))),
        });
        let mut bytes = super::prefetch::finished_bytes(code)?;
        let tables =
            tables.iter().map(|table| append(&mut bytes, table.iter().flat_map(|word| word.to_le_bytes())));
        Ok(Self {
            tables: tables.collect(),
            bytes,
            references: references.collect::<Result<_>>()?,
            clif: code.vcode.as_ref().map(|_| function.to_string()).unwrap_or_default(),
            listing: code.vcode.clone().unwrap_or_default(),
        })
    }

    /// Gives the function's entry. The code must be mapped at a page boundary.
    pub fn append_to(self, code: &mut Vec<u8>) -> Result<u64> {
        let entry = append(code, self.bytes);
        for Reference { offset, kind, symbol, addend } in self.references {
            let target = match symbol {
                Symbol::Code(offset) => offset as i64,
                Symbol::Table(index) => (entry + self.tables[index as usize]) as i64,
            };
            let place = entry + offset;
            let word = code[place..].first_chunk_mut().expect("a reference is within its function");
            let field = encode(kind, place as i64, target + addend).ok_or_else(|| {
                Error::Internal(format!("cannot resolve {kind} at offset {place} of the code"))
            })?;
            *word = (u32::from_le_bytes(*word) | field).to_le_bytes();
        }
        Ok(entry as u64)
    }
}

/// The bits that make the word at `place` refer to `target`.
fn encode(kind: Reloc, place: i64, target: i64) -> Option<u32> {
    let distance = i32::try_from(place).ok()?.checked_neg()?.checked_add(target.try_into().ok()?)?;
    match kind {
        Reloc::X86PCRel4 | Reloc::X86CallPCRel4 => Some(distance as u32),
        Reloc::Arm64Call => (distance.abs() < 1 << 27).then_some((distance >> 2) as u32 & 0x03ff_ffff),
        Reloc::Aarch64AdrPrelPgHi21 => Some(arm::page_immediate(place, target)),
        Reloc::Aarch64AddAbsLo12Nc => Some(arm::offset_immediate(target, 1)),
        _ => None,
    }
}

fn append(code: &mut Vec<u8>, bytes: impl IntoIterator<Item = u8>) -> usize {
    let start = code.len().next_multiple_of(ALIGNMENT);
    code.resize(start, 0);
    code.extend(bytes);
    start
}
