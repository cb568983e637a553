//! What stands between the angle brackets of `op<dtype, argument>(sources)`, read and written.

use std::fmt::Write;
use std::sync::Arc;

use super::lexer::{Lexer, Token};
use super::source::{Parsed, Span};
use crate::uop::{Access, Arg, AxisKind, BufferDecl, Code, DType, Op, Role, VarDecl, limits};

/// The dtype and argument that the text states for a node.
#[derive(Clone, Debug, Default)]
pub(crate) struct Head {
    pub dtype: Option<DType>,
    /// A name whose dtype the node takes.
    pub like: Option<Span>,
    pub arg: Option<Arg>,
    /// The argument is an axis or a local whose number the reader chooses.
    pub unnumbered: bool,
}

impl Lexer<'_> {
    pub(super) fn head(&mut self) -> Parsed<Head> {
        let mut head = Head::default();
        self.list(["<", ">"], |lexer| {
            let (span, stated) = (lexer.span, (head.dtype.is_some() || head.like.is_some(), head.arg.is_some()));
            let twice = match lexer.argument(&mut head.unnumbered)? {
                Some(arg) => {
                    head.arg = Some(arg);
                    stated.1
                }
                None => {
                    head.dtype = lexer.word("a dtype or an argument")?.parse().ok();
                    head.like = head.dtype.is_none().then_some(span);
                    stated.0
                }
            };
            if twice { Err(span.fault("a node has one dtype and one argument")) } else { Ok(()) }
        })?;
        Ok(head)
    }

    fn argument(&mut self, unnumbered: &mut bool) -> Parsed<Option<Arg>> {
        if self.token == Token::String {
            return Ok(Some(Arg::Name(self.string()?.into())));
        }
        if let Some(kind) = AxisKind::from_name(self.text) {
            *unnumbered = true;
            return self.advance().map(|_| Some(Arg::Axis { id: 0, kind }));
        }
        let tag = self.text;
        if matches!(self.peek()?.text, ">" | ",") {
            return Op::from_name(tag).map(|op| self.advance().map(|_| Arg::Fold(op))).transpose();
        }
        let span = self.advance()?;
        Ok(Some(match tag {
            "bits" => Arg::Bits(self.integer("64 bits")?),
            "var" => Arg::Var(Arc::new(VarDecl::new(self.string()?, self.var_range()?))),
            "axis" => {
                let id = self.integer("an axis number")?;
                let named = self.token == Token::Word;
                let kind = if named { self.word_of("a kind of axis", AxisKind::from_name)? } else { AxisKind::Loop };
                Arg::Axis { id, kind }
            }
            "slot" => {
                let slot = self.integer("a slot")?;
                self.expect("size")?;
                Arg::Memory { slot, size: self.integer("a size")? }
            }
            "size" => {
                *unnumbered = true;
                Arg::Memory { slot: 0, size: self.integer("a size")? }
            }
            "offset" => {
                let offset = self.integer("an offset")?;
                self.expect("size")?;
                Arg::Span { offset, size: self.integer("a size")? }
            }
            "lanes" => self.lanes()?,
            "entry" => Arg::Code(Arc::new(self.code()?)),
            _ => {
                let role = Role::from_name(tag).ok_or_else(|| span.fault(format!("unknown argument `{tag:.40}`")))?;
                let name = self.string()?;
                Arg::Buffer(Arc::new(self.buffer_decl(name, role)?))
            }
        }))
    }

    /// Lanes and runs of lanes: `0..4 7 5`.
    pub(super) fn lanes(&mut self) -> Parsed<Arg> {
        let mut lanes: Vec<u16> = Vec::new();
        while self.token == Token::Number {
            let first: u16 = self.integer("a lane")?;
            match self.eat("..")? {
                true => lanes.extend(first..self.integer("a lane")?),
                false => lanes.push(first),
            }
            if lanes.len() > limits::LANES.into() {
                return Err(self.previous.limit(format!("a vector has at most {} lanes", limits::LANES)));
            }
        }
        Ok(Arg::Lanes(lanes.into()))
    }

    fn code(&mut self) -> Parsed<Code> {
        let (name, mut params) = (self.string()?, Vec::new());
        self.list(["[", "]"], |lexer| {
            params.push(lexer.word_of("read, write or readwrite", Access::from_name)?);
            Ok(())
        })?;
        let operations = if self.eat("operations")? { self.integer("a count")? } else { 0 };
        Ok(Code { name, params, operations, source: self.strings()? })
    }

    /// `in MIN..=MAX` or `in MIN..END`, if that comes next.
    pub(super) fn var_range(&mut self) -> Parsed<Option<(i64, i64)>> {
        if !self.eat("in")? {
            return Ok(None);
        }
        let min = self.integer("a bound")?;
        let exclusive = self.eat("..")?;
        if !exclusive {
            self.expect("..=")?;
        }
        Ok(Some((min, self.integer::<i64>("a bound")?.saturating_sub(exclusive.into()))))
    }

    pub(super) fn shape(&mut self) -> Parsed<Vec<u64>> {
        let mut shape = Vec::new();
        self.list(["[", "]"], |lexer| lexer.integer("a size").map(|side| shape.push(side)))?;
        Ok(shape)
    }

    /// `[SHAPE]`, and `on "DEVICE"` if that follows.
    pub(super) fn buffer_decl(&mut self, name: String, role: Role) -> Parsed<BufferDecl> {
        let shape = self.shape()?;
        let device = if !self.starts_line && self.eat("on")? { Some(self.string()?) } else { None };
        Ok(BufferDecl { name, role, shape, device })
    }
}

pub(super) fn show_var_range(var: &VarDecl) -> String {
    var.range.map(|(min, max)| format!(" in {min}..={max}")).unwrap_or_default()
}

pub(super) fn show_placement(buffer: &BufferDecl) -> String {
    format!("{:?}{}", buffer.shape, buffer.device.as_ref().map(|device| format!(" on {device:?}")).unwrap_or_default())
}

/// The argument as [`Lexer::head`] reads it. A declared op is called by its name, and so shows none.
pub(super) fn show(arg: &Arg, unnumbered: bool) -> Option<String> {
    Some(match arg {
        Arg::None | Arg::Custom(_) => return None,
        Arg::Axis { kind: AxisKind::Loop, .. } if unnumbered => return None,
        Arg::Axis { kind, .. } if unnumbered => kind.name().into(),
        Arg::Memory { size, .. } if unnumbered => format!("size {size}"),
        Arg::Bits(bits @ ..=0xffff) => format!("bits {bits}"),
        Arg::Bits(bits) => format!("bits {bits:#x}"),
        Arg::Var(var) => format!("var {:?}{}", var.name, show_var_range(var)),
        Arg::Axis { id, kind: AxisKind::Loop } => format!("axis {id}"),
        Arg::Axis { id, kind } => format!("axis {id} {}", kind.name()),
        Arg::Memory { slot, size } => format!("slot {slot} size {size}"),
        Arg::Span { offset, size } => format!("offset {offset} size {size}"),
        Arg::Fold(op) => op.name().into(),
        Arg::Name(name) => format!("{name:?}"),
        Arg::Buffer(buffer) => format!("{} {:?} {}", buffer.role.name(), buffer.name, show_placement(buffer)),
        Arg::Lanes(lanes) => {
            lanes.chunk_by(|a, b| a.checked_add(1) == Some(*b)).fold("lanes".into(), |text: String, run| match run {
                [first, .., last] => format!("{text} {first}..{}", u32::from(*last) + 1),
                _ => format!("{text} {}", run[0]),
            })
        }
        Arg::Code(code) => {
            let params: Vec<&str> = code.params.iter().map(|access| access.name()).collect();
            let mut text = format!("entry {:?} [{}] operations {}", code.name, params.join(", "), code.operations);
            for line in code.source.split_inclusive('\n').chain(code.source.is_empty().then_some("")) {
                let _ = write!(text, "\n  {line:?}");
            }
            text
        }
    })
}
