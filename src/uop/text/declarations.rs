//! Reads the declaration of an op.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::file::{Reader, is_callable, is_reserved};
use super::lexer::{Lexer, Token};
use super::source::{Parsed, Source, Span};
use crate::error::{Result, ensure};
use crate::uop::declared::{Generic, Operand, Returns, Translation};
use crate::uop::{Access, DType, Graph, Id, Meaning, OpDecl};

/// How deep the meaning of a declared op may rest on other declared ops.
const MEANING_NESTING: usize = 16;

/// The declared ops of a file by name, each with how deep its meaning nests.
pub(crate) type DeclaredOps = HashMap<String, (Arc<OpDecl>, usize)>;

/// Whether a word starts the declaration of an op.
pub(crate) fn declares_op(word: &str) -> bool {
    matches!(word, "op" | "instruction")
}

/// Reads an `op` or an `instruction`.
pub(crate) fn parse_op_decl(lexer: &mut Lexer, ops: &mut DeclaredOps) -> Parsed<Arc<OpDecl>> {
    let is_op = lexer.word("`op`")? == "op";
    let (word, name) = lexer.declared_name()?;
    let alias = lexer.source.slice(word);
    if !is_callable(alias) || ops.contains_key(alias) {
        return Err(word.fault(format!("`{alias}` already names an op or a dtype")));
    }
    let is_fixed = is_op && !has_effects(lexer.clone())?;
    let (decl, nesting) = if is_fixed { fixed(lexer, ops, word, name)? } else { generic(lexer, ops, name, is_op)? };
    if nesting > MEANING_NESTING {
        return Err(word.limit(format!("meanings nest past the limit of {MEANING_NESTING}")));
    }
    let decl = Arc::new(decl);
    ops.insert(alias.into(), (decl.clone(), nesting));
    Ok(decl)
}

/// Whether the signature that starts here takes memory or has no result.
fn has_effects(mut lexer: Lexer) -> Parsed<bool> {
    while lexer.text != ")" && lexer.token != Token::End {
        if !lexer.eat(":")? {
            lexer.advance()?;
        } else if lexer.text == "memory" || Access::from_name(lexer.text).is_some() {
            return Ok(true);
        }
    }
    Ok(lexer.eat(")")?
        && (!lexer.eat("->")? || lexer.text == "void")
        && DType::from_name(lexer.text).is_none_or(|dtype| dtype == DType::VOID))
}

/// Reads a keyword, if such a token follows it. Otherwise it is a name that starts the next line.
fn keyword(lexer: &mut Lexer, word: &str, next: Token) -> Parsed<bool> {
    Ok(lexer.text == word && lexer.peek()?.token == next && lexer.eat(word)?)
}

/// Reads `"SPELLING" include "HEADER" ...`.
fn spelling(lexer: &mut Lexer) -> Parsed<(String, Vec<String>)> {
    let (text, mut includes) = (lexer.strings()?, Vec::new());
    while keyword(lexer, "include", Token::String)? {
        let header = lexer.string()?;
        if header.is_empty() || header.contains(|letter: char| letter.is_control() || "<>\"".contains(letter)) {
            return Err(lexer.previous.fault("a header is named as in `include \"immintrin.h\"`"));
        }
        includes.push(header);
    }
    Ok((text, includes))
}

/// Reads an op's spelling, and then `on LANGUAGE, ... "SPELLING"` for any languages. Each is optional.
fn spelled(lexer: &mut Lexer, mut decl: OpDecl) -> Parsed<OpDecl> {
    if lexer.token == Token::String {
        (decl.spelling, decl.includes) = spelling(lexer)?;
    }
    while keyword(lexer, "on", Token::Word)? {
        let mut languages = Vec::new();
        while languages.is_empty() || lexer.eat(",")? {
            let language = lexer.word("a target's name")?;
            if languages.contains(&language) || decl.translations.iter().any(|known| known.language == language) {
                return Err(lexer.previous.fault(format!("the op has a spelling on `{language}` already")));
            }
            languages.push(language);
        }
        let (spelling, includes) = spelling(lexer)?;
        decl.translations.extend(languages.into_iter().map(|language| Translation {
            language: language.into(),
            spelling: spelling.clone(),
            includes: includes.clone(),
        }));
    }
    Ok(decl)
}

/// The spellings of an op, as they are declared.
pub(super) fn show_spellings(decl: &OpDecl) -> String {
    let shown = |spelling: &str, includes: &[String]| {
        includes.iter().fold(format!("{spelling:?}"), |text, header| format!("{text} include {header:?}"))
    };
    decl.translations.iter().fold(shown(&decl.spelling, &decl.includes), |text, own| {
        format!("{text} on {} {}", own.language, shown(&own.spelling, &own.includes))
    })
}

/// Reads `(OPERAND: DTYPE, ...) -> DTYPE "SPELLING" { MEANING }`, of which the last two parts are optional.
fn fixed(lexer: &mut Lexer, ops: &mut DeclaredOps, word: Span, name: String) -> Parsed<(OpDecl, usize)> {
    let (mut graph, mut operands) = (Graph::new(), Vec::new());
    let mut reader = Reader::new(lexer, &mut graph, ops);
    reader.list(|reader| reader.variable().map(|operand| operands.push(operand)))?;
    reader.lexer.expect("->")?;
    let result = reader.lexer.dtype()?;
    let mut decl = spelled(reader.lexer, OpDecl::new(name, Vec::new(), result, ""))?;
    let value = if reader.lexer.text == "{" { Some(reader.block(Some(result), &[])?) } else { None };
    let nesting = reader.meaning_nesting() + 1;
    if let Some(found) = value.map(|value| graph.dtype(value)).filter(|&found| found != result) {
        return Err(word.fault(format!("the meaning of `{}` is {found}, not {result}", lexer.source.slice(word))));
    }
    decl.operands = operands.iter().map(|&operand| graph.dtype(operand)).collect();
    decl.meaning = value.map(|value| Meaning::new(graph, operands, value));
    Ok((decl, nesting))
}

fn operand(lexer: &mut Lexer, earlier: &[String]) -> Parsed<Operand> {
    if !lexer.eat(":")? {
        return Ok(Operand::Value);
    }
    lexer.word_of("a dtype, an earlier operand, memory, read, write, readwrite or statement", |word| match word {
        "memory" => Some(Operand::Memory(None)),
        "statement" => earlier.is_empty().then_some(Operand::Statement),
        _ => (Access::from_name(word).map(|access| Operand::Memory(Some(access))))
            .or_else(|| DType::from_name(word).map(Operand::Of))
            .or_else(|| earlier.iter().position(|name| name == word).map(Operand::Like)),
    })
}

/// Fails if an element of the operand that is named here is used in a way that its declaration rules out.
fn check_access(mut lexer: Lexer, access: Access) -> Parsed<()> {
    let (name, span) = (lexer.text, lexer.span);
    lexer.advance()?;
    let mut depth = i32::from(lexer.eat("[")?);
    let is_element = depth > 0;
    while depth > 0 && lexer.token != Token::End {
        depth += i32::from(lexer.text == "[") - i32::from(lexer.text == "]");
        lexer.advance()?;
    }
    let (ruled_out, deed) = if lexer.text == "=" { (Access::Read, "writes") } else { (Access::Write, "reads") };
    if is_element && access == ruled_out {
        return Err(span.fault(format!("the meaning {deed} `{name}`, so declare it `readwrite`")));
    }
    Ok(())
}

/// Reads `(OPERAND: KIND, ...) -> RESULT "SPELLING" { MEANING }`. The meaning is built anew over each use.
fn generic(lexer: &mut Lexer, ops: &DeclaredOps, name: String, is_op: bool) -> Parsed<(OpDecl, usize)> {
    let (start, mut names, mut operands, mut has_rest) = (lexer.span, Vec::new(), Vec::new(), false);
    let mut elements = Vec::new();
    lexer.list(["(", ")"], |lexer| {
        let name = lexer.word("an operand")?;
        if has_rest || is_reserved(name) || names.iter().any(|earlier| earlier == name) {
            return Err(lexer.previous.fault(format!("`{name}` cannot name an operand here")));
        }
        has_rest = lexer.eat("...")?;
        if !has_rest {
            let operand = operand(lexer, &names)?;
            let is_typed = matches!(operand, Operand::Memory(_)) && lexer.token == Token::Word;
            elements.push(is_typed.then(|| lexer.dtype()).transpose()?);
            operands.push(operand);
        }
        names.push(name.to_owned());
        Ok(())
    })?;
    let mut returns = Returns::Nothing;
    if lexer.eat("->")? && !lexer.eat("void")? {
        let word = lexer.word("a dtype or a name")?;
        if has_rest || operands.first() == Some(&Operand::Statement) {
            return Err(lexer.previous.fault("an op with a statement or `...` among its operands has no result"));
        }
        let like = names.iter().position(|name| name == word).map(Returns::Like);
        returns = DType::from_name(word).map(Returns::Of).or(like).unwrap_or(Returns::Stated);
        names.extend((returns == Returns::Stated).then(|| word.to_owned()));
    }
    let decl = spelled(lexer, OpDecl::new(name, Vec::new(), DType::VOID, ""))?;
    let has_meaning = !is_op || lexer.text == "{";
    let meaning = if has_meaning { lexer.expect("{")?.start } else { lexer.previous.end };
    let (mut calls, mut nesting, mut depth) = (Vec::new(), 0, i32::from(has_meaning));
    while depth > 0 {
        if let Some(&Operand::Memory(Some(access))) =
            names.iter().position(|own| own == lexer.text).and_then(|at| operands.get(at))
        {
            check_access(lexer.clone(), access)?;
        }
        match (lexer.token, lexer.text) {
            (Token::End, _) => return Err(lexer.expected("`}`")),
            (Token::Symbol, brace @ ("{" | "}")) => depth += if brace == "{" { 1 } else { -1 },
            (Token::Word, word) if calls.iter().all(|(known, _)| known != word) => {
                if let Some((decl, own)) = ops.get(word).filter(|_| names.iter().all(|name| name != word)) {
                    calls.push((word.to_owned(), decl.clone()));
                    nesting = nesting.max(*own);
                }
            }
            _ => {}
        }
        lexer.advance()?;
    }
    let (text, meaning_at) = (lexer.source.slice(start.to(lexer.previous)).into(), (meaning - start.start) as usize);
    let generic = Generic { is_op, operands, elements, has_rest, returns, names, text, meaning_at, calls };
    Ok((OpDecl { generic: Some(generic), ..decl }, nesting + 1))
}

/// The names that a text calls without declaring them. It ends at the first fault, which its reader reports.
pub(crate) fn undeclared_calls(text: &str) -> HashSet<&str> {
    let first = Source::new("", text).ok().and_then(|source| Lexer::new(source).ok());
    let (mut called, mut declared, mut last) = (HashSet::new(), HashSet::new(), ["", ""]);
    for lexer in std::iter::successors(first, |lexer| lexer.peek().ok().filter(|next| next.token != Token::End)) {
        if matches!(lexer.text, "(" | "<") {
            if declares_op(last[0]) { &mut declared } else { &mut called }.insert(last[1]);
        }
        last = [last[1], lexer.text];
    }
    &called - &declared
}

/// The meaning of a generic op, over the sources of one of its nodes.
pub(crate) fn read_meaning(graph: &mut Graph, id: Id, generic: &Generic) -> Result<Id> {
    let (dtype, mut sources) = (graph.dtype(id), graph.sources(id).to_vec());
    let rest = sources.split_off(generic.operands.len());
    sources.extend((generic.returns == Returns::Stated).then(|| graph.constant(dtype, 0)));
    let source = Source { name: "its meaning", text: &generic.text[generic.meaning_at..] };
    let mut ops = generic.calls.iter().map(|(word, decl)| (word.clone(), (decl.clone(), 0))).collect();
    let mut read = || {
        let mut lexer = Lexer::new(source)?;
        let named = generic.names.iter().map(String::as_str).zip(sources.iter().copied());
        Reader::new(&mut lexer, graph, &mut ops).over(named, &rest).block(Some(dtype), &[])
    };
    let meaning = read().map_err(|fault| source.error(fault))?;
    ensure!(graph.dtype(meaning) == dtype, Invalid, "it is {}, not {dtype}", graph.dtype(meaning));
    Ok(meaning)
}

/// A generic op's declaration after its name, where the ops that it calls have these words.
pub(super) fn show_generic(generic: &Generic, word_of: impl Fn(&Arc<OpDecl>) -> String) -> String {
    let (mut text, mut copied) = (String::new(), 0);
    let mut lexer = Lexer::new(Source { name: "", text: &generic.text }).ok();
    while let Some(at) = lexer.filter(|lexer| lexer.token != Token::End) {
        let called =
            generic.calls.iter().find(|(word, _)| word == at.text && at.span.start as usize > generic.meaning_at);
        if let Some((_, decl)) = called {
            text.extend([&generic.text[copied..at.span.start as usize], &word_of(decl)]);
            copied = at.span.end as usize;
        }
        lexer = at.peek().ok();
    }
    text + &generic.text[copied..]
}
