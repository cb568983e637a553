//! The grammar of expressions, which programs, patterns, guards and results share.

use smallvec::SmallVec;

pub(crate) use super::args::Head;
use super::lexer::{Lexer, Token};
use super::literal::Literal;
use super::source::{Parsed, Span};
use crate::uop::{DType, Op, limits};

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Literal(Literal),
    Name,
    /// `name...`, or `...` alone.
    Spread,
    /// `op<head>(sources)`.
    Op(Op, Option<Box<Head>>),
    /// An op written as an operator, or `buffer[index]`.
    Operator(Op),
    /// `dtype(value)`.
    Typed(DType),
    /// A call of anything but an op: a kernel, a declared op or a function.
    Call,
    /// `name<dtype>(sources)`, over the call of a declared op.
    Stated(Box<Head>),
    /// `name @ pattern`.
    Bind,
    /// `name: class|class`, in a guard.
    Is,
    /// `a <= b`, in a guard.
    AtMost,
    /// `a && b`, in a guard.
    Both,
    /// `a || b`, in a guard or a pattern.
    Either,
    /// Put in by the rule compiler: its scope knows what the number means.
    Resolved(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct Expr {
    pub kind: Kind,
    /// Its name or operator.
    pub span: Span,
    /// All of its text.
    pub whole: Span,
    pub children: SmallVec<[u32; 4]>,
}

/// An expression, each part after its children, so that it can be built without recursion.
pub(crate) type Tree = Vec<Expr>;

pub(super) const COMPARISON: u8 = 3;
pub(super) const SHIFT: u8 = 7;
pub(super) const PREFIX: u8 = 10;
pub(super) const ATOM: u8 = 11;

/// Binary operators, with the precedence that they have in Rust.
pub(super) const OPERATORS: &[(&str, Op, u8)] = &[
    ("+", Op::Add, 8),
    ("*", Op::Mul, 9),
    ("-", Op::Sub, 8),
    ("/", Op::Div, 9),
    ("//", Op::FloorDiv, 9),
    ("%", Op::FloorMod, 9),
    ("<<", Op::Shl, SHIFT),
    (">>", Op::Shr, SHIFT),
    ("&", Op::And, 6),
    ("^", Op::Xor, 5),
    ("|", Op::Or, 4),
    ("<", Op::Lt, COMPARISON),
    ("==", Op::Eq, COMPARISON),
    ("!=", Op::Ne, COMPARISON),
];

/// Reads an expression into an empty tree, whose last part is then the root.
pub(crate) fn parse(lexer: &mut Lexer, tree: &mut Tree, in_guard: bool) -> Parsed<()> {
    tree.clear();
    Parser { lexer, tree, in_guard, brackets: 0 }.expression().map(drop)
}

/// A left operand and its start, then its operator's span and what [`Parser::operator`] says of it.
type Waiting = (u32, Span, Span, (Kind, u8, bool));

struct Parser<'p, 'a> {
    lexer: &'p mut Lexer<'a>,
    tree: &'p mut Tree,
    in_guard: bool,
    brackets: usize,
}

impl Parser<'_, '_> {
    fn push(&mut self, kind: Kind, span: Span, start: Span, children: &[u32]) -> u32 {
        self.tree.push(Expr { kind, span, whole: start.to(self.lexer.previous), children: children.into() });
        self.tree.len() as u32 - 1
    }

    /// Checks that the expression has room for the parts that are waiting.
    fn limit_parts(&self, waiting: usize) -> Parsed<()> {
        if self.tree.len() + waiting < limits::EXPRESSION_PARTS {
            return Ok(());
        }
        let limit = limits::EXPRESSION_PARTS;
        Err(self
            .lexer
            .span
            .limit(format!("the expression has more than {limit} parts; name some on lines of their own")))
    }

    /// Whether the token comes next and goes on with the expression: outside brackets, a new line starts a new one.
    fn continues_with(&self, text: &str) -> bool {
        self.lexer.text == text && (self.brackets > 0 || !self.lexer.starts_line)
    }

    /// The binary operator that comes next, its precedence, and whether its operands are swapped.
    fn operator(&self) -> Option<(Kind, u8, bool)> {
        match self.lexer.text {
            _ if self.lexer.token != Token::Symbol => None,
            ")" | "]" | "," | "=" => None,
            "-" if !self.continues_with("-") => None,
            "||" => Some((Kind::Either, 1, false)),
            "&&" => Some((Kind::Both, 2, false)),
            ">" => Some((Kind::Operator(Op::Lt), COMPARISON, true)),
            text @ ("<=" | ">=") => Some((Kind::AtMost, COMPARISON, text == ">=")),
            text => OPERATORS.iter().find(|entry| entry.0 == text).map(|&(_, op, at)| (Kind::Operator(op), at, false)),
        }
    }

    fn expression(&mut self) -> Parsed<u32> {
        let mut waiting: SmallVec<[Waiting; 2]> = SmallVec::new();
        loop {
            let mut start = self.lexer.span;
            let mut right = self.prefixed()?;
            let next = self.operator();
            let precedence = next.as_ref().map_or(0, |operator| operator.1);
            while waiting.last().is_some_and(|(.., operator)| operator.1 >= precedence) {
                let Some((left, left_start, span, (kind, earlier, swapped))) = waiting.pop() else { break };
                if earlier == COMPARISON && precedence == COMPARISON {
                    return Err(self.lexer.span.fault("comparisons do not chain; use brackets"));
                }
                start = left_start;
                right = self.push(kind, span, start, &if swapped { [right, left] } else { [left, right] });
            }
            let Some(operator) = next else { return Ok(right) };
            waiting.push((right, start, self.lexer.advance()?, operator));
        }
    }

    fn prefixed(&mut self) -> Parsed<u32> {
        let mut prefixes: SmallVec<[Span; 2]> = SmallVec::new();
        while matches!(self.lexer.text, "-" | "!" | "~") || self.lexer.token == Token::Word && self.binds() {
            prefixes.push(self.lexer.advance()?);
            self.lexer.eat("@")?;
            self.limit_parts(prefixes.len())?;
        }
        self.limit_parts(0)?;
        let mut is_number = self.lexer.token == Token::Number || self.lexer.text == "inf";
        let mut value = self.indexed()?;
        for span in prefixes.into_iter().rev() {
            let operand = &mut self.tree[value as usize];
            match (self.lexer.source.slice(span), &mut operand.kind) {
                ("-", Kind::Literal(literal)) if is_number => {
                    *literal = match *literal {
                        Literal::Int(number) => Literal::Int(-number),
                        Literal::Float(number) => Literal::Float(-number),
                        other => other,
                    };
                    (operand.span.start, operand.whole.start) = (span.start, span.start);
                }
                ("-", _) => value = self.push(Kind::Operator(Op::Neg), span, span, &[value]),
                ("!", _) => {
                    let truth = self.push(Kind::Literal(Literal::Bool(true)), span, span, &[]);
                    value = self.push(Kind::Operator(Op::Ne), span, span, &[value, truth]);
                }
                ("~", _) => {
                    let ones = self.push(Kind::Literal(Literal::Int(-1)), span, span, &[]);
                    value = self.push(Kind::Operator(Op::Xor), span, span, &[value, ones]);
                }
                _ => value = self.push(Kind::Bind, span, span, &[value]),
            }
            is_number = false;
        }
        Ok(value)
    }

    fn binds(&self) -> bool {
        self.lexer.source.text[self.lexer.span.end as usize..].trim_start_matches([' ', '\t']).starts_with('@')
    }

    fn indexed(&mut self) -> Parsed<u32> {
        let start = self.lexer.span;
        let mut value = self.atom()?;
        while self.continues_with("[") {
            let span = self.lexer.span;
            self.open("[")?;
            let mut children = SmallVec::<[u32; 3]>::from_slice(&[value]);
            let kind = if self.lexer.token == Token::Number && self.lexer.peek()?.text == ".." {
                Kind::Op(Op::Pick, Some(Box::new(Head { arg: Some(self.lexer.lanes()?), ..Head::default() })))
            } else {
                children.push(self.expression()?);
                if self.lexer.eat("if")? {
                    children.push(self.expression()?);
                }
                Kind::Operator(Op::Load)
            };
            self.close("]")?;
            self.limit_parts(0)?;
            value = self.push(kind, span, start, &children);
        }
        Ok(value)
    }

    fn open(&mut self, bracket: &str) -> Parsed<()> {
        self.brackets += 1;
        self.lexer.open(bracket)
    }

    fn close(&mut self, bracket: &str) -> Parsed<()> {
        self.brackets -= 1;
        self.lexer.close(bracket)
    }

    fn atom(&mut self) -> Parsed<u32> {
        let (text, span) = (self.lexer.text, self.lexer.span);
        let kind = match self.lexer.token {
            Token::Number => Kind::Literal(Literal::from_number(text).ok_or_else(|| span.fault("this is no number"))?),
            Token::Word => match Literal::from_word(text) {
                Some(literal) => Kind::Literal(literal),
                None => return self.named(),
            },
            _ if text == "..." => Kind::Spread,
            _ if text == "(" => {
                self.open("(")?;
                let inner = self.expression()?;
                return self.close(")").map(|()| inner);
            }
            _ => return Err(self.lexer.expected("an expression")),
        };
        self.lexer.advance()?;
        Ok(self.push(kind, span, span, &[]))
    }

    fn named(&mut self) -> Parsed<u32> {
        let word = self.lexer.text;
        let span = self.lexer.advance()?;
        let (mut children, mut stated) = (SmallVec::<[u32; 4]>::new(), None);
        let kind = if self.lexer.text == "<"
            && self.lexer.is_attached()
            && let Some(op) = Op::from_name(word)
        {
            Kind::Op(op, Some(Box::new(self.head()?)))
        } else if self.states_dtype() {
            stated = Some(self.head()?);
            Kind::Call
        } else if self.continues_with("(") {
            let op = Op::from_name(word).map(|op| Kind::Op(op, None));
            op.unwrap_or_else(|| DType::from_name(word).map_or(Kind::Call, Kind::Typed))
        } else if self.in_guard && self.lexer.eat(":")? {
            while children.is_empty() || self.lexer.eat("|")? {
                self.lexer.word("a dtype or a class")?;
                children.push(self.push(Kind::Name, self.lexer.previous, self.lexer.previous, &[]));
            }
            return Ok(self.push(Kind::Is, span, span, &children));
        } else {
            let kind = if self.lexer.eat("...")? { Kind::Spread } else { Kind::Name };
            return Ok(self.push(kind, span, span, &[]));
        };
        self.open("(")?;
        while self.lexer.text != ")" {
            children.push(self.expression()?);
            if !self.lexer.eat(",")? {
                break;
            }
        }
        self.close(")")?;
        if matches!(kind, Kind::Typed(_)) && children.len() != 1 {
            return Err(span.fault(format!("`{word}(..)` takes one value")));
        }
        let call = self.push(kind, span, span, &children);
        Ok(stated.map_or(call, |head| self.push(Kind::Stated(Box::new(head)), span, span, &[call])))
    }

    /// Whether `<word>(` or `<word(word)>(` comes next, which no comparison can be.
    fn states_dtype(&self) -> bool {
        self.lexer.is_attached() && self.stated_dtype().is_some()
    }

    /// What stands between the angle brackets that come next, if it is a word inside any number of calls.
    fn stated_dtype(&self) -> Option<&str> {
        let rest = self.lexer.source.text[self.lexer.span.start as usize..].strip_prefix('<')?;
        let closing = rest.trim_start_matches(|letter: char| letter.is_ascii_alphanumeric() || "_(".contains(letter));
        let after = closing.trim_start_matches(')');
        let stated = &rest[..rest.len() - after.len()];
        (after.starts_with(">(") && stated.matches('(').count() == closing.len() - after.len()).then_some(stated)
    }

    /// A dtype that is derived from that of a name, as in `<wider(x)>`, stands where the name would.
    fn head(&mut self) -> Parsed<Head> {
        let Some(derived) = self.stated_dtype().filter(|stated| stated.contains('(')) else { return self.lexer.head() };
        let like = self.lexer.source.span_of(derived);
        while self.lexer.span.start <= like.end {
            self.lexer.advance()?;
        }
        Ok(Head { like: Some(like), ..Head::default() })
    }
}
