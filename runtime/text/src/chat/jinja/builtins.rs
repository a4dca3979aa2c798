//! The filters, functions and methods that a template may call, each within the budget.

use std::fmt::Write;
use std::sync::Arc;
use std::time::SystemTime;

use chrono::{DateTime, Local};
use minijinja::value::{Kwargs, Rest, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters, functions, tests};

use super::budget::{Budget, STEPS};
use super::values::{ITEM_BYTES, adopt, adopt_list, adopt_mapping, change_list, require_data, size};
use super::{ChatError, invalid, python, raise};
use crate::chat::guard::GuardedText;

/// Filters that only checked instructions call. No template can spell their names.
pub mod hook {
    pub const BEFORE_LOOP: &str = "$loop";
    pub const BEFORE_MULTIPLY: &str = "$*";
    pub const CLOCK: &str = "$clock";
    pub const CONCATENATE: &str = "$~";
    pub const DATA: &str = "$data";
    pub const LITERAL: &str = "$literal";
    pub const MACRO: &str = "$macro";
    pub const MADE: &str = "$made";
    pub const METHOD: &str = "$method";
    pub const SLICE: &str = "$slice";
}

/// MiniJinja keeps the variables around each definition of a macro until the end.
const MACRO_BYTES: usize = 2048;
/// For an argument that is read again for each item or character: a set to strip, an attribute's path.
const LONGEST_OPTION: usize = 1024;

type Builtin = fn(&State, &[Value], &Budget) -> Result<Value, Error>;

pub fn environment(budget: &Arc<Budget>, now: SystemTime) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(STEPS));
    // Debug information would copy the messages into errors.
    environment.set_debug(false);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    let own = budget.clone();
    environment.set_formatter(move |output, _, value| {
        let text = python::to_text(value, &own)?;
        own.spend(text.len())?;
        Ok(output.write_str(&text)?)
    });

    for (name, filter) in library_filters() {
        let budget = budget.clone();
        environment.add_filter(name, move |state: &State, arguments: Rest<Value>| {
            let arguments = spell_operands(name, arguments.0, &budget)?;
            check_call(name, &arguments, &budget)?;
            let result = filter.call(state, &arguments)?;
            // The library's drops a last line break.
            match arguments.first().and_then(Value::as_str).filter(|_| name == "indent") {
                Some(text) if text.ends_with('\n') => adopt(format!("{result}\n").into(), &budget),
                _ => adopt(result, &budget),
            }
        });
    }
    // Their results are not bounded here, and no known template uses them.
    ["groupby", "pprint", "chain", "zip", "urlencode"]
        .iter()
        .for_each(|name| environment.remove_filter(name));
    environment.remove_global("debug");
    let with_budget = |builtin: Builtin| {
        let budget = budget.clone();
        move |state: &State, arguments: Rest<Value>| builtin(state, &arguments, &budget)
    };
    for (name, filter) in FILTERS {
        environment.add_filter(name, with_budget(filter));
    }
    for (name, function) in FUNCTIONS {
        environment.add_function(name, with_budget(function));
    }
    environment.add_function("strftime_now", move |format: &str| write_time(now.into(), format));

    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // In Jinja these are whatever has a length and items.
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String)
    });
    let own = budget.clone();
    environment.add_test("in", move |state: &State, value: &Value, other: &Value| {
        own.check_time().and_then(|()| tests::is_in(state, value, other))
    });
    environment
}

fn library_filters() -> Vec<(&'static str, Value)> {
    macro_rules! by_name {
        ($($name:ident)*; $($alias:ident = $filter:ident)*) => {
            vec![
                $((stringify!($name), Value::from_function(filters::$name)),)*
                $((stringify!($alias), Value::from_function(filters::$filter)),)*
            ]
        };
    }
    by_name!(
        abs attr batch bool capitalize default dictsort escape first float format indent int items join last
        length lines list lower map max min reject rejectattr replace reverse round safe select selectattr
        slice sort split sum title trim unique upper;
        count = length d = default e = escape
    )
}

const FILTERS: [(&str, Builtin); 12] = [
    ("string", |_, arguments, budget| {
        let (value,): (&Value,) = from_args(arguments)?;
        adopt(python::to_text(value, budget)?.as_ref().into(), budget)
    }),
    ("tojson", |_, arguments, budget| {
        let (value, ensure_ascii, options) = from_args(arguments)?;
        adopt(python::to_json(value, ensure_ascii, options, budget)?.into(), budget)
    }),
    (hook::MADE, |_, operands, budget| adopt(operands[0].clone(), budget)),
    (hook::CLOCK, |_, operands, budget| budget.check_time().map(|()| operands[0].clone())),
    (hook::DATA, |_, operands, _| require_data(&operands[0]).map(|()| operands[0].clone())),
    (hook::MACRO, |_, operands, budget| budget.spend(MACRO_BYTES).map(|()| operands[0].clone())),
    (hook::LITERAL, |_, operands, budget| match operands[0].kind() {
        ValueKind::Map => adopt_mapping(&operands[0], budget),
        _ => adopt(operands[0].clone(), budget),
    }),
    (hook::BEFORE_LOOP, |_, operands, budget| {
        budget.check_time()?;
        budget.check_size(size_as_list(&operands[0])).map(|()| operands[0].clone())
    }),
    (hook::BEFORE_MULTIPLY, |_, operands, budget| {
        for (repeated, count) in [(&operands[0], &operands[1]), (&operands[1], &operands[0])] {
            if repeated.len().is_some() {
                let bytes = repeated.as_str().map_or_else(|| size(repeated), str::len);
                budget.check_size(bytes.saturating_mul(count.as_usize().unwrap_or(0)))?;
            }
        }
        // Unpacking leaves the first item on top.
        Ok(vec![operands[1].clone(), operands[0].clone()].into())
    }),
    (hook::CONCATENATE, |_, operands, budget| {
        let parts = [python::to_text(&operands[0], budget)?, python::to_text(&operands[1], budget)?];
        adopt(parts.concat().into(), budget)
    }),
    (hook::SLICE, slice),
    (hook::METHOD, call_method),
];

const FUNCTIONS: [(&str, Builtin); 3] = [
    ("raise_exception", |_, arguments, budget| {
        let message = python::to_text(from_args::<(&Value,)>(arguments)?.0, budget)?;
        Err(raise(ChatError::Raised(GuardedText::from_marked(&message).text)))
    }),
    ("dict", |_, arguments, budget| {
        let (entries, more) = from_args(arguments)?;
        adopt_mapping(&functions::dict(entries, more)?, budget)
    }),
    ("namespace", |_, arguments, budget| {
        check_call("namespace", arguments, budget)?;
        let copied = arguments.first().filter(|entries| !entries.is_kwargs()).and_then(Value::len);
        budget.spend(4 * ITEM_BYTES * copied.unwrap_or(0))?;
        functions::namespace(arguments.first().cloned())
    }),
];

/// A filter of text takes any value as Python spells it, where the library's would use its own spelling.
fn spell_operands(filter: &str, mut operands: Vec<Value>, budget: &Budget) -> Result<Vec<Value>, Error> {
    let is_collection = |value: &Value| matches!(value.kind(), ValueKind::Seq | ValueKind::Map);
    let spell = |value: &Value| match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.clone()),
        _ => {
            require_data(value).and_then(|()| adopt(python::to_text(value, budget)?.as_ref().into(), budget))
        }
    };
    match (filter, &mut operands[..]) {
        (
            "capitalize" | "e" | "escape" | "indent" | "lower" | "replace" | "safe" | "title" | "trim"
            | "upper",
            [value, ..],
        ) => *value = spell(value)?,
        ("join", [list, ..]) if list.kind() == ValueKind::Seq => {
            let items: Vec<Value> = list.try_iter()?.map(|item| spell(&item)).collect::<Result<_, _>>()?;
            *list = adopt_list(items.into_iter(), budget)?;
        }
        ("format", [_, arguments @ ..]) => {
            for argument in arguments.iter_mut().filter(|it| is_collection(it) && !it.is_kwargs()) {
                *argument = spell(argument)?;
            }
        }
        _ => {}
    }
    Ok(operands)
}

/// The operands are the value, the arguments and the method's name.
fn call_method(state: &State, operands: &[Value], budget: &Budget) -> Result<Value, Error> {
    let [value, arguments @ .., name] = operands else { return Err(ErrorKind::MissingArgument.into()) };
    let name = name.as_str().unwrap_or_default();
    // The methods of a loop only read it.
    let is_loop = matches!(name, "cycle" | "changed");
    check_call(name, &operands[usize::from(is_loop)..=arguments.len()], budget)?;
    let result = match (value.as_str(), name, arguments) {
        // The library's would never end.
        (Some(text), "count", [part]) if part.as_str() == Some("") => (text.chars().count() + 1).into(),
        (Some(_), "join", [items]) => {
            check_call(name, &[items.clone(), value.clone()], budget)?;
            value.call_method(state, name, arguments)?
        }
        (None, "append" | "extend" | "pop", _) => change_list(value, name, arguments, budget)?,
        _ => value.call_method(state, name, arguments)?,
    };
    adopt(result, budget)
}

/// Refuses a call of a filter or a method whose result or work could be many times its operands.
fn check_call(name: &str, operands: &[Value], budget: &Budget) -> Result<(), Error> {
    let mut flat = Vec::with_capacity(operands.len());
    for operand in operands {
        match Kwargs::try_from(operand.clone()).ok().filter(|_| operand.is_kwargs()) {
            Some(named) => flat.extend(named.args().filter_map(|name| named.peek::<Value>(name).ok())),
            None => flat.push(operand.clone()),
        }
    }
    flat.iter().try_for_each(require_data)?;
    let [value, arguments @ ..] = &flat[..] else { return Ok(()) };
    let text = value.as_str().unwrap_or_default();
    let count_of = |part: &str| text.matches(part).count() + 1;
    let argument = |index: usize| arguments.get(index).and_then(Value::as_str);
    let largest = || arguments.iter().map(|it| it.as_usize().unwrap_or(0).max(size(it))).max().unwrap_or(0);
    let items = || value.len().unwrap_or(0);

    let rereads = matches!(name, "trim" | "strip" | "lstrip" | "rstrip" | "sort" | "unique" | "map")
        .then_some(arguments)
        .or_else(|| arguments.get(..1).filter(|_| name.ends_with("attr")));
    if rereads.into_iter().flatten().any(|it| it.as_str().is_some_and(|it| it.len() > LONGEST_OPTION)) {
        return Err(raise(ChatError::PastLimit(format!("{LONGEST_OPTION} bytes in an option of {name}"))));
    }
    let (count, each) = match name {
        "replace" => match (value.as_str(), argument(0), argument(1)) {
            (Some(_), Some(old), Some(new)) => (count_of(old), new.len()),
            _ => (size(value), largest()),
        },
        "join" => (items(), argument(0).map_or_else(largest, str::len)),
        "indent" => (if text.is_empty() { size(value) } else { count_of("\n") }, largest()),
        "format" => {
            let widths = text.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
            let widest = widths.map(|digits| digits.parse().unwrap_or(usize::MAX)).max().unwrap_or(0);
            let longest = arguments.iter().map(size).max().unwrap_or(0);
            (count_of("{") + count_of("%"), widest.saturating_add(longest))
        }
        "batch" | "slice" => (largest().saturating_add(items()), 4 * ITEM_BYTES),
        "split" if argument(0).is_none() => (text.split_whitespace().count(), ITEM_BYTES),
        "split" => (count_of(argument(0).unwrap_or_default()), ITEM_BYTES),
        "lines" | "splitlines" => (count_of("\n"), ITEM_BYTES),
        "extend" => (1, arguments.first().map_or(0, size_as_list)),
        "list" | "sort" | "unique" | "map" | "select" | "reject" | "selectattr" | "rejectattr" => {
            (1, size_as_list(value))
        }
        _ => (0, 0),
    };
    budget.check_size(count.saturating_mul(each))
}

/// What a string grows to as a list of its characters.
fn size_as_list(value: &Value) -> usize {
    value.as_str().map_or(0, |text| text.len() * ITEM_BYTES)
}

/// `value[start:stop:step]`. MiniJinja's own departs from Python's where the step is negative.
fn slice(_: &State, operands: &[Value], budget: &Budget) -> Result<Value, Error> {
    let (value, start, stop, step): (&Value, Option<i64>, Option<i64>, Option<i64>) = from_args(operands)?;
    let length = match value.kind() {
        ValueKind::Undefined | ValueKind::None => 0,
        ValueKind::Seq | ValueKind::String => value.len().unwrap_or(0) as i64,
        _ => return Err(invalid("only a list or a string can be sliced")),
    };
    let step =
        Some(step.unwrap_or(1)).filter(|&step| step != 0).ok_or_else(|| invalid("a step cannot be 0"))?;
    // Counted from the end at which the slice starts.
    let distance = |index: i64| {
        let index = if index < 0 { index + length } else { index };
        (if step > 0 { index } else { (length - 1).saturating_sub(index) }).clamp(0, length) as usize
    };
    let (start, stop) = (start.map_or(0, distance), stop.map_or(length as usize, distance));
    let stride = step.unsigned_abs() as usize;
    let Some(text) = value.as_str() else {
        let place = |distance| if step > 0 { distance } else { length as usize - 1 - distance };
        let items = (start..stop).step_by(stride).filter_map(|at| value.get_item_by_index(place(at)).ok());
        return adopt_list(items, budget);
    };
    let text: String = if step > 0 {
        text.chars().take(stop).skip(start).step_by(stride).collect()
    } else {
        text.chars().rev().take(stop).skip(start).step_by(stride).collect()
    };
    adopt(text.into(), budget)
}

fn write_time(now: DateTime<Local>, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    if format.len() > LONGEST_OPTION || write!(text, "{}", now.format(format)).is_err() {
        return Err(invalid("strftime_now does not know this format"));
    }
    Ok(text)
}
