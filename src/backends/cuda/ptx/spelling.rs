//! Fills in the spelling of an instruction. docs/cuda.md lists what can stand in it.

use super::print::Printer;
use super::registers::{Lanes, Operand, bits_type, list, number_type};
use crate::error::{Result, bail};
use crate::uop::{DType, Id, Op, Scalar};

/// Late stores that may wait at once.
const MOST_LATE: usize = 4;

/// One instruction while it is written for a run of its lanes.
struct Run<'a> {
    node: Id,
    inputs: &'a [u32],
    first: usize,
    lanes: usize,
    /// The registers of its result, and whether they are words rather than lanes.
    result: Lanes,
    is_packed: bool,
    /// It is an `op`: one instruction on whole vectors, whose result is also the operand after the last source.
    is_whole: bool,
    text: String,
}

impl Printer<'_> {
    /// Writes the instruction of a step, and returns its lanes.
    pub fn instruction(&mut self, node: Id, inputs: &[u32], spelling: &str) -> Result<Lanes> {
        let (graph, dtype, sources) = (self.graph, self.graph.dtype(node), self.graph.sources(node));
        let (is_late, spelling) = spelling.strip_prefix("late ").map_or((false, spelling), |rest| (true, rest));
        let memory = graph.accesses(node).first().map(|&(at, _)| graph.storage(sources[at]));
        if !is_late && self.late.iter().any(|&(written, _)| written == memory) {
            self.flush();
        }
        let widest = sources[..inputs.len()].iter().map(|&source| graph.dtype(source).lanes()).max().unwrap_or(1);
        let total = usize::from(if dtype == DType::VOID { widest } else { dtype.lanes() });
        let is_whole = graph.op(node) == Op::Custom && graph.declared(node).is_some_and(|op| !op.is_generic());
        let (lanes, skipped) = match spelling.as_bytes() {
            _ if is_whole => (total, 0),
            [b'a', b'l', b'l', b':', ..] => (total, 5),
            [b'{', at @ b'0'..=b'9', b'}', b':', ..] => {
                (sources.get(usize::from(at - b'0')).and_then(|&run| graph.const_bits(run)).unwrap_or(1) as usize, 5)
            }
            [count @ b'1'..=b'9', b':', ..] => (usize::from(count - b'0'), 3),
            _ => (1, 0),
        };
        let (mut all, text) = (Lanes::new(), std::mem::take(&mut self.line));
        let result = (0..if is_whole { total } else { 0 }).map(|_| self.out.fresh(dtype.scalar())).collect();
        let mut run = Run { node, inputs, first: 0, lanes, result, is_packed: false, is_whole, text };
        for first in (0..total).step_by(lanes.max(1)) {
            (run.first, run.lanes) = (first, lanes.min(total - first));
            self.fill(&mut run, spelling.get(skipped..).unwrap_or_default())?;
            if is_late {
                self.late.push((memory, run.text.clone()))
            } else {
                self.out.text += &run.text
            }
            let result = std::mem::take(&mut run.result);
            all.extend(if run.is_packed { self.out.unpack(dtype.scalar(), &result, run.lanes) } else { result });
        }
        self.line = run.text;
        if self.late.len() >= MOST_LATE {
            self.flush();
        }
        Ok(all)
    }

    fn fill(&mut self, run: &mut Run, spelling: &str) -> Result<()> {
        let mut rest = spelling.trim();
        run.text.replace_range(.., "  ");
        while let Some(at) = rest.bytes().position(|byte| matches!(byte, b'{' | b';')) {
            run.text += &rest[..at];
            let (mark, after) = rest[at..].split_at(1);
            let length = after.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'?').count();
            rest = if mark == "{" && after[length..].starts_with('}') {
                let Some(()) = self.hole(run, &after[..length]) else {
                    bail!(Compile, "`{{{}}}` stands for nothing in {spelling:?}", &after[..length])
                };
                &after[length + 1..]
            } else {
                run.text += if mark == ";" && !after.is_empty() { ";\n " } else { mark };
                after
            };
        }
        run.text.extend([
            rest,
            if spelling.trim().ends_with(" }") || spelling.trim().ends_with(';') { "\n" } else { ";\n" },
        ]);
        Ok(())
    }

    fn hole(&mut self, run: &mut Run, hole: &str) -> Option<()> {
        let (graph, out, (name, flag)) = (self.graph, &mut self.out, hole.split_at_checked(1)?);
        if hole == "barrier" {
            // A producer warp takes no part.
            run.text += &if self.has_producer { format!("1, {}", self.kernel.items) } else { "0".into() };
            return Some(());
        }
        if let Some(at) = hole.parse::<usize>().ok().filter(|&at| run.is_whole && at <= run.inputs.len()) {
            list(&mut run.text, run.inputs.get(at).map_or(&run.result, |&input| &self.values[input as usize]));
            return Some(());
        }
        let position = Some(usize::from(name.as_bytes()[0].wrapping_sub(b'0'))).filter(|&at| at < run.inputs.len());
        let node = position.map(|at| graph.sources(run.node)[at]).or((name == "r").then_some(run.node))?;
        let (dtype, scalar) = (graph.dtype(node), graph.dtype(node).scalar());
        let (bytes, own) = (run.lanes * scalar.bytes(), position.map(|at| &self.values[run.inputs[at] as usize]));
        let lane = |lane: usize| own?.get(if dtype.is_vector() { run.first + lane } else { 0 }).copied();
        if own.is_none() && run.result.is_empty() && matches!(flag, "" | "w" | "c") {
            run.is_packed = !flag.is_empty();
            let (kind, count) = if run.is_packed { (Scalar::U32, bytes.div_ceil(4)) } else { (scalar, 1) };
            run.result.extend((0..count).map(|_| out.fresh(kind)));
        }
        let (text, number) = (&mut run.text, |number: i64| [Operand::Integer(number)]);
        let is_gate =
            |&id: &Id| graph.dtype(id).is_bool() && !graph.op(id).is_memory() && graph.const_bits(id) != Some(1);
        match (flag, own) {
            ("" | "w", None) => list(text, &run.result),
            ("" | "h", _) => list(text, &[lane(flag.len())?]),
            ("l", _) => list(text, &[*self.counters.get(&node)?]),
            ("w", Some(words)) if graph.op(node) == Op::Tile => list(text, words),
            ("w", Some(lanes)) => list(text, &out.pack(scalar, lanes.get(run.first..run.first + run.lanes)?)),
            ("?" | "c", _) if !graph.sources(run.node).iter().any(is_gate) => {}
            ("?", _) => *text += &format!("@{} ", lane(0)?),
            ("c", None) => run.result.iter().for_each(|&word| out.assign("b32", &[word], &number(0))),
            ("o", _) => {
                let element = graph.const_int(node)? as i64 + if dtype.is_vector() { 0 } else { run.first as i64 };
                list(text, &number(element * graph.dtype(graph.sources(run.node)[0]).bytes() as i64))
            }
            ("t", _) => *text += number_type(scalar),
            ("b", _) => *text += bits_type(scalar),
            ("m", _) => *text += &scalar.name().replace('i', "s").replace("f32", "tf32").replace("f8", ""),
            ("v", _) => *text += ["b8", "b16", "b32", "v2.b32", "v4.b32"].get(bytes.checked_ilog2()? as usize)?,
            ("y" | "z", _) => list(text, &number(if flag == "y" { bytes } else { scalar.bytes() } as i64)),
            ("k", _) => list(text, &number(graph.layout(node)?.sides()[1] as i64)),
            ("s", _) if graph.op(graph.storage(node)) == Op::Param => *text += "global",
            ("s", _) => *text += if graph.space(node).is_some() { "shared" } else { "local" },
            _ => return None,
        }
        Some(())
    }
}
