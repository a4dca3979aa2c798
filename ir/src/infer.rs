//! The type of each operation's result.

use crate::{
    Activation, Blend, Cache, CacheFormat, EmbedIndex, Encoding, Op, Pool, Route, Rows, Selection, Sight,
    Type, WeightShape, paired_operands,
};

/// Operands that do not suit an operation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TypeError(pub String);

/// The type of `op`'s result. An error gives the reason and the type of every operand.
pub fn infer(op: &Op, inputs: &[&Type]) -> Result<Type, TypeError> {
    result_type(op, inputs).map_err(|reason| {
        let operands: Vec<String> = inputs.iter().map(ToString::to_string).collect();
        TypeError(format!("{} of ({}): {reason}", op.name(), operands.join(", ")))
    })
}

type Outcome<T> = Result<T, &'static str>;

fn result_type(op: &Op, inputs: &[&Type]) -> Outcome<Type> {
    match (op, inputs) {
        (Op::Embed(index), [table, digits @ ..])
            if digits.len() == usize::from(*index == EmbedIndex::Given) =>
        {
            let (count, _, columns) = matrices(table)?;
            require(count == 1, "a table is one matrix")?;
            let digits = digits.first().map_or(Ok(2), |digits| token_floats(digits).map(|x| x.width))?;
            require(divides(2, digits), "a row's number has two digits")?;
            Ok(Type::floats(Rows::Tokens, times(digits / 2, columns)?))
        }
        (Op::TokenDigits, []) => Ok(Type::floats(Rows::Tokens, 16)),
        (Op::HashNgrams(hash), [_, ..]) => {
            for digits in inputs {
                require(token_floats(digits)?.width >= 2, "a token has two digits")?;
            }
            require(hash.multipliers.len() == inputs.len() + 1, "each token needs one multiplier")?;
            let heads = hash.counts.len() as u32;
            require(divides(inputs.len() as u32, heads), "the lengths do not share the heads evenly")?;
            let is_sound =
                |(&first, &count): (&u32, &u32)| count > 0 && first.saturating_add(count) < 1 << 31;
            let is_for_each = hash.firsts.len() == hash.counts.len();
            require(
                is_for_each && hash.firsts.iter().zip(&hash.counts).all(is_sound),
                "a head has no range of rows",
            )?;
            Ok(Type::floats(Rows::Tokens, times(heads, 2)?))
        }
        (&Op::Sum { group }, [x]) => {
            let x = floats(x)?;
            require(divides(group, x.width), "the groups do not tile the row")?;
            Ok(Type::floats(x.rows, x.width / group))
        }
        (&Op::Blend(Blend { inputs, outputs, first }), [x, factors @ ..]) if factors.len() < 2 => {
            let x = floats(x)?;
            require(divides(inputs, x.width), "the slices do not tile the row")?;
            for factors in factors {
                let (factors, end) = (floats(factors)?, times(inputs, outputs)?.saturating_add(first));
                require(factors.rows == x.rows && end <= factors.width, "the factors are not in their row")?;
            }
            Ok(Type::floats(x.rows, times(x.width / inputs, outputs)?))
        }
        (Op::StreamFactors(settings), [logits, scales, biases]) => {
            let (logits, streams) = (floats(logits)?, settings.streams);
            let parts = if logits.width == streams { 1 } else { 3 };
            let is_whole = parts == 1 || logits.width == times(streams, streams.saturating_add(2))?;
            require(is_whole, "the row is neither the first part nor all three")?;
            require(vector(scales)? == parts, "each part needs one scale")?;
            require(vector(biases)? == logits.width, "each logit needs one bias")?;
            require((1..=1000).contains(&settings.iterations), "the iterations are not from 1 to 1,000")?;
            Ok(Type::Activation(logits))
        }
        (&Op::Pool { stride }, [Type::Cache(values), gates @ ..]) if gates.len() < 2 => {
            require(gates.iter().all(|gates| **gates == Type::Cache(*values)), "the caches differ")?;
            let reach = times(stride, values.heads)?;
            require(
                values.stride == 1 && values.window.is_none_or(|window| reach <= window),
                "the cache lacks rows",
            )?;
            Ok(Type::floats(Rows::Tokens, values.head_size))
        }
        (Op::Relevance, [queries, Type::Cache(keys), weights @ ..]) if weights.len() < 2 => {
            let width = token_floats(queries)?.width;
            require(keys.heads == 1 && keys.window.is_none(), "the keys have several heads, or a window")?;
            require(divides(keys.head_size, width), "heads of the keys' size do not tile the queries")?;
            for weights in weights {
                require(
                    token_floats(weights)?.width == width / keys.head_size,
                    "each head needs one weight",
                )?;
            }
            Ok(Type::Relevance { stride: keys.stride })
        }
        (&Op::TopK { count, whole_blocks }, &[&Type::Relevance { stride }]) => {
            require(
                count > 0 && times(count.saturating_add(1), stride)? < 1 << 31,
                "it chooses none or too many",
            )?;
            Ok(Type::Positions(Selection { count, stride, whole_blocks }))
        }
        (&Op::Input { width }, []) => {
            require(width > 0, "the row is empty")?;
            Ok(Type::floats(Rows::Tokens, width))
        }
        (Op::ImageRows(image), [] | [_]) => {
            require(image.rows > 0 && image.count > 0, "the image is empty")?;
            require(
                image.count <= image.width.saturating_sub(image.first),
                "the columns are not in the row",
            )?;
            if let [x] = inputs {
                require(token_floats(x)?.width == image.count, "the widths differ")?;
            }
            Ok(Type::floats(Rows::Tokens, image.count))
        }
        (Op::Concat, [x, y]) => {
            let (x, y) = (floats(x)?, floats(y)?);
            require(x.rows == y.rows, "the rows differ")?;
            Ok(Type::floats(x.rows, x.width.checked_add(y.width).ok_or("the row would be too wide")?))
        }
        (Op::Unary(_), [x]) => floats(x).map(Type::Activation),
        (Op::Binary(_), [x, y]) => {
            let x = floats(x)?;
            match y {
                Type::Weight(_) => require(divides(vector(y)?, x.width), "the vector does not tile the row")?,
                _ => {
                    let y = floats(y)?;
                    require(y.rows == x.rows && divides(y.width, x.width), "the shapes differ")?
                }
            }
            Ok(Type::Activation(x))
        }
        (Op::Binary(_), [x, y, Type::Routing { rows, experts, used }]) => {
            let (x, length) = (floats(x)?, vector(y)?);
            require(x.rows == *rows, "the rows differ")?;
            require(divides(*used, x.width), "the row is not one slice for each chosen expert")?;
            require(
                length == *experts || length == times(*experts, x.width / used)?,
                "each expert needs one number, or one for each column of a slice",
            )?;
            Ok(Type::Activation(x))
        }
        (&Op::Columns { first, count }, [x]) => {
            let x = floats(x)?;
            require(count > 0 && count <= x.width.saturating_sub(first), "the columns are not in the row")?;
            Ok(Type::floats(x.rows, count))
        }
        (&Op::Resize { from, to }, [x]) => {
            let x = floats(x)?;
            require(from > 0 && to > 0 && x.width.is_multiple_of(from), "the row is not whole groups")?;
            Ok(Type::floats(x.rows, times(x.width / from, to)?))
        }
        (&Op::Spread { first, count, times: each }, [x]) => {
            let (rows, width) = match vector(x) {
                Ok(length) => (Rows::Tokens, length),
                Err(_) => floats(x).map(|x| (x.rows, x.width))?,
            };
            require(count <= width.saturating_sub(first), "the columns are not in the row")?;
            Ok(Type::floats(rows, times(count, each)?))
        }
        (Op::Temperature { length, scale }, []) => {
            require(*length > 0 && scale.is_finite(), "the length is zero, or the scale not finite")?;
            Ok(Type::floats(Rows::Tokens, 1))
        }
        (Op::Earlier { .. }, [x]) => token_floats(x).map(Type::Activation),
        (&Op::CacheRead { lag }, [Type::Cache(cache)]) => {
            require(cache.window.is_none_or(|window| lag < window), "the row lies before the window")?;
            require(cache.stride == 1, "the cache is compressed")?;
            Ok(Type::floats(Rows::Tokens, times(cache.heads, cache.head_size)?))
        }
        (Op::Norm { group, epsilon, .. }, [x]) => {
            let x = floats(x)?;
            require(divides(*group, x.width), "the groups do not tile the row")?;
            require(epsilon.is_finite() && *epsilon >= 0.0, "epsilon is negative or not finite")?;
            Ok(Type::Activation(x))
        }
        (Op::Angles(angles), [] | [_]) => {
            if let [divisors] = inputs {
                require(vector(divisors)? == angles.pairs, "each pair needs one divisor")?;
            }
            require(angles.unturned < angles.pairs && angles.stride > 0, "no pair turns")?;
            require(angles.base.is_finite() && angles.base > 0.0, "the base is not a positive number")?;
            Ok(Type::floats(Rows::Tokens, times(angles.pairs, 2)?))
        }
        (Op::Hadamard { size }, [x]) => {
            let x = floats(x)?;
            require(size.is_power_of_two() && divides(*size, x.width), "no power of two that tiles the row")?;
            Ok(Type::Activation(x))
        }
        (Op::Rope { head_size }, [x, angles]) => {
            let (x, angles) = (floats(x)?, floats(angles)?);
            require(x.rows == angles.rows, "the rows differ")?;
            require(divides(*head_size, x.width), "the heads do not tile the row")?;
            require(divides(2, *head_size) && divides(2, angles.width), "heads and angles come in pairs")?;
            require(angles.width <= *head_size, "there are more angles than a head has pairs")?;
            Ok(Type::Activation(x))
        }
        (Op::SelectOutputs, [x]) => Ok(Type::floats(Rows::Outputs, token_floats(x)?.width)),
        (&Op::Collect(pool), [x]) => {
            require(pool != Pool::Mean(0), "it needs a token")?;
            let joined = if let Pool::Join(tokens) = pool { tokens } else { 1 };
            Ok(Type::floats(Rows::Outputs, times(token_floats(x)?.width, joined)?))
        }
        (Op::Quantize(encoding), [x]) => {
            require(*encoding != Encoding::F32, "the row is float32 already")?;
            Ok(Type::Activation(Activation { encoding: *encoding, ..floats(x)? }))
        }
        (Op::Transfer, [choices @ (Type::Routing { .. } | Type::Positions(_))]) => Ok((*choices).clone()),
        (Op::Transfer, [x] | [x, Type::ExpertTable { .. }]) => floats(x).map(Type::Activation),
        (Op::Matmul, [weight, x]) => {
            let ((count, rows, columns), x) = (matrices(weight)?, activation(x)?);
            require(x.width == times(count, columns)?, "the row is not as wide as the weight's columns")?;
            Ok(Type::floats(x.rows, times(count, rows)?))
        }
        (Op::Matmul, [weight, x, choices]) => routed_matmul(weight, x, choices),
        (Op::Matmul | Op::Combine, [operands @ .., Type::ExpertTable { rows, experts }]) => {
            let is_for_table = matches!(operands.last(),
                Some(Type::Routing { rows: own, experts: count, .. } | Type::ExpertTiles { rows: own, experts: count, .. })
                if (own, count) == (rows, experts));
            require(is_for_table, "the table is not for that routing")?;
            result_type(op, operands)
        }
        (Op::Dispatch, [Type::Routing { rows, experts, .. }]) => {
            Ok(Type::ExpertTable { rows: *rows, experts: *experts })
        }
        (Op::Stream, [table @ Type::ExpertTable { .. }]) => Ok((*table).clone()),
        (Op::Route(route), [logits]) if !route.by_token => routing(route, floats(logits)?),
        (Op::Route(route), [logits, table]) if route.by_token => {
            require(divides(route.used, vector(table)?), "the table is not a list for each token")?;
            routing(route, floats(logits)?)
        }
        (Op::Route(route), [logits, bias]) => {
            let logits = floats(logits)?;
            require(vector(bias)? == logits.width, "each expert needs one bias")?;
            routing(route, logits)
        }
        (Op::TileByExpert { tile }, [Type::Routing { rows, experts, used }]) => {
            require(*tile > 0, "a tile is empty")?;
            Ok(Type::ExpertTiles { rows: *rows, experts: *experts, used: *used, tile: *tile })
        }
        (Op::Combine, [x, Type::Routing { rows, used, .. }]) => {
            let x = floats(x)?;
            require(x.rows == *rows, "the rows differ")?;
            require(divides(*used, x.width), "the row is not one slice for each chosen expert")?;
            Ok(Type::floats(x.rows, x.width / used))
        }
        (&Op::CacheWrite { heads, format, window, stride, packed }, [x]) => {
            let width = token_floats(x)?.width;
            require(divides(heads, width), "the heads do not tile the row")?;
            require(window != Some(0), "the window is empty")?;
            require(
                stride == 1 || (stride > 1 && window.is_none()),
                "the stride is zero, or within a window",
            )?;
            require(
                !packed || (format == CacheFormat::F16 && stride == 1),
                "packed rows are half floats, one for each token",
            )?;
            Ok(Type::Cache(Cache { heads, head_size: width / heads, format, window, stride, packed }))
        }
        (Op::Scores { cap, sight, .. }, [queries, keys, ..]) => {
            require(cap.is_none_or(|cap| cap.is_finite() && cap > 0.0), "the cap is not a positive number")?;
            let ty = scores(queries, keys)?;
            let (pairs, reach) = inputs
                .split_at_checked(paired_operands(inputs.iter().copied()))
                .ok_or("queries lack their keys")?;
            for pair in pairs.chunks(2) {
                require(scores(pair[0], pair[1])? == ty, "the pairs differ in their heads or windows")?;
                check_reach(pair[1], reach, &ty)?;
            }
            require(reach.is_empty() || *sight == Sight::Causal, "only causal attention has a reach")?;
            require(
                pairs.len() == 2 || !matches!(reach, [.., Type::Cache(_)]),
                "recent rows need a single pair",
            )?;
            Ok(ty)
        }
        (Op::Softmax, [scores @ Type::Scores { .. }]) => Ok((*scores).clone()),
        (Op::Softmax, [scores @ Type::Scores { heads, .. }, sinks]) => {
            require(vector(sinks)? == *heads, "each head needs one sink")?;
            Ok((*scores).clone())
        }
        (Op::Mix, [Type::Scores { rows, heads, window }, Type::Cache(values), reach @ ..]) => {
            check_reach(inputs[1], reach, inputs[0])?;
            require(divides(values.heads, *heads), "the value heads do not divide the query heads")?;
            require(values.window == *window, "the keys and the values differ in their windows")?;
            Ok(Type::floats(*rows, times(*heads, values.head_size)?))
        }
        (Op::Convolve, [x, taps @ ..]) if taps.len() >= 2 => {
            let x = token_floats(x)?;
            for tap in taps {
                require(vector(tap)? == x.width, "a tap needs one number for each column")?;
            }
            Ok(Type::Activation(x))
        }
        (Op::DeltaRule(rule), [parts @ .., log_decays, strengths]) if matches!(parts.len(), 1 | 3) => {
            let heads = token_floats(strengths)?.width;
            let (keys, values) = (times(rule.key_heads, rule.head_size)?, times(heads, rule.head_size)?);
            require(
                token_floats(log_decays)?.width == if rule.decays_by_key { values } else { heads },
                "each head needs one decay and one strength",
            )?;
            require(divides(rule.key_heads, heads), "the key heads do not divide the heads")?;
            require(rule.epsilon.is_finite() && rule.epsilon >= 0.0, "epsilon is negative or not finite")?;
            let widths =
                parts.iter().map(|part| Ok(token_floats(part)?.width)).collect::<Outcome<Vec<_>>>()?;
            require(
                widths == [keys, keys, values]
                    || Some(&widths[..])
                        == times(keys, 2)?.checked_add(values).as_ref().map(std::slice::from_ref),
                "the row is not the queries, keys and values",
            )?;
            Ok(Type::floats(Rows::Tokens, values))
        }
        (Op::StateSpace(space), [x, log_decays, steps, skips]) => {
            let heads = vector(skips)?;
            let is_for_each_head =
                token_floats(log_decays)?.width == heads && token_floats(steps)?.width == heads;
            require(is_for_each_head, "each head needs one decay, one step and one skip")?;
            require(divides(space.groups, heads), "the groups do not divide the heads")?;
            let (keys, values) = (times(space.groups, space.state_size)?, times(heads, space.head_size)?);
            let width = times(keys, 2)?.checked_add(values);
            require(Some(token_floats(x)?.width) == width, "the row is not the values, keys and queries")?;
            Ok(Type::floats(Rows::Tokens, values))
        }
        _ => Err("it does not take these operands"),
    }
}

fn routed_matmul(weight: &Type, x: &Type, choices: &Type) -> Outcome<Type> {
    let ((count, weight_rows, columns), x) = (matrices(weight)?, activation(x)?);
    let (Type::Routing { rows, experts, used } | Type::ExpertTiles { rows, experts, used, .. }) = *choices
    else {
        return Err("the third operand is no routing");
    };
    require(x.rows == rows, "the rows differ")?;
    require(count == experts, "each expert needs one matrix")?;
    require(
        x.width == columns || x.width == times(used, columns)?,
        "the row is neither one slice wide nor one for each chosen expert",
    )?;
    Ok(Type::floats(rows, times(used, weight_rows)?))
}

fn routing(route: &Route, logits: Activation) -> Outcome<Type> {
    let experts = logits.width;
    require((1..=experts).contains(&route.used), "it must choose between one and all of the experts")?;
    if let Some(groups) = route.groups {
        require(divides(groups.count, experts), "the groups do not divide the experts")?;
        require(experts / groups.count >= 2, "a group has fewer than two experts")?;
        require((1..=groups.count).contains(&groups.used), "it must choose between one and all groups")?;
        require(route.used <= experts / groups.count * groups.used, "the chosen groups are too small")?;
    }
    Ok(Type::Routing { rows: logits.rows, experts, used: route.used })
}

fn scores(queries: &Type, keys: &Type) -> Outcome<Type> {
    let Activation { rows, width, .. } = floats(queries)?;
    let Type::Cache(keys) = keys else { return Err("the keys are no KV cache") };
    require(divides(keys.head_size, width), "heads of the keys' size do not tile the queries")?;
    let heads = width / keys.head_size;
    require(divides(keys.heads, heads), "the key heads do not divide the query heads")?;
    Ok(Type::Scores { rows, heads, window: keys.window })
}

/// See [`paired_operands`]. Every token must see something.
fn check_reach(cache: &Type, reach: &[&Type], scores: &Type) -> Outcome<()> {
    let Type::Cache(cache) = *cache else { return Err("it needs a KV cache") };
    let (selection, recent) = match *reach {
        [] => (None, None),
        [Type::Positions(selection)] => (Some(selection), None),
        [Type::Cache(recent)] => (None, Some(recent)),
        [Type::Positions(selection), Type::Cache(recent)] => (Some(selection), Some(recent)),
        _ => return Err("only positions and then a cache can follow the pairs"),
    };
    let is_plain = cache.window.is_none() && scores.rows() == Some(Rows::Tokens);
    require(reach.is_empty() || is_plain, "a reach needs every token, and a cache without a window")?;
    require(cache.stride == 1 || recent.is_some(), "a compressed cache needs recent rows")?;
    let stride = |selection: &Selection| if selection.whole_blocks { 1 } else { selection.stride };
    require(
        selection.is_none_or(|chosen| stride(chosen) == cache.stride),
        "the positions are of another stride",
    )?;
    let is_alike = |recent: &Cache| {
        recent.window.is_some() && *recent == Cache { window: recent.window, stride: 1, ..cache }
    };
    require(recent.is_none_or(is_alike), "the recent rows have no window, or another shape")
}

fn activation(ty: &Type) -> Outcome<Activation> {
    match ty {
        Type::Activation(activation) => Ok(*activation),
        _ => Err("it needs an activation"),
    }
}

fn floats(ty: &Type) -> Outcome<Activation> {
    let activation = activation(ty)?;
    require(activation.encoding == Encoding::F32, "only matmuls read narrow encodings")?;
    Ok(activation)
}

fn token_floats(ty: &Type) -> Outcome<Activation> {
    let activation = floats(ty)?;
    require(activation.rows == Rows::Tokens, "it needs a row for every token")?;
    Ok(activation)
}

fn weight_shape(ty: &Type) -> Option<WeightShape> {
    match ty {
        Type::Weight(weight) => Some(weight.shape),
        _ => None,
    }
}

fn vector(ty: &Type) -> Outcome<u32> {
    match weight_shape(ty) {
        Some(WeightShape::Vector { length }) => Ok(length),
        _ => Err("it needs a vector"),
    }
}

fn matrices(ty: &Type) -> Outcome<(u32, u32, u32)> {
    let Some(WeightShape::Matrices { count, rows, columns }) = weight_shape(ty) else {
        return Err("it needs a matrix");
    };
    require(count > 0 && rows > 0 && columns > 0, "the matrix is empty")?;
    Ok((count, rows, columns))
}

fn divides(part: u32, whole: u32) -> bool {
    part > 0 && whole > 0 && whole.is_multiple_of(part)
}

fn times(left: u32, right: u32) -> Outcome<u32> {
    left.checked_mul(right).filter(|&width| width > 0).ok_or("a row would be empty or too wide")
}

fn require(condition: bool, reason: &'static str) -> Outcome<()> {
    if condition { Ok(()) } else { Err(reason) }
}
