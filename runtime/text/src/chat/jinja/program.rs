//! From a template's source to instructions that stay within a budget.

use std::collections::HashSet;

use minijinja::machinery::{
    CodeGenerator, Instruction, Instructions, Token, WhitespaceConfig, parse, tokenize,
};
use minijinja::{Error, Value};

use super::ChatError;
use super::builtins::hook;

const NAME: &str = "chat template";
const LONGEST_SOURCE: usize = 1 << 20;
/// The compiler recurses for each operator in a chain, and for each `elif`.
const MOST_IN_A_CHAIN: usize = 1000;
/// Each level of a recursion has its own copy of them.
const MOST_VARIABLES: usize = 1000;
const WHITE_SPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };
/// A filter that is compiled to nothing. It keeps the compiler from working out `'a' * 1000000000` itself.
const UNFOLDED: &str = "_unfolded";
/// Says that MiniJinja is to look a filter up by its name.
const BY_NAME: u8 = u8::MAX;

/// The source that [`compile`] takes.
pub fn prepare(source: &str) -> Result<String, ChatError> {
    if source.len() > LONGEST_SOURCE {
        return Err(ChatError::PastLimit(format!("{} MiB of source", LONGEST_SOURCE >> 20)));
    }
    // Jinja reads any line ending as LF.
    let source = source.replace("\r\n", "\n");
    let (mut prepared, mut copied) = (String::new(), 0);
    let (mut in_this_tag, mut elifs, mut starts_block) = (0, 0, false);
    for token in tokenize(&source, false, Default::default(), WHITE_SPACE) {
        let (token, span) = token.map_err(syntax)?;
        let place = span.start_offset as usize..span.end_offset as usize;
        let replacement = match token {
            // These mark text for training, and do nothing here.
            Token::Ident("generation") if starts_block => Some("if true".into()),
            Token::Ident("endgeneration") if starts_block => Some("endif".into()),
            Token::Plus | Token::Mul | Token::Tilde => {
                Some(format!("|{UNFOLDED} {}", &source[place.clone()]))
            }
            _ => None,
        };
        if let Some(replacement) = replacement {
            prepared.extend([&source[copied..place.start], &replacement]);
            copied = place.end;
        }
        match token {
            Token::BlockStart | Token::VariableStart => in_this_tag = 0,
            Token::Ident("elif") => elifs += 1,
            Token::Str(_)
            | Token::String(_)
            | Token::Int(_)
            | Token::Float(_)
            | Token::Comma
            | Token::Colon => {}
            _ => in_this_tag += 1,
        }
        starts_block = matches!(token, Token::BlockStart);
        for (count, what) in [(in_this_tag, "names and operators in a tag"), (elifs, "elif tags")] {
            if count > MOST_IN_A_CHAIN {
                return Err(ChatError::PastLimit(format!("{MOST_IN_A_CHAIN} {what}")));
            }
        }
    }
    Ok(prepared + &source[copied..])
}

pub fn compile(source: &str) -> Result<Instructions<'_>, ChatError> {
    let mut generator = CodeGenerator::new(NAME, source);
    generator.compile_stmt(&parse(source, NAME, Default::default(), WHITE_SPACE).map_err(syntax)?);
    let plain = generator.finish().0;

    let mut checked = Instructions::new(NAME, source);
    let (mut new_places, mut length, mut variables) = (Vec::new(), 0, HashSet::new());
    for (place, instruction) in (0..).map_while(|place| Some((place, plain.get(place)?))) {
        new_places.push(length);
        let line = plain.get_line(place).unwrap_or(0) as u16;
        for instruction in with_checks(instruction)? {
            length = checked.add_with_line(instruction, line) + 1;
        }
        if let Instruction::StoreLocal(name) = instruction
            && variables.insert(name)
            && variables.len() > MOST_VARIABLES
        {
            return Err(ChatError::PastLimit(format!("{MOST_VARIABLES} variables")));
        }
    }
    new_places.push(length);
    for place in 0..length {
        if let Some(
            Instruction::Jump(target)
            | Instruction::JumpIfFalse(target)
            | Instruction::JumpIfFalseOrPop(target)
            | Instruction::JumpIfTrueOrPop(target)
            | Instruction::Iterate(target)
            | Instruction::BuildMacro(_, target, _),
        ) = checked.get_mut(place)
        {
            *target = new_places[*target as usize];
        }
    }
    Ok(checked)
}

/// What takes an instruction's place. There is no default, so that a new kind of instruction gets a decision.
fn with_checks<'a>(instruction: &Instruction<'a>) -> Result<Vec<Instruction<'a>>, ChatError> {
    use Instruction::*;
    let call = |name, operands: u16| ApplyFilter(name, Some(operands), BY_NAME);
    let same = instruction.clone();
    let unsupported = |what| Err(ChatError::Syntax(format!("{what} are not supported")));
    Ok(match *instruction {
        ApplyFilter(UNFOLDED, ..) => Vec::new(),
        EmitRaw(text) => vec![LoadConst(Value::from(text)), Emit],
        LoadConst(ref value) if value.as_object().is_none() || value.is_kwargs() => vec![same],
        LoadConst(_) | BuildMap(_) => vec![same, call(hook::LITERAL, 1)],
        Mul => vec![call(hook::BEFORE_MULTIPLY, 2), UnpackList(2), Mul, call(hook::MADE, 1)],
        StringConcat => vec![call(hook::CONCATENATE, 2)],
        Slice => vec![call(hook::SLICE, 4)],
        SetAttr(_) => vec![Swap, call(hook::DATA, 1), Swap, same],
        PushLoop(_) => vec![call(hook::BEFORE_LOOP, 1), same],
        CallMethod(name, Some(operands)) => {
            vec![LoadConst(Value::from(name)), call(hook::METHOD, operands.saturating_add(1))]
        }
        Add | BuildList(_) | EndCapture | CallFunction(..) | CallObject(_) => vec![same, call(hook::MADE, 1)],
        BuildMacro(..) => vec![same, call(hook::MACRO, 1)],
        Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) | GetItem | PerformTest(..) => {
            vec![same, call(hook::CLOCK, 1)]
        }
        UnpackLists(_) | MergeKwargs(_) | CallMethod(_, None) => return unsupported("*args and **kwargs"),
        CallBlock(_) | LoadBlocks | Include(_) | ExportLocals | FastSuper => {
            return unsupported("blocks, imports and includes");
        }
        // Filters and `Emit` check themselves, and the others make nothing that is large or that lasts.
        ApplyFilter(..) | Emit | StoreLocal(_) | Lookup(_) | GetAttr(_) | BuildKwargs(_) | UnpackList(_)
        | Sub | Div | IntDiv | Rem | Pow | Neg | Not | PushWith | Iterate(_) | PushDidNotIterate
        | PopFrame | PopLoopFrame | Jump(_) | JumpIfFalse(_) | JumpIfFalseOrPop(_) | JumpIfTrueOrPop(_)
        | PushAutoEscape | PopAutoEscape | BeginCapture(_) | DupTop | DiscardTop | FastRecurse | Swap
        | Return | IsUndefined | Enclose(_) | GetClosure => vec![same],
    })
}

fn syntax(error: Error) -> ChatError {
    ChatError::Syntax(error.to_string())
}
