//! Fills in the spelling of an instruction. docs/cuda.md lists what can stand in it.

use super::print::Printer;
use super::registers::{Lanes, Operand, bits_type, braced, emit, number_type};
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
}

impl Printer<'_> {
    /// Writes the instruction of a step, and returns its lanes.
    pub fn instruction(&mut self, node: Id, inputs: &[u32], spelling: &str) -> Result<Lanes> {
        let (graph, dtype) = (self.graph, self.graph.dtype(node));
        let (is_late, spelling) = spelling.strip_prefix("late ").map_or((false, spelling), |rest| (true, rest));
        let widest = graph.sources(node)[..inputs.len()].iter().map(|&source| graph.dtype(source).lanes());
        let total = usize::from(if dtype == DType::VOID { widest.max().unwrap_or(1) } else { dtype.lanes() });
        let (prefix, rest) =
            spelling.split_once(": ").filter(|(prefix, _)| !prefix.contains(' ')).unwrap_or(("1", spelling));
        let lanes = match prefix.as_bytes() {
            b"all" => total,
            b"words" => (4 / dtype.scalar().bytes()).max(1),
            [b'{', digit, b'}'] => {
                graph.const_bits(graph.sources(node)[usize::from(digit - b'0')]).unwrap_or(1) as usize
            }
            _ => prefix.parse().unwrap_or(1),
        };
        let mut all = Lanes::new();
        for first in (0..total).step_by(lanes.max(1)) {
            let mut run =
                Run { node, inputs, first, lanes: lanes.min(total - first), result: Lanes::new(), is_packed: false };
            let text = if prefix == "words" { self.by_words(&mut run, rest)? } else { self.fill(&mut run, rest)? };
            if is_late {
                self.late.push(text)
            } else {
                self.out.text += &text
            }
            all.extend(if run.is_packed {
                self.out.unpack(dtype.scalar(), &run.result, run.lanes)
            } else {
                run.result
            });
        }
        if self.late.len() >= MOST_LATE {
            self.flush();
        }
        Ok(all)
    }

    /// Writes it once for each word of its last operand.
    fn by_words(&mut self, run: &mut Run, spelling: &str) -> Result<String> {
        let (last, mut text) = (run.inputs.len() - 1, String::new());
        for word in self.words(run, last) {
            let result = self.out.fresh(Scalar::U32);
            text += &self.fill(
                run,
                &spelling.replace(&format!("{{{last}}}"), &word.to_string()).replace("{r}", &result.to_string()),
            )?;
            run.result.push(result);
        }
        run.is_packed = true;
        Ok(text)
    }

    fn fill(&mut self, run: &mut Run, mut rest: &str) -> Result<String> {
        let mut text = String::from("  ");
        while let Some((before, after)) = rest.split_once('{') {
            text += before;
            let hole = after.split_once('}').filter(|(hole, _)| !hole.is_empty() && !hole.contains([' ', '{', ',']));
            match hole.map(|(hole, after)| (hole, self.hole(run, hole), after)) {
                Some((_, Some(filled), after)) => (text, rest) = (text + &filled, after),
                Some((hole, ..)) => bail!(Compile, "`{{{hole}}}` stands for nothing in a spelling"),
                None => (text, rest) = (text + "{", after),
            }
        }
        text += rest.trim_end();
        let end = if text.trim().is_empty() || text.ends_with([';']) || text.ends_with(" }") { "\n" } else { ";\n" };
        Ok(text.replace("; ", ";\n  ") + end)
    }

    fn words(&mut self, run: &Run, position: usize) -> Lanes {
        let (source, own) = (self.graph.sources(run.node)[position], &self.values[run.inputs[position] as usize]);
        match self.graph.op(source) {
            Op::Tile => own.clone(),
            _ => self.out.pack(self.graph.dtype(source).scalar(), &own[run.first..][..run.lanes]),
        }
    }

    fn hole(&mut self, run: &mut Run, hole: &str) -> Option<String> {
        if hole == "barrier" {
            // A producer warp takes no part.
            return Some(if self.has_producer { format!("1, {}", self.kernel.items) } else { "0".into() });
        }
        let (graph, (name, flag)) = (self.graph, hole.split_at_checked(1)?);
        let position = name.parse::<usize>().ok().filter(|&position| position < run.inputs.len());
        let node = position.map(|position| graph.sources(run.node)[position]).or((name == "r").then_some(run.node))?;
        let (dtype, scalar) = (graph.dtype(node), graph.dtype(node).scalar());
        let (bytes, own) =
            (run.lanes * scalar.bytes(), position.map(|position| &self.values[run.inputs[position] as usize]));
        let lane = |lane: usize| own.and_then(|own| own.get(if dtype.is_vector() { lane } else { 0 }).copied());
        if own.is_none() && run.result.is_empty() && matches!(flag, "" | "w" | "c") {
            run.is_packed = !flag.is_empty();
            let (kind, count) = if run.is_packed { (Scalar::U32, bytes.div_ceil(4)) } else { (scalar, 1) };
            run.result = (0..count).map(|_| self.out.fresh(kind)).collect();
        }
        Some(match (flag, position) {
            ("" | "w", None) => braced(&run.result),
            ("", _) => lane(run.first)?.to_string(),
            ("h", _) => lane(run.first + 1)?.to_string(),
            ("w", Some(position)) => braced(&self.words(run, position)),
            ("?", _) if graph.const_bits(node) == Some(1) => String::new(),
            ("?", _) => format!("@{} ", lane(run.first)?),
            ("c", None) => {
                let is_gated = graph.sources(run.node).iter().any(|&id| {
                    graph.dtype(id).is_bool() && !graph.op(id).is_memory() && graph.const_bits(id) != Some(1)
                });
                run.result.iter().filter(|_| is_gated).for_each(|word| emit!(self.out, "mov.b32 {word}, 0"));
                String::new()
            }
            ("o", _) => {
                let Operand::Integer(offset) = lane(0)? else { return None };
                let element = offset + if dtype.is_vector() { 0 } else { run.first as i64 };
                (element * graph.dtype(graph.sources(run.node)[0]).bytes() as i64).to_string()
            }
            ("t", _) => number_type(scalar).into(),
            ("b", _) => bits_type(scalar).into(),
            ("m", _) => scalar.name().replace('i', "s").replace("f32", "tf32"),
            ("v", _) if bytes > 4 => format!("v{}.b32", bytes / 4),
            ("v", _) => format!("b{}", 8 * bytes),
            ("y", _) => bytes.to_string(),
            ("z", _) => scalar.bytes().to_string(),
            ("k", _) => graph.layout(node)?.sides()[1].to_string(),
            ("s", _) if graph.op(graph.storage(node)) == Op::Param => "global".into(),
            ("s", _) => if self.shared.contains_key(&graph.storage(node)) { "shared" } else { "local" }.into(),
            _ => return None,
        })
    }
}
