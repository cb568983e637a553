//! Recurrent layers, each as the start, the step and the finish of a loop.

use super::Run::{Recurrent, Values};
use super::attention::split_heads;
use super::call::{plus, wide};
use super::elementwise::activation;
use super::{Call, Operator, Recurrence, op};
use crate::error::{Result, bail, ensure};
use crate::frontend::Tensor;
use crate::frontend::data::element_count;
use crate::frontend::onnx::Value;
use crate::frontend::onnx::trace::Traced;
use crate::uop::DType;

macro_rules! layer {
    ($name:literal, $gates:literal, $activations:expr, $cell:ident) => {
        Recurrence {
            start: op($name, 0, "", Values(|call| start(call, $gates))),
            step: op($name, 0, "", Values(|call| step(call, $activations, $cell))),
            finish: op($name, 0, "", Values(finish)),
            stacked: &[0],
        }
    };
}

static RNN: Recurrence = layer!("RNN", 1, &["Tanh"], plain_cell);
static GRU: Recurrence = layer!("GRU", 3, &["Sigmoid", "Tanh"], gated_cell);
static LSTM: Recurrence = layer!("LSTM", 4, &["Sigmoid", "Tanh", "Tanh"], long_cell);
static LINEAR: Recurrence = Recurrence {
    start: op("LinearAttention", 0, "", Values(start_linear)),
    step: op("LinearAttention", 0, "", Values(step_linear)),
    finish: op("LinearAttention", 0, "", Values(finish_linear)),
    stacked: &[0, 2],
};

pub(super) static OPERATORS: &[Operator] = &[
    op("RNN", 6, "activation_alpha activation_beta activations clip direction hidden_size layout", Recurrent(&RNN)),
    op(
        "GRU",
        6,
        "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
        Recurrent(&GRU),
    ),
    op(
        "LSTM",
        8,
        "activation_alpha activation_beta activations clip direction hidden_size layout input_forget",
        Recurrent(&LSTM),
    ),
    op(
        "com.microsoft.DynamicQuantizeLSTM",
        12,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
        Recurrent(&LSTM),
    ),
    op("LinearAttention", 6, "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads", Recurrent(&LINEAR)),
];

/// A small layer takes this many steps in each replay, which would otherwise cost more than its step.
const STEPS_AT_ONCE: u64 = 8;
/// The products in a step of such a layer, at most.
const SMALL_STEP: u64 = 1 << 16;

fn sequence<'b>(tensors: impl IntoIterator<Item = Tensor<'b>>) -> Traced<'b> {
    Value::Sequence(tensors.into_iter().map(Into::into).collect())
}

fn members<'b>(call: &Call<'_, 'b>, input: usize) -> Result<Vec<Tensor<'b>>> {
    Ok(call.value(input)?.sequence()?.iter().map(|member| member.tensor).collect())
}

/// The row of a step, which is input 0.
pub(super) fn row<'b>(all: Tensor<'b>, step: Tensor<'b>) -> Tensor<'b> {
    match step.uniform().and_then(|step| step.known()) {
        // A loop of no steps is traced once, for the shapes of its results.
        Some(step) if all.size(0).gt(step).holds() => all.index(0, step),
        _ => all.gather(0, step),
    }
}

/// Whether each direction runs backward.
fn directions(call: &Call<'_, '_>) -> Result<&'static [bool]> {
    Ok(match call.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    })
}

/// `[time, direction, ...]`, with each direction's time in the order of its steps.
fn in_step_order<'b>(call: &Call<'_, 'b>, x: Tensor<'b>) -> Result<Tensor<'b>> {
    Ok(match directions(call)? {
        [false] => x,
        [true] => x.flip(0),
        _ => call.builder.arange(2).lt(1).along(1, x.rank()).select(x, x.flip(0)),
    })
}

/// Weights as `[direction, gate and hidden, input]`. Quantised ones come transposed, with a scale and then a zero point.
fn matrices<'b>(call: &Call<'_, 'b>, input: usize, scale: usize) -> Result<Tensor<'b>> {
    let stored = call.ranked(input, 3..=3)?;
    if !call.has(scale) {
        return Ok(wide(stored));
    }
    let spread = |input| call.input(input).map(|part| part.cast(DType::F32).reshape((stored.size(0), -1, 1)));
    Ok((stored.transpose(1, 2).cast(DType::F32) - spread(scale + 1)?) * spread(scale)?)
}

/// The state is `[direction, batch, hidden]`. The context is an empty tensor of the result's type and length, and
/// what [`Step`] has for all steps, which are in blocks.
fn start<'b>(call: &Call<'_, 'b>, gates: i64) -> Result<Vec<Traced<'b>>> {
    let (is_batch_first, count) = (call.flag("layout", false)?, call.index(directions(call)?.len()));
    let oriented = |x: Tensor<'b>| wide(if is_batch_first { x.transpose(0, 1) } else { x });
    let (input, recurrence) = (call.ranked(0, 3..=3)?, matrices(call, 2, 10)?.fitted(0, count));
    let (x, weights, hidden) = (oriented(input), matrices(call, 1, 8)?, recurrence.size(2));
    let (width, zeros) = (call.size(hidden * gates)?, |sizes: &[_]| call.builder.full(x.dtype(), sizes, 0));
    let biases = call.optional(3).map_or(zeros(&[count, call.size(width * 2)?]), wide).unflatten(1, (2, 1, width));
    let sums = x.unsqueeze(1).matmul(weights.fitted(1, width).transpose(1, 2)) + biases.index(1, 0);
    let lengths = call
        .optional(4)
        .map_or(call.builder.full(DType::INDEX, (), x.size(0)), |lengths| lengths.cast(DType::INDEX).along(2, 4));
    let is_live = super::call::spread(sums.positions(0).lt(lengths), &[x.size(0), count, x.size(1), call.index(1)]);
    let sizes = [count, x.size(1), hidden];
    let state = (5..if gates == 4 { 7 } else { 6 }).map(|input| call.optional(input).map_or(zeros(&sizes), oriented));
    let products = element_count(&recurrence.max_shape()).saturating_mul(x.size(1).most());
    let is_blocked = products <= SMALL_STEP && x.size(0).most() > STEPS_AT_ONCE.pow(2);
    let each = if is_blocked { STEPS_AT_ONCE } else { 1 };
    let blocks = call.size((x.size(0) + (each - 1)).floor_div(each))?;
    let in_blocks = |all: Tensor<'b>| -> Result<Tensor<'b>> {
        let whole = in_step_order(call, all)?.pad(0, 0, call.size(blocks * each - x.size(0))?, 0);
        Ok(whole.fitted(0, call.size(blocks * each)?).unflatten(0, (blocks, each)))
    };
    let mut context = vec![
        x.slice(2, 0, 0).cast(input.dtype()),
        in_blocks(sums)?,
        in_blocks(is_live)?,
        // A small matrix is turned, so that each lane has a gate of its own.
        recurrence.fitted(1, width).transpose(1, if is_blocked { 2 } else { 1 }),
        biases.index(1, 1),
    ];
    context.extend(call.optional(7).map(|peepholes| wide(peepholes).unflatten(1, (3, 1, hidden))));
    Ok(vec![call.builder.full(DType::I64, (), blocks).into(), sequence(state), sequence(context)])
}

struct Step<'a, 'b> {
    call: &'a Call<'a, 'b>,
    /// The input's part of each gate.
    sums: Tensor<'b>,
    recurrence: Tensor<'b>,
    bias: Tensor<'b>,
    peepholes: Option<Tensor<'b>>,
    activations: &'static [&'static str],
}

impl<'b> Step<'_, 'b> {
    /// Some neighbouring gates, along an axis.
    fn gates(&self, all: Tensor<'b>, axis: isize, first: i64, count: i64) -> Tensor<'b> {
        all.slice(axis, self.recurrence.size(2) * first, self.recurrence.size(2) * count)
    }

    /// The state's part of some gates.
    fn recurrent(&self, state: Tensor<'b>, first: i64, count: i64) -> Tensor<'b> {
        state.matmul(self.gates(self.recurrence, 1, first, count).transpose(1, 2))
            + self.gates(self.bias, 2, first, count)
    }

    /// Each direction's activation of this number. The parameters are listed for those that take any.
    fn activate(&self, number: usize, x: Tensor<'b>) -> Result<Tensor<'b>> {
        let (call, each) = (self.call, self.activations.len());
        let usual = || self.activations.iter().cycle().take(2 * each).map(|name| name.to_lowercase()).collect();
        let names: Vec<String> = call
            .given_texts("activations")?
            .map_or_else(usual, |names| names.iter().map(|name| name.to_lowercase()).collect());
        let of = |direction: usize| {
            let position = direction * each + number;
            let Some(name) = names.get(position) else { bail!(Invalid, "it has too few activations") };
            let parameter = |attribute: &str, takers: &[&str]| {
                let earlier = names[..position].iter().filter(|name| takers.contains(&name.as_str())).count();
                Ok(call.given_floats(attribute)?.and_then(|all| all.get(earlier)).map(|&number| f64::from(number)))
            };
            let takers = ["affine", "hardsigmoid", "scaledtanh", "elu", "leakyrelu", "thresholdedrelu"];
            let (alpha, beta): (Result<_>, Result<_>) =
                (parameter("activation_alpha", &takers), parameter("activation_beta", &takers[..3]));
            activation(name, x, alpha?, beta?)
        };
        let (first, last) = (of(0)?, of(directions(call)?.len() - 1)?);
        Ok(if first.is_same(last) { first } else { x.positions(0).lt(1).select(first, last) })
    }

    /// The activation of a gate, whose input is clipped.
    fn gate(&self, number: usize, x: Tensor<'b>) -> Result<Tensor<'b>> {
        self.activate(number, self.call.given_float("clip")?.map_or(x, |limit| x.clamp(-limit, limit)))
    }
}

type Cell = for<'a, 'b> fn(&Step<'a, 'b>, &[Tensor<'b>]) -> Result<Vec<Tensor<'b>>>;

fn plain_cell<'b>(step: &Step<'_, 'b>, state: &[Tensor<'b>]) -> Result<Vec<Tensor<'b>>> {
    Ok(vec![step.gate(0, step.sums + step.recurrent(state[0], 0, 1))?])
}

fn gated_cell<'b>(step: &Step<'_, 'b>, state: &[Tensor<'b>]) -> Result<Vec<Tensor<'b>>> {
    let both = step.gate(0, step.gates(step.sums, 2, 0, 2) + step.recurrent(state[0], 0, 2))?;
    let [update, reset] = [0, 1].map(|gate| step.gates(both, 2, gate, 1));
    let kept = match step.call.flag("linear_before_reset", false)? {
        true => reset * step.recurrent(state[0], 2, 1),
        false => step.recurrent(reset * state[0], 2, 1),
    };
    Ok(vec![(1.0 - update) * step.gate(1, step.gates(step.sums, 2, 2, 1) + kept)? + update * state[0]])
}

fn long_cell<'b>(step: &Step<'_, 'b>, state: &[Tensor<'b>]) -> Result<Vec<Tensor<'b>>> {
    let all = step.sums + step.recurrent(state[0], 0, 4);
    let gate = |number: i64, cell: Tensor<'b>| {
        step.gate(0, plus(step.gates(all, 2, number, 1), step.peepholes.map(|weights| weights.index(1, number) * cell)))
    };
    let input = gate(0, state[1])?;
    let forget = if step.call.flag("input_forget", false)? { 1.0 - input } else { gate(2, state[1])? };
    let cell = forget * state[1] + input * step.gate(1, step.gates(all, 2, 3, 1))?;
    Ok(vec![gate(1, cell)? * step.activate(2, cell)?, cell])
}

fn step<'b>(call: &Call<'_, 'b>, activations: &'static [&'static str], cell: Cell) -> Result<Vec<Traced<'b>>> {
    let (number, mut state, context) = (call.input(0)?, members(call, 1)?, members(call, 2)?);
    let (sums, are_live, mut results) = (row(context[1], number), row(context[2], number), Vec::new());
    let (count, bias, peepholes) = (sums.size(0).fixed(), context[4], context.get(5).copied());
    let recurrence = context[3].transpose(1, if count > 1 { 2 } else { 1 });
    for at in 0..count {
        let is_live = are_live.index(0, at);
        let next = cell(&Step { call, sums: sums.index(0, at), recurrence, bias, peepholes, activations }, &state)?;
        state = next.iter().zip(state).map(|(&new, old)| is_live.select(new, old).contiguous()).collect();
        results.push(state[0]);
    }
    Ok(vec![sequence(state), are_live.select(call.builder.stack(&results, 0), 0).into()])
}

fn finish<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let (like, is_batch_first) = (members(call, 1)?[0], call.flag("layout", false)?);
    let oriented = |x: Tensor<'b>| Traced::from(if is_batch_first { x.move_axis(-2, 0) } else { x }.cast(like.dtype()));
    let all =
        call.optional(2).map(|all| in_step_order(call, all.flatten(0, 1).slice(0, 0, like.size(0)))).transpose()?;
    Ok([all.map_or(Value::Absent, oriented)].into_iter().chain(members(call, 0)?.into_iter().map(oriented)).collect())
}

/// The context is tensors of the results' types, and then `[time, batch, head, element]` of queries, keys, values, decays and rates.
fn start_linear<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let (query_heads, key_heads) = (call.count("q_num_heads", None)?, call.count("kv_num_heads", None)?);
    let heads = Some(call.int("v_num_heads", 0)?).filter(|&heads| heads > 0).unwrap_or(key_heads);
    ensure!(
        heads % key_heads == 0 && query_heads % key_heads == 0,
        Invalid,
        "its heads are no multiple of those of its keys"
    );
    let by_heads = |input: usize, heads: i64| {
        Ok(split_heads(call, call.ranked(input, 3..=3)?.cast(DType::F32), heads)?.transpose(0, 1))
    };
    let shared = |input: usize, own: i64| by_heads(input, own).map(|x: Tensor<'b>| x.repeat(2, heads / key_heads));
    let (queries, keys, values): (_, _, Tensor<'b>) =
        (shared(0, query_heads)?, shared(1, key_heads)?, by_heads(2, heads)?);
    let (rule, unused) = (linear_rule(call)?, keys.slice(3, 0, 0));
    let decays = if rule.starts_with("gated") { by_heads(4, heads)?.exp() } else { unused };
    let rates = if rule.ends_with("delta") {
        call.ranked(5, 3..=3)?.cast(DType::F32).transpose(0, 1).unsqueeze(3)
    } else {
        unused
    };
    let (input, sizes) = (call.input(0)?, [keys.size(1), keys.size(2), keys.size(3), values.size(3)]);
    let state = call.optional(3).unwrap_or(call.builder.full(input.dtype(), sizes, 0));
    let context = [input.slice(0, 0, 0), state.slice(0, 0, 0), queries, keys, values, decays, rates];
    Ok(vec![
        call.builder.full(DType::I64, (), keys.size(0)).into(),
        sequence([state.cast(DType::F32)]),
        sequence(context),
    ])
}

fn linear_rule(call: &Call<'_, '_>) -> Result<&'static str> {
    call.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])
}

fn step_linear<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let (number, mut state, context, rule) =
        (call.input(0)?, members(call, 1)?[0], members(call, 2)?, linear_rule(call)?);
    let [query, key, mut value, decay, rate] = [2, 3, 4, 5, 6].map(|member| row(context[member], number).unsqueeze(2));
    if rule.starts_with("gated") {
        state = state * decay.transpose(2, 3);
    }
    if rule.ends_with("delta") {
        value = rate * (value - key.matmul(state));
    }
    state = (state + key.transpose(2, 3) * value).contiguous();
    let scale = Some(call.float("scale", 0.0)?)
        .filter(|&scale| scale != 0.0)
        .unwrap_or_else(|| (key.size(3).fixed() as f64).sqrt().recip());
    Ok(vec![sequence([state]), (query.by_groups(state) * scale).flatten(1, 3).into(), state.into()])
}

fn finish_linear<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let (state, context) = (members(call, 0)?[0], members(call, 1)?);
    let stack = |input: usize, like: Tensor<'b>| {
        call.optional(input).map_or(Value::Absent, |all| all.transpose(0, 1).cast(like.dtype()).into())
    };
    Ok(vec![stack(2, context[0]), state.cast(context[1].dtype()).into(), stack(3, context[1])])
}
