//! Links an object file into a blob of position-independent code.

use std::collections::HashMap;
use std::error::Error;

use object::{
    File, Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, SectionKind, Symbol,
    SymbolKind, elf,
};

use crate::machine::arm;

/// Sections start on a cache line, which is also the widest vector.
const ALIGNMENT: usize = 64;

/// Appends the code and constants of an object with one function, and gives that function's offset.
pub fn append(code: &mut Vec<u8>, object: &[u8]) -> Result<u64, Box<dyn Error>> {
    let file = File::parse(object)?;
    let mut starts = HashMap::new();
    for section in file.sections() {
        if matches!(
            section.kind(),
            SectionKind::Text | SectionKind::ReadOnlyData | SectionKind::ReadOnlyString
        ) {
            code.resize(code.len().next_multiple_of(ALIGNMENT.max(section.align() as usize)), 0);
            starts.insert(section.index(), code.len() as u64);
            code.extend(section.data()?);
        }
    }
    let address = |symbol: Symbol| match symbol.section_index().and_then(|section| starts.get(&section)) {
        Some(start) => Ok(start + symbol.address()),
        None => Err(format!("the code refers to `{}`, which is outside it", symbol.name().unwrap_or("?"))),
    };

    for section in file.sections() {
        let Some(start) = starts.get(&section.index()) else { continue };
        for (offset, relocation) in section.relocations() {
            let unsupported = || format!("the code needs a relocation at load: {relocation:?}");
            let (RelocationFlags::Elf { r_type }, RelocationTarget::Symbol(symbol)) =
                (relocation.flags(), relocation.target())
            else {
                return Err(unsupported().into());
            };
            let target = address(file.symbol_by_index(symbol)?)? as i64 + relocation.addend();
            let field = encode(r_type, (start + offset) as i64, target).ok_or_else(unsupported)?;
            let word = code[(start + offset) as usize..].first_chunk_mut().ok_or_else(unsupported)?;
            *word = (u32::from_le_bytes(*word) | field).to_le_bytes();
        }
    }
    let function = file.symbols().find(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition());
    Ok(address(function.ok_or("the object has no function")?)?)
}

/// The bits that make the word at `place` refer to `target`. The two architectures' numbers do not
/// overlap. Arm's pairs of page and offset rely on the code being mapped at a page boundary.
fn encode(relocation: u32, place: i64, target: i64) -> Option<u32> {
    let distance = i32::try_from(target - place).ok()?;
    let in_page = |unit: u32| Some(arm::offset_immediate(target, unit));
    match relocation {
        elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 => Some(distance as u32),
        elf::R_AARCH64_ADR_PREL_PG_HI21 => Some(arm::page_immediate(place, target)),
        elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC => in_page(1),
        elf::R_AARCH64_LDST16_ABS_LO12_NC => in_page(2),
        elf::R_AARCH64_LDST32_ABS_LO12_NC => in_page(4),
        elf::R_AARCH64_LDST64_ABS_LO12_NC => in_page(8),
        elf::R_AARCH64_LDST128_ABS_LO12_NC => in_page(16),
        _ => None,
    }
}
