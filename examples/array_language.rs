//! A tiny array language in the manner of APL, lowered through the loop-level builder.
//!
//! `cargo run --example array_language -- "+/ (i 4) .* 1 2 3"`
//!
//! A line is read from right to left, with no precedence:
//!
//! | | |
//! |---|---|
//! | `1 2.5 3` | a vector; one number alone is a scalar |
//! | `i 5` | 0 1 2 3 4 |
//! | `a + b` | also `-`, `*`, `%` (divide), `^` (the greater), `<` and `=`; the shorter shape must start the longer |
//! | `a .* b` | the table of a verb, for every pair of elements |
//! | `+/ a` | folds the last axis, with `+`, `*` or `^` |
//! | `t a`, `r a` | reverses the order of the axes; reverses the last axis |

use std::error::Error;

use uopc::Device;
use uopc::frontend::{Builder, Value};
use uopc::uop::DType;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Element<'b> = dyn Fn(&[Value<'b>]) -> Value<'b> + 'b;

/// An array is never stored: it is a shape, and a way to get the element at some indices.
struct Array<'b> {
    shape: Vec<u64>,
    at: Box<Element<'b>>,
}

impl<'b> Array<'b> {
    fn new(shape: Vec<u64>, at: impl Fn(&[Value<'b>]) -> Value<'b> + 'b) -> Self {
        Self { shape, at: Box::new(at) }
    }
}

struct Compiler<'b> {
    builder: &'b Builder,
    words: std::iter::Peekable<std::str::SplitWhitespace<'b>>,
    /// The contents of the input buffers, which are named by their positions.
    literals: Vec<Vec<f64>>,
}

impl<'b> Compiler<'b> {
    fn expression(&mut self) -> Result<Array<'b>> {
        if let Some(verb) = self.words.next_if(|word| matches!(*word, "+/" | "*/" | "^/" | "t" | "r")) {
            return monad(self.builder, verb, self.expression()?);
        }
        let left = self.noun()?;
        match self.words.next_if(|&word| word != ")") {
            Some(verb) => dyad(verb, left, self.expression()?),
            None => Ok(left),
        }
    }

    fn noun(&mut self) -> Result<Array<'b>> {
        if self.words.next_if_eq(&"(").is_some() {
            let inner = self.expression()?;
            return self.words.next_if_eq(&")").map(|_| inner).ok_or("a `)` is missing".into());
        }
        if self.words.next_if_eq(&"i").is_some() {
            let count = self.words.next().and_then(|word| word.parse().ok()).ok_or("`i` needs a count")?;
            return Ok(Array::new(vec![count], |indices| indices[0].cast(DType::F64)));
        }
        let next_number = || self.words.next_if(|word| word.parse::<f64>().is_ok())?.parse().ok();
        let numbers: Vec<f64> = std::iter::from_fn(next_number).collect();
        let shape = match numbers.len() {
            0 => return Err(format!("expected a value, found {:?}", self.words.peek().unwrap_or(&"")).into()),
            1 => Vec::new(),
            length => vec![length as u64],
        };
        let buffer = self.builder.input(&self.literals.len().to_string(), DType::F64, &shape);
        self.literals.push(numbers);
        Ok(Array::new(shape, move |indices| buffer.at(indices)))
    }
}

fn monad<'b>(builder: &'b Builder, verb: &'b str, Array { shape, at }: Array<'b>) -> Result<Array<'b>> {
    let (&length, outer) = shape.split_last().ok_or_else(|| format!("`{verb}` needs an axis"))?;
    let last = outer.len();
    Ok(match verb {
        "t" => Array::new(shape.iter().rev().copied().collect(), move |indices| {
            at(&indices.iter().rev().copied().collect::<Vec<_>>())
        }),
        "r" => Array::new(shape, move |indices| at(&[&indices[..last], &[length as i64 - 1 - indices[last]]].concat())),
        _ => Array::new(outer.to_vec(), move |indices| {
            let along = builder.range(length);
            let term = at(&[indices, &[along]].concat());
            match verb {
                "+/" => term.sum([along]),
                "*/" => term.product([along]),
                _ => term.max([along]),
            }
        }),
    })
}

fn dyad<'b>(verb: &str, left: Array<'b>, right: Array<'b>) -> Result<Array<'b>> {
    let apply: fn(Value<'b>, Value<'b>) -> Value<'b> = match verb.strip_prefix('.').unwrap_or(verb) {
        "+" => |a, b| a + b,
        "-" => |a, b| a - b,
        "*" => |a, b| a * b,
        "%" => |a, b| a / b,
        "^" => |a, b| a.maximum(b),
        "<" => |a, b| a.lt(b).cast(DType::F64),
        "=" => |a, b| a.eq(b).cast(DType::F64),
        _ => return Err(format!("unknown verb {verb:?}").into()),
    };
    let (left_rank, right_rank) = (left.shape.len(), right.shape.len());
    let (shape, right_start) = match (left.shape, right.shape) {
        (first, second) if verb.starts_with('.') => ([first, second].concat(), left_rank),
        (long, short) | (short, long) if long.starts_with(&short) => (long, 0),
        (first, second) => return Err(format!("`{verb}`: shapes {first:?} and {second:?} do not agree").into()),
    };
    Ok(Array::new(shape, move |indices| {
        apply((left.at)(&indices[..left_rank]), (right.at)(&indices[right_start..][..right_rank]))
    }))
}

/// Compiles a line to one kernel, and runs it. Gives the shape and the elements.
fn evaluate(line: &str) -> Result<(Vec<u64>, Vec<f64>)> {
    let (builder, line) = (Builder::new("line"), line.replace('(', " ( ").replace(')', " ) "));
    let mut compiler = Compiler { builder: &builder, words: line.split_whitespace().peekable(), literals: Vec::new() };
    let Array { shape, at } = compiler.expression()?;
    if compiler.words.next().is_some() {
        return Err("a `)` has no `(`".into());
    }
    let indices: Vec<Value<'_>> = shape.iter().map(|&side| builder.range(side)).collect();
    builder.output("result", DType::F64, &shape).store(&indices[..], at(&indices));

    let mut instance = Device::open("cpu")?.compile(&builder.finish()?)?.instantiate()?;
    for (position, numbers) in compiler.literals.iter().enumerate() {
        instance.write(&position.to_string(), numbers)?;
    }
    instance.run()?;
    Ok((shape, instance.read("result")?))
}

fn main() -> Result<()> {
    let mut lines: Vec<String> = std::env::args().skip(1).collect();
    if lines.is_empty() {
        lines = ["+/ i 101", "(1 + i 4) .* 1 + i 6", "+/ (i 5) .< 3 1 4"].map(String::from).into();
    }
    for line in lines {
        let (shape, elements) = evaluate(&line)?;
        println!("    {line}");
        for row in elements.chunks(shape.last().map_or(1, |&length| length.max(1) as usize)) {
            println!("{}", row.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
        }
    }
    Ok(())
}

#[test]
fn lines_give_their_values() {
    assert_eq!(evaluate("+/ i 101").unwrap(), (vec![], vec![5050.0]));
    assert_eq!(evaluate("2 * 3 + 1 2").unwrap(), (vec![2], vec![8.0, 10.0]));
    assert_eq!(evaluate("r t 1 2 .- 10 20 30").unwrap(), (vec![3, 2], vec![-8.0, -9.0, -18.0, -19.0, -28.0, -29.0]));
    assert_eq!(evaluate("^/ */ (1 2 .+ 0 1) % 1 2").unwrap(), (vec![], vec![2.0]));
    assert_eq!(evaluate("1 2 + 1 2 3").unwrap_err().to_string(), "`+`: shapes [2] and [3] do not agree");
}
