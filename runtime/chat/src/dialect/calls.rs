//! Reads the form of calls off a template: one call against two, and a call alone against one after text.

use serde_json::Value;

use super::layout::Frame;
use super::probe::{ANSWER, IDS, NAME, Probe, RESULT, VALUE, calling, one_argument, pattern, result};
use super::syntax;
use crate::form::{Form, Hold, Ids, Layout, Opening, Place};
use crate::pattern::{Pattern, Piece};

/// In pieces.
const LONGEST_TURN_END: usize = 16;

/// `probe` writes the calls, in replies that `frame` describes.
pub fn derive(probe: &Probe, frame: &Frame) -> Option<Form> {
    let plain = |message: Value| probe.turns(&[message]);
    // Kimi K2's template writes only the id, which has the name in it.
    let numbered = |mut message: Value| {
        for (index, call) in message["tool_calls"].as_array_mut()?.iter_mut().enumerate() {
            call["id"] = format!("functions.{NAME}:{index}").into();
        }
        plain(message)
    };
    let shows_name = plain(calling("", &[one_argument()]))?.contains(NAME);
    let render: &dyn Fn(Value) -> Option<String> = if shows_name { &plain } else { &numbered };
    let syntax::Found { head, syntax, after_text } =
        syntax::derive(&|arguments| render(calling("", &[arguments])))?;

    let one = render(calling("", &[one_argument()]))?;
    let start = pattern(one.split(NAME).next()?);
    let first = frame.without_empty_parts(&start.skip(start.common_start(&frame.before_reply)));
    let after_answer = render(calling(ANSWER, &[one_argument()])).and_then(|text| {
        let between = pattern(text.split_once(NAME)?.0.split_once(ANSWER)?.1);
        Some(frame.without_empty_parts(&between))
    });

    let two = render(calling("", &[one_argument(), one_argument()]))
        .filter(|text| text.matches(VALUE).count() == 2);
    let last = pattern(probe.until_end_token(two.as_ref().unwrap_or(&one).rsplit(VALUE).next()?));
    // Some templates end every conversation with the same instructions.
    let trailer = probe.turns(&[]).map_or(0, |trailer| last.common_end(&pattern(&trailer)));
    let last = if trailer > LONGEST_TURN_END { last.take(last.len() - trailer) } else { last };
    let last = counted(&last.strip_start(&after_text)?);
    let last = last.take(last.position(&frame.layout.turn_end.take(3)).unwrap_or(usize::MAX));
    let (first, head) = (counted(&first), counted(&head));
    let (end, separators, closing) = match two {
        Some(two) => {
            let between = pattern(two.split(VALUE).nth(1)?.split(NAME).next()?);
            let between = counted(&between.strip_start(&after_text)?);
            // The next call's opening may happen to start as the closing does.
            let shared = between.common_start(&last).min(between.len() - between.common_end(&first));
            (last.take(shared), vec![between.skip(shared)], last.skip(shared))
        }
        None => {
            let separators = ["", ";", ","].map(|mark| pattern(&format!("{mark} ")).then(&first));
            (last, separators.into(), Pattern::default())
        }
    };

    let mut with_long_id = [calling("", &[one_argument()]), result()];
    with_long_id[0]["tool_calls"][0]["id"] = IDS.concat().into();
    with_long_id[1]["tool_call_id"] = IDS.concat().into();
    let ids =
        if first.strip_end(&pattern("functions.")).is_some() && head.solid().any(|it| *it == Piece::Number) {
            Ids::Numbered
        } else if first.first_text() == Some("[TOOL_CALLS]")
            || (probe.turns(&with_long_id).is_none()
                && probe.turns(&[calling("", &[one_argument()]), result()]).is_some())
        {
            Ids::NineCharacters
        } else {
            Ids::Any
        };
    let remark = probe.turns(&[calling(ANSWER, &[one_argument()]), result()]).unwrap_or_default();
    let has_text_after = remark.split(VALUE).nth(1).is_some_and(|it| {
        probe.until_end_token(it).split(RESULT).next().is_some_and(|it| it.contains(ANSWER))
    });
    let openings = openings(&first, after_answer.map(|it| counted(&it)), &separators[0], frame);
    Some(Form {
        openings,
        heads: with_and_without_id(head),
        syntax,
        ends: with_and_without_id(end),
        separators,
        closing,
        has_text_after,
        ids,
    })
}

/// `first` opens a reply's first call, and `after_answer` one that follows text.
fn openings(
    first: &Pattern,
    after_answer: Option<Pattern>,
    separator: &Pattern,
    frame: &Frame,
) -> Vec<Opening> {
    let is_tag = |pattern: &Pattern| pattern.has_marker() || pattern.spell("").contains('<');
    let usual = |pattern: &Pattern, follows_text: bool| {
        let is_bare = matches!(pattern.first_text(), Some("{" | "["));
        let place = match pattern.first_text() {
            Some(_) if is_tag(pattern) => Place::Anywhere,
            Some(_) if is_bare => Place::LineStart,
            Some(_) if follows_text && frame.layout.restart.is_empty() => Place::Anywhere,
            _ => Place::PartStart,
        };
        let hold = distinctive_length(pattern, &frame.layout).map_or(Hold::OnceNamed, Hold::After);
        Opening { pattern: pattern.clone(), place, hold, is_usual: true }
    };
    let mut openings = vec![usual(first, after_answer.as_ref().is_some_and(|it| it.is_like(first)))];
    openings.extend(after_answer.map(|pattern| usual(&pattern, true)));

    // A model may leave out the first marker, or the one around all calls.
    let mut slips = Vec::new();
    if let Some(marker) = first.solid().position(Piece::is_marker) {
        slips.push(first.skip(marker + 1));
    }
    slips.push(first.skip(first.len() - first.common_end(separator)));
    for pattern in slips {
        let (place, hold) = match pattern.first_text() {
            None => (Place::LineStart, Hold::Never),
            Some(_) if is_tag(&pattern) => (Place::Anywhere, Hold::OnceNamed),
            Some(_) => (Place::LineStart, Hold::OnceNamed),
        };
        openings.push(Opening::new(pattern, place, hold));
    }
    if first.is_like(&pattern("{\"name\":\"")) {
        // Llama 3's models also write these, which no template shows.
        let typed = pattern("{\"type\": \"function\", \"name\": \"");
        for bare in [first, &typed] {
            let tagged = pattern("<|python_tag|>").then(bare);
            openings
                .push(Opening { is_usual: true, ..Opening::new(tagged, Place::Anywhere, Hold::After(1)) });
        }
        openings.push(Opening { is_usual: true, ..Opening::new(typed, Place::LineStart, Hold::OnceNamed) });
    }
    if let Some(rest) = first.strip_start(&pattern("<|tool_call|>")) {
        // Granite 3's models also spell their marker without its bars.
        openings.push(Opening::new(pattern("<tool_call>").then(&rest), Place::Anywhere, Hold::After(1)));
    }

    let mut distinct: Vec<Opening> = Vec::new();
    for opening in openings {
        if !distinct.iter().any(|earlier| earlier.pattern.is_like(&opening.pattern)) {
            distinct.push(opening);
        }
    }
    distinct
}

/// How many pieces of an opening it takes to be sure of a call: a marker, and nothing that other markup has.
fn distinctive_length(opening: &Pattern, layout: &Layout) -> Option<usize> {
    let marker = opening.solid().position(Piece::is_marker)?;
    (marker + 1..=opening.len())
        .find(|&count| layout.patterns().all(|it| it.position(&opening.take(count)).is_none()))
}

/// A number in the markup of a call counts the calls.
fn counted(pattern: &Pattern) -> Pattern {
    let is_number =
        |piece: &Piece| piece.text().is_some_and(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
    Pattern(
        pattern.0.iter().map(|piece| if is_number(piece) { Piece::Number } else { piece.clone() }).collect(),
    )
}

/// Templates write the id that a server gave a call, which the model itself mostly leaves out.
fn with_and_without_id(pattern: Pattern) -> Vec<Pattern> {
    let pieces = Vec::from_iter(pattern.solid());
    let field = pieces.iter().position(|it| **it == Piece::Id).and_then(|id| match pieces[..id].last()? {
        marker if marker.is_marker() => Some(id - 1..id + 1),
        _ => Some(pieces[..id].iter().rposition(|it| it.text() == Some(","))?..id + 2),
    });
    let without = field.map(|field| pattern.take(field.start).then(&pattern.skip(field.end)));
    [pattern].into_iter().chain(without).collect()
}
