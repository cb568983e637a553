//! Fills in the spelling of an instruction, with the dialect's help. docs/backends.md lists the holes.

use std::rc::Rc;

use smallvec::SmallVec;

use super::Intrinsic;
use super::c_like::Writer;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::uop::{DType, Op, Scalar};

/// One instruction while it is written.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub inputs: &'a [u32],
    pub result: DType,
    /// The lane that is being written, inside `{each ..}`.
    pub lane: Option<u16>,
}

/// Where `wanted` first stands outside all braces.
fn outside_braces(text: &str, wanted: u8) -> Option<usize> {
    let mut depth = 0;
    for (at, &byte) in text.as_bytes().iter().enumerate() {
        match byte {
            _ if depth == 0 && byte == wanted => return Some(at),
            b'{' => depth += 1,
            b'}' => depth -= 1,
            _ => {}
        }
    }
    None
}

fn numbered(site: Site, digits: &str) -> Option<u32> {
    site.inputs.get(digits.parse::<usize>().ok()?).copied()
}

impl Writer<'_> {
    /// A brace opens a hole only if a letter or a digit follows.
    pub fn fill(&mut self, site: Site, mut rest: &str) -> Result<String> {
        let mut text = String::new();
        while let Some(open) = rest.bytes().position(|byte| byte == b'{') {
            let after = &rest[open + 1..];
            text += &rest[..open];
            let is_hole = after.as_bytes().first().is_some_and(u8::is_ascii_alphanumeric);
            let Some(end) = is_hole.then(|| outside_braces(after, b'}')).flatten() else {
                (text, rest) = (text + "{", after);
                continue;
            };
            let (hole, is_typed) = (&after[..end], after[..end].ends_with('t'));
            match numbered(site, &hole[..end - usize::from(is_typed)]) {
                // A bare literal does not have the type of its dtype.
                Some(input) if is_typed && self.is_literal(input) => {
                    text += &format!("(({}){})", self.type_name(self.dtype_of(input)), self.mention(input));
                }
                Some(input) => text += &self.operand(site, input),
                None if text.is_empty() => text = self.hole(site, hole)?,
                None => text += &self.hole(site, hole)?,
            }
            rest = &after[end + 1..];
        }
        Ok(text + rest)
    }

    fn is_literal(&self, input: u32) -> bool {
        self.graph.op(self.node_of(input)) == Op::Const && !self.dtype_of(input).is_vector()
    }

    fn operand(&mut self, site: Site, input: u32) -> Rc<str> {
        match site.lane {
            Some(lane) => self.lane_of(input, lane).into(),
            None => self.mention(input),
        }
    }

    fn hole(&mut self, site: Site, hole: &str) -> Result<String> {
        let (name, body) = hole.split_once(' ').unwrap_or((hole, ""));
        let data = site.inputs.last().map_or(site.result, |&last| self.dtype_of(last));
        let is_statement = site.result == DType::VOID;
        Ok(match (name, site.inputs) {
            ("type", _) => self.type_name(site.result),
            ("barrier", _) => if self.kernel.items > 1 { self.dialect.barrier() } else { "" }.into(),
            ("element", &[memory, index, ..]) => match (self.mention(memory), self.operand(site, index), site.lane) {
                (memory, first, Some(lane @ 1..)) if !self.dtype_of(index).is_vector() => {
                    format!("{memory}[{first} + {lane}]")
                }
                (memory, index, _) => format!("{memory}[{index}]"),
            },
            ("shuffle", &[.., mask, own]) => {
                let [own, mask] = [own, mask].map(|input| self.operand(site, input));
                self.shuffled(data.scalar(), &own, &mask)?
            }
            ("each" | "every", _) => {
                let lanes = (0..data.lanes()).map(|lane| self.fill(Site { lane: Some(lane), ..site }, body));
                match lanes.collect::<Result<Vec<_>>>()? {
                    lanes if name == "every" => format!("({})", lanes.join(" & ")),
                    lanes if is_statement => lanes.join(" "),
                    lanes => self.assemble(site.result, lanes),
                }
            }
            ("when", _) => {
                let Some((gate, body)) =
                    body.split_once(',').and_then(|(gate, body)| Some((numbered(site, gate)?, body.trim_start())))
                else {
                    bail!(Compile, "`{{{hole}}}` must name an operand first")
                };
                match self.fill(site, body)? {
                    text if self.graph.const_bits(self.node_of(gate)) == Some(1) => text,
                    text if is_statement => format!("if ({}) {{ {text} }}", self.mention(gate)),
                    text => format!("({} ? {text} : {})", self.mention(gate), self.constant(site.result, 0)),
                }
            }
            _ => match self.of_dialect(site, name, data, body)? {
                Some(text) => text,
                None => bail!(Unsupported, "the dialect does not spell `{name}` on {data}"),
            },
        })
    }

    /// A hole that the dialect fills. `data` is the dtype of the last operand.
    fn of_dialect(&mut self, site: Site, name: &str, data: DType, mut body: &str) -> Result<Option<String>> {
        if let Some(op) = Op::from_name(name).filter(|&op| op != Op::Cast && op.lanewise_arity().is_some()) {
            return self.lanewise(site, op, data, body).map(Some);
        }
        let mut texts = SmallVec::<[String; 3]>::new();
        while !body.is_empty() {
            let (first, rest) = body.split_at(outside_braces(body, b',').unwrap_or(body.len()));
            texts.push(self.fill(site, first)?);
            body = rest.trim_start_matches([',', ' ']);
        }
        let arguments: SmallVec<[&str; 3]> = texts.iter().map(String::as_str).collect();
        let (held, result, dialect, prelude) =
            (self.held_as(data), self.held_as(site.result), self.dialect, &mut self.prelude);
        let mut intrinsic = |intrinsic, dtype| dialect.intrinsic(prelude, intrinsic, dtype, &arguments);
        Ok(match (name, &arguments[..]) {
            ("all", _) => intrinsic(Intrinsic::All, held),
            ("greater", _) => intrinsic(Intrinsic::Greater, held),
            ("in_register", _) => intrinsic(Intrinsic::InRegister, held),
            ("masked_load", _) => intrinsic(Intrinsic::MaskedLoad, held),
            ("masked_store", _) => intrinsic(Intrinsic::MaskedStore, held),
            ("prefetch", _) => intrinsic(Intrinsic::Prefetch, if data.is_bool() { DType::U8 } else { data }),
            ("half", _) => Some(
                intrinsic(Intrinsic::CastFrom(data.scalar()), result)
                    .ok_or_else(|| unspelled(format_args!("a cast from {data} to {}", site.result)))?,
            ),
            ("compare", [a, operator, b]) => Some(dialect.compare(prelude, held, a, operator, b)),
            ("cast", [value]) if data.is_vector() => intrinsic(Intrinsic::CastFrom(data.scalar()), result)
                .or_else(|| Some(dialect.convert(prelude, result, value))),
            ("cast", [value]) => Some(dialect.cast(data.scalar(), result.scalar(), value)),
            ("bitcast", [value]) => Some(dialect.bitcast(prelude, held, result, value)),
            ("load", [pointer]) => Some(dialect.load(prelude, held, pointer)),
            ("store", [pointer, value]) => Some(dialect.store(prelude, held, pointer, value)),
            _ => dialect.hole(prelude, name, held, &arguments),
        })
    }

    /// An op on the last operands: as the dialect's intrinsic, or else as `plain`, or else by a function for each lane.
    fn lanewise(&mut self, site: Site, op: Op, dtype: DType, plain: &str) -> Result<String> {
        let inputs = &site.inputs[site.inputs.len().saturating_sub(op.lanewise_arity().unwrap_or(0))..];
        let texts: SmallVec<[Rc<str>; 3]> = inputs.iter().map(|&input| self.operand(site, input)).collect();
        let arguments: SmallVec<[&str; 3]> = texts.iter().map(|text| &**text).collect();
        let held = self.held_as(dtype);
        let spelled =
            (!dtype.is_bool()).then(|| self.dialect.intrinsic(&mut self.prelude, Intrinsic::Op(op), held, &arguments));
        match spelled.flatten() {
            Some(text) => Ok(text),
            None if matches!(dtype.scalar(), Scalar::F16 | Scalar::BF16) => {
                Err(unspelled(format_args!("{op} on {dtype}")))
            }
            None if !plain.is_empty() => self.fill(site, plain),
            None if dtype.is_vector() => {
                let lane = |lane| self.lanewise(Site { lane: Some(lane), ..site }, op, dtype.with_lanes(1), plain);
                (0..dtype.lanes()).map(lane).collect::<Result<_>>().map(|lanes| self.assemble(dtype, lanes))
            }
            None => {
                Ok(format!("{}({})", self.dialect.function(&mut self.prelude, op, dtype.scalar()), texts.join(", ")))
            }
        }
    }
}

fn unspelled(what: std::fmt::Arguments) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the target neither spells {what} nor says that it lacks it"))
}
