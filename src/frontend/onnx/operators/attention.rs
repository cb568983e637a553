//! Attention, and rotary positions.

use super::Run::{Many, One};
use super::call::{plus, wide};
use super::indexing::overwritten;

use super::{Call, Operator, op};
use crate::error::{Result, bail, ensure};
use crate::frontend::Tensor;
use crate::frontend::onnx::trace::Entry;
use crate::uop::DType;

const ATTENTION: &str = "is_causal kv_num_heads q_num_heads scale softcap softmax_precision qk_matmul_output_mode \
    left_window_size right_window_size";
const GROUPED: &str = "causal do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale softcap \
    smooth_softmax qk_output qk_norm_epsilon q_norm_epsilon k_norm_epsilon";

pub(super) static OPERATORS: &[Operator] = &[
    op("Attention", 7, ATTENTION, Many(attention)),
    op("RotaryEmbedding", 4, "interleaved num_heads rotary_embedding_dim", One(rotary)),
    op("ai.onnx.preview.FlexAttention", 3, "prob_mod scale score_mod softmax_precision", One(flex)),
    op(
        "com.microsoft.RotaryEmbedding",
        4,
        "interleaved num_heads rotary_embedding_dim scale",
        One(rotary_by_positions),
    ),
    op("com.microsoft.MultiHeadAttention", 8, "mask_filter_value num_heads scale unidirectional", Many(multi_head)),
    op(
        "com.microsoft.Attention",
        6,
        "mask_filter_value num_heads qkv_hidden_sizes scale unidirectional",
        Many(projected),
    ),
    op("com.microsoft.GroupQueryAttention", 16, GROUPED, Many(grouped_query)),
];

/// `[batch, length, heads * size]` as `[batch, heads, length, size]`, unless it is that already.
fn by_heads<'b>(call: &Call<'_, 'b>, x: Tensor<'b>, heads: &str) -> Result<Tensor<'b>> {
    Ok(match x.rank() {
        3 => split_heads(call, x, call.count(heads, None)?)?.transpose(1, 2),
        4 => x,
        _ => bail!(Invalid, "shape {:?} has neither 3 nor 4 axes", x.example_shape()),
    })
}

/// With its last axis as heads and their elements.
pub(super) fn split_heads<'b>(call: &Call<'_, 'b>, x: Tensor<'b>, heads: i64) -> Result<Tensor<'b>> {
    let width = x.size(-1).fixed();
    ensure!(width % heads == 0, Invalid, "{width} elements are not {heads} heads");
    Ok(x.fitted(-1, call.index(width)).unflatten(-1, [heads, width / heads]))
}

fn merged(x: Tensor<'_>) -> Tensor<'_> {
    x.transpose(1, 2).flatten(2, 3)
}

/// The scaled products, and those under `softcap`.
fn scores<'b>(call: &Call<'_, 'b>, queries: Tensor<'b>, keys: Tensor<'b>) -> Result<[Tensor<'b>; 2]> {
    let usual = || (queries.size(-1).fixed() as f64).sqrt().recip();
    let scale = call
        .given_float("scale")?
        .filter(|&scale| scale != 0.0 || !call.operator.name.contains('.'))
        .unwrap_or_else(usual);
    let (raw, cap) = (wide(queries).scores(wide(keys)) * scale, call.float("softcap", 0.0)?);
    Ok([raw, if cap > 0.0 { (raw / cap).tanh() * cap } else { raw }])
}

/// The keys that are at most this far before and after each query, whose first is at `offset`. A negative reach has no end.
fn within_reach<'b>(scores: Tensor<'b>, offset: Tensor<'b>, [before, after]: [i64; 2]) -> Option<Tensor<'b>> {
    let (query, key) = (scores.positions(2) + offset, scores.positions(3));
    let tests = [(before >= 0).then(|| key.ge(query - before)), (after >= 0).then(|| key.le(query + after))];
    tests.into_iter().flatten().reduce(|a, b| a & b)
}

fn cached<'b>(call: &Call<'_, 'b>, past: usize, new: Tensor<'b>) -> Tensor<'b> {
    call.optional(past).map_or(new, |past| call.tracer.append(past, new, 2))
}

fn past_length<'b>(call: &Call<'_, 'b>, past: usize) -> Tensor<'b> {
    call.builder.full(DType::INDEX, (), call.optional(past).map_or(call.index(0), |past| past.size(2)))
}

fn attention<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let [input, keys, values] = call.first()?;
    let queries = by_heads(call, input, "q_num_heads")?;
    let keys = cached(call, 4, by_heads(call, keys, "kv_num_heads")?);
    let values = cached(call, 5, by_heads(call, values, "kv_num_heads")?);
    let [raw, capped] = scores(call, queries, keys)?;
    let lengths = call.optional(6).map(|lengths| lengths.cast(DType::INDEX).along(0, 4));
    let offset = lengths.map_or(past_length(call, 4), |lengths| lengths - queries.size(2));
    let after = if call.flag("is_causal", false)? { 0 } else { call.int("right_window_size", -1)? };
    let given = call.optional(3).map(|mask| match mask.dtype().is_float() {
        true => mask.pad_or_cut(-1, call.index(0), keys.size(2) - mask.size(-1), f64::NEG_INFINITY),
        false => mask.cast(DType::BOOL).pad_or_cut(-1, call.index(0), keys.size(2) - mask.size(-1), false),
    });
    let reach = within_reach(raw, offset, [call.int("left_window_size", -1)?, after]);
    let masks = [given, reach, lengths.map(|lengths| raw.positions(3).lt(lengths))];
    let masked = masks.into_iter().flatten().fold(capped, Tensor::masked);
    let (shares, dtype) = (masked.softmax(-1), input.dtype());
    // A query that sees no key gives zeros. With a causal mask alone, each sees the first.
    let is_open = |mask: Tensor<'b>| if mask.dtype().is_bool() { mask } else { mask.ne(f64::NEG_INFINITY) };
    let may_be_blind = given.is_some() || lengths.is_some() || call.int("left_window_size", -1)? >= 0;
    let sees = masks.into_iter().flatten().map(is_open).reduce(|a, b| a & b).filter(|_| may_be_blind);
    let guarded = |x: Tensor<'b>| sees.map_or(x, |sees| sees.max(&[-1]).unsqueeze(-1).select(x, 0));
    let result = guarded(shares.cast(values.dtype()).by_groups(values)).cast(dtype);
    let shown = [raw, capped, masked, guarded(shares)].get(call.int("qk_matmul_output_mode", 0)? as usize).copied();
    Ok([if input.rank() == 3 { merged(result) } else { result }, keys, values]
        .into_iter()
        .chain(shown.map(|shown| shown.cast(dtype)))
        .collect())
}

fn flex<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [queries, keys, values] = [call.ranked(0, 4..=4)?, call.ranked(1, 4..=4)?, call.ranked(2, 4..=4)?];
    let changed = |name: &str, x: Tensor<'b>| {
        let Some(graph) = call.given_graph(name)? else { return Ok(x) };
        let results = call.tracer.inline_only(graph, vec![Entry { value: x.into(), is_known: false }])?;
        let [only] = &results[..] else { bail!(Invalid, "{name} must have one output") };
        Ok(only.value.tensor()?.tensor)
    };
    let [raw, _] = scores(call, queries, keys)?;
    let raw = call.element_of("softmax_precision")?.map_or(raw, |element| raw.cast(element.dtype()));
    let shares = changed("prob_mod", changed("score_mod", raw)?.softmax(-1))?;
    Ok(shares.by_groups(values.cast(shares.dtype())).cast(queries.dtype()))
}

/// Heads of `[batch, heads, length, size]`, turned by rows of tables that positions name, or else by `[batch, length, pairs]`.
fn turned<'b>(
    call: &Call<'_, 'b>,
    x: Tensor<'b>,
    tables: [usize; 2],
    positions: Option<Tensor<'b>>,
    interleaved: bool,
) -> Result<Tensor<'b>> {
    let (mut angles, width) = ([call.input(tables[0])?, call.input(tables[1])?], call.int("rotary_embedding_dim", 0)?);
    if let Some(positions) = positions {
        let rows = call.wrapped(positions, angles[0].size(0))?;
        angles = angles.map(|table| table.gather(0, rows));
    }
    let [cos, sin] = angles.map(|table| if width > 0 { table.slice(-1, 0, width / 2) } else { table }.unsqueeze(1));
    Ok(x.rotate_pairs(cos, sin, interleaved))
}

fn rotary<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = call.input(0)?;
    let result =
        turned(call, by_heads(call, x, "num_heads")?, [1, 2], call.optional(3), call.flag("interleaved", false)?)?;
    Ok(if x.rank() == 3 { merged(result) } else { result })
}

fn rotary_by_positions<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, positions, table) = (call.ranked(0, 3..=4)?, call.input(1)?.cast(DType::INDEX), call.ranked(2, 2..=2)?);
    let count = Some(call.int("num_heads", 0)?).filter(|&count| count > 0);
    let count = count.unwrap_or_else(|| (x.size(-1).fixed() / (2 * table.size(1).fixed()).max(1)).max(1));
    let heads = if x.rank() == 3 { split_heads(call, x, count)?.transpose(1, 2) } else { x };
    // A single position is that of the first token.
    let positions =
        if positions.rank() < 2 { positions.reshape([1, 1]) + call.builder.arange(heads.size(2)) } else { positions };
    let result = turned(call, heads, [2, 3], Some(positions), call.flag("interleaved", false)?)?;
    Ok(if x.rank() == 3 { merged(result) } else { result })
}

fn multi_head<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    ensure!(call.has(1) && call.has(2), Unsupported, "packed queries, keys and values are not supported");
    let (mut parts, mut start) = (call.first::<3>()?, call.index(0));
    for part in &mut parts {
        // Keys and values that are in heads already have had their bias.
        let bias = call.optional(3).filter(|_| part.rank() == 3).map(|bias| bias.slice(0, start, part.size(-1)));
        (start, *part) = ((start + part.size(-1)).folded(), by_heads(call, plus(*part, bias), "num_heads")?);
    }
    let (queries, keys, values) = (parts[0], cached(call, 6, parts[1]), cached(call, 7, parts[2]));
    Ok(vec![attended(call, [queries, keys, values], call.optional(4), past_length(call, 6))?, keys, values])
}

/// Attention with its projections. Its past and its present have the keys and then the values along their first axis.
fn projected<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let all = plus(call.ranked(0, 3..=3)?.matmul(call.ranked(1, 2..=2)?), call.optional(2));
    let widths = call.given_ints("qkv_hidden_sizes")?.map_or(vec![all.size(2).fixed() / 3; 3], <[i64]>::to_vec);
    let &[queries, keys, values] = &all.split(2, widths)[..] else {
        bail!(Invalid, "qkv_hidden_sizes must have 3 elements")
    };
    let with_past = |half: usize, new| {
        by_heads(call, new, "num_heads")
            .map(|new| call.optional(4).map_or(new, |past| past.index(0, half).concat(new, 2)))
    };
    let parts @ [_, keys, values] = [by_heads(call, queries, "num_heads")?, with_past(0, keys)?, with_past(1, values)?];
    let offset = call.builder.full(DType::INDEX, (), keys.size(2) - all.size(1));
    let present = call.wants(1).then(|| call.builder.stack(&[keys, values], 0));
    Ok([attended(call, parts, call.optional(3), offset)?].into_iter().chain(present).collect())
}

/// With input 5 as a bias, and a mask that is each sequence's length, or else 0 for the keys to leave out.
fn attended<'b>(
    call: &Call<'_, 'b>,
    [queries, keys, values]: [Tensor<'b>; 3],
    mask: Option<Tensor<'b>>,
    offset: Tensor<'b>,
) -> Result<Tensor<'b>> {
    let mut all = plus(scores(call, queries, keys)?[0], call.optional(5));
    if let Some(mask) = mask {
        ensure!(mask.rank() < 4, Unsupported, "a mask of four axes is not supported");
        let is_kept = match mask.rank() {
            1 => all.positions(3).lt(mask.fitted(0, all.size(0)).cast(DType::INDEX).along(0, 4)),
            2 => mask.ne(0).unsqueeze(1).unsqueeze(1),
            _ => mask.ne(0).unsqueeze(1),
        };
        all = is_kept.select(all, all + call.float("mask_filter_value", -10000.0)?);
    }
    let reach = within_reach(all, offset, [-1, if call.flag("unidirectional", false)? { 0 } else { -1 }]);
    let shares = reach.map_or(all, |reach| all.masked(reach)).softmax(-1);
    Ok(merged(shares.cast(values.dtype()).by_groups(values)))
}

fn grouped_query<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    ensure!(!call.has(12) && !call.has(13), Unsupported, "a quantised cache is not supported");
    let (input, heads, groups) =
        (call.ranked(0, 3..=3)?, call.count("num_heads", None)?, call.count("kv_num_heads", None)?);
    let [mut queries, mut keys, values] = if call.has(1) {
        [
            by_heads(call, input, "num_heads")?,
            by_heads(call, call.input(1)?, "kv_num_heads")?,
            by_heads(call, call.input(2)?, "kv_num_heads")?,
        ]
    } else {
        let all = split_heads(call, input, heads + 2 * groups)?.transpose(1, 2);
        [all.slice(1, 0, heads), all.slice(1, heads, groups), all.slice(1, heads + groups, groups)]
    };
    for (part, gain, epsilon) in [(&mut queries, 14, "q_norm_epsilon"), (&mut keys, 15, "k_norm_epsilon")] {
        if let Some(gain) = call.optional(gain) {
            let epsilon = call.given_float(epsilon)?.unwrap_or(call.float("qk_norm_epsilon", 1e-6)?);
            *part = (part.normalised(&[-1], epsilon, false).result * wide(gain)).cast(part.dtype());
        }
    }
    let (length, total) = (input.size(1), call.size(call.number(6)?)?);
    let held = call.optional(3).map_or(call.index(0), |past| past.size(2));
    // A first prompt starts at 0, however it is padded. One sequence that follows all of its past is the usual case.
    let is_appended = (held + length).is(total)
        && (held.is(0)
            || (input.size(0).is(1) && (call.indices(5)?.first().is_some_and(|&last| (last + 1).is(total)))));
    let starts = match () {
        () if is_appended => call.builder.full(DType::INDEX, [1], held),
        () if length.is(total) => call.builder.full(DType::INDEX, [1], 0),
        () => (call.input(5)?.reshape([-1]).cast(DType::INDEX) + 1 - length).maximum(0),
    };
    if call.flag("do_rotary", false)? {
        let counted = starts.unsqueeze(1) + call.builder.arange(length);
        let positions = call.optional(9).filter(|_| !length.is(total)).unwrap_or(counted);
        for part in [&mut queries, &mut keys] {
            *part = turned(call, *part, [7, 8], Some(positions), call.flag("rotary_interleaved", false)?)?;
        }
    }
    let mut present =
        [(3, keys), (4, values)].map(|(past, new)| if is_appended { cached(call, past, new) } else { new });
    if !is_appended {
        let room = call.size(held.maximum(total))?;
        call.fail_if((starts + length).gt(room), "a sequence is longer than the cache");
        for (past, new) in [3, 4].into_iter().zip(&mut present) {
            let old = call
                .optional(past)
                .unwrap_or(new.slice(2, 0, 0))
                .pad_or_cut(2, call.index(0), room - held, 0)
                .fitted(2, room);
            *new = overwritten([old, *new, starts], 2, false);
        }
    }
    let [keys, values] = present.map(|all| if is_appended { all } else { all.slice(2, 0, total) });
    let (all, window) = (plus(scores(call, queries, keys)?[1], call.optional(10)), call.int("local_window_size", -1)?);
    let mask = match call.flag("causal", true)? {
        true => within_reach(all, starts.along(0, 4), [window.max(0) - 1, 0]),
        false => Some(all.positions(3).le(call.input(5)?.reshape([-1]).cast(DType::INDEX).along(0, 4))),
    };
    let all = mask.map_or(all, |mask| all.masked(mask));
    let smooth = (call.int("smooth_softmax", 0)? == 1).then(|| call.builder.full(all.dtype(), [1], 0));
    let shares = match call.optional(11).or(smooth) {
        // A sink is one more score, whose value is 0.
        Some(sinks) => all.softmax(-1) * (all.log_sum_exp(&[-1]) - wide(sinks).along(1, 3)).sigmoid().unsqueeze(-1),
        None => all.softmax(-1),
    };
    Ok(vec![merged(shares.cast(values.dtype()).by_groups(values)), present[0], present[1]])
}
