//! Links an object file into a blob of position-independent code.

use std::collections::HashMap;
use std::error::Error;

use object::{
    File, Object, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionKind, Symbol,
    SymbolKind,
};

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
            let (
                RelocationKind::Relative | RelocationKind::PltRelative,
                32,
                RelocationTarget::Symbol(symbol),
            ) = (relocation.kind(), relocation.size(), relocation.target())
            else {
                return Err(format!("the code needs a relocation at load: {relocation:?}").into());
            };
            let place = start + offset;
            let distance =
                address(file.symbol_by_index(symbol)?)? as i64 + relocation.addend() - place as i64;
            code[place as usize..][..4].copy_from_slice(&i32::try_from(distance)?.to_le_bytes());
        }
    }
    let function = file.symbols().find(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition());
    Ok(address(function.ok_or("the object has no function")?)?)
}
