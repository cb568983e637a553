//! Sequences and optional values.

use super::Run::Values;
use super::{ANY, Call, Operator, op};
use crate::error::{Result, bail, ensure};
use crate::frontend::onnx::Value;
use crate::frontend::onnx::graph::{axis_among, required};
use crate::frontend::onnx::trace::{Entry, Traced, Typed};
use crate::uop::DType;

pub(super) static OPERATORS: &[Operator] = &[
    op("Identity", 1, "", Values(|call| Ok(vec![call.value(0)?.clone()]))),
    op("Optional", 1, "type", Values(|call| Ok(vec![call.value(0).cloned().unwrap_or(Value::Absent)]))),
    op("OptionalGetElement", 1, "", Values(present)),
    op("OptionalHasElement", 1, "", Values(is_present)).reading_shape_of(0),
    op("SequenceEmpty", 0, "dtype", Values(|_| Ok(vec![Value::Sequence(Vec::new())]))),
    op("SequenceConstruct", ANY, "", Values(construct)),
    op("SequenceLength", 1, "", Values(length)).reading_shape_of(0),
    op("SequenceAt", 2, "", Values(member)),
    op("SequenceInsert", 3, "", Values(insert)),
    op("SequenceErase", 2, "", Values(erase)),
    op("SequenceMap", ANY, "body", Values(map)),
    op("ConcatFromSequence", 1, "axis new_axis", Values(concat)),
    op("SplitToSequence", 2, "axis keepdims", Values(split)),
];

const MOST_MEMBERS: i64 = 1 << 16;

fn present<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    ensure!(!matches!(call.value(0)?, Value::Absent), Binding, "the optional value is absent");
    Ok(vec![call.value(0)?.clone()])
}

fn is_present<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    Ok(vec![call.builder.full(DType::BOOL, (), present(call).is_ok()).into()])
}

fn construct<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let members = (0..call.inputs.len()).map(|input| call.value(input)?.tensor().copied());
    Ok(vec![Value::Sequence(members.collect::<Result<_>>()?)])
}

fn length<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    Ok(vec![call.builder.full(DType::I64, (), call.value(0)?.sequence()?.len()).into()])
}

/// The members, and the position that an input names among them and `more` places after them; the last by default.
fn located<'b>(call: &Call<'_, 'b>, input: usize, more: usize) -> Result<(Vec<Typed<'b>>, usize)> {
    let members = call.value(0)?.sequence()?.to_vec();
    let (length, end) = (members.len() as i64, (members.len() + more) as i64);
    let given = if call.has(input) { call.fixed(input)? } else { end - 1 };
    let position = if given < 0 { given + length } else { given };
    ensure!((0..end).contains(&position), Binding, "position {given} is outside a sequence of {length}");
    Ok((members, position as usize))
}

fn member<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    located(call, 1, 0).map(|(members, position)| vec![Value::Tensor(members[position])])
}

fn insert<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let (mut members, position) = located(call, 2, 1)?;
    members.insert(position, *call.value(1)?.tensor()?);
    Ok(vec![Value::Sequence(members)])
}

fn erase<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let (mut members, position) = located(call, 1, 0)?;
    members.remove(position);
    Ok(vec![Value::Sequence(members)])
}

fn map<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let (body, length) = (call.graph("body")?, call.value(0)?.sequence()?.len());
    let mut results = vec![Vec::new(); body.outputs.len()];
    for position in 0..length {
        let argument = |entry: &Entry<'b>| match &entry.value {
            Value::Sequence(all) if all.len() == length => Ok(Entry { value: Value::Tensor(all[position]), ..*entry }),
            Value::Sequence(all) => bail!(Binding, "its sequences have {length} and {} members", all.len()),
            _ => Ok(entry.clone()),
        };
        let arguments = call.inputs.iter().flatten().map(argument).collect::<Result<_>>()?;
        for (all, one) in results.iter_mut().zip(call.tracer.inline_only(body, arguments)?) {
            all.push(*one.value.tensor()?);
        }
    }
    Ok(results.into_iter().map(Value::Sequence).collect())
}

fn concat<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let parts: Vec<_> = call.value(0)?.sequence()?.iter().map(|member| member.tensor).collect();
    let Some(first) = parts.first() else { bail!(Binding, "the sequence is empty") };
    let is_stacked = call.flag("new_axis", false)?;
    let axis = axis_among(required("axis", call.given_int("axis")?)?, first.rank() + usize::from(is_stacked))?;
    Ok(vec![if is_stacked { call.builder.stack(&parts, axis) } else { call.builder.concat(&parts, axis) }.into()])
}

fn split<'b>(call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
    let x = call.input(0)?;
    let axis = call.axis(0, x)?;
    let sizes = if call.optional(1).is_some_and(|sizes| sizes.rank() > 0) {
        call.sizes(1)?
    } else {
        let each = if call.has(1) { call.size(call.number(1)?)? } else { call.index(1) };
        let count = (x.size(axis) + each - 1).floor_div(each).fixed();
        ensure!(count <= MOST_MEMBERS, Limit, "{count} members are past the limit of {MOST_MEMBERS}");
        (0..count).map(|part| (x.size(axis) - each * part).minimum(each).to_size()).collect()
    };
    let keeps = call.has(1) || call.flag("keepdims", true)?;
    let parts = x.split(axis, sizes).into_iter().map(|part| if keeps { part } else { part.squeeze(axis) }.into());
    Ok(vec![Value::Sequence(parts.collect())])
}
