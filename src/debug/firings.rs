//! Checks the rules that the solver cannot take, by firing them in the lowering of sample programs.

use hashbrown::HashMap;

use crate::conform::kernel_programs;
use crate::error::{ErrorKind, Result};
use crate::lower::{Options, Stage, Target, lower_observed};
use crate::rewrite::{Checker, Finding, Observer, Rule};
use crate::uop::{Graph, Id, Program};

/// For each rule, this many firings in one program are looked at.
const MOST_FIRINGS: usize = 8;

/// The firings of one rule.
#[derive(Default)]
struct Record {
    checker: Checker,
    room: usize,
    fault: Option<String>,
}

/// By the name and place of their rule.
struct Records(HashMap<String, Record>);

impl Observer for Records {
    fn fired(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Result<()> {
        if let Some(record) =
            self.0.get_mut(&rule.to_string()).filter(|record| record.room > 0 && record.fault.is_none())
        {
            let shown = |fault: &str| {
                let [old, new] = [before, after].map(|id| graph.brief(id).to_string());
                format!("# `{old}` becomes `{new}`\n# {}\n{}", fault.replace('\n', " "), graph.display(before))
            };
            record.room -= 1;
            record.fault = record.checker.fault(rule, graph, before, after).as_deref().map(shown);
        }
        Ok(())
    }
}

/// A product of two matrices, which the conformance suite has none of that is large enough for a matrix unit.
fn product(factor: &str, sum: &str, [rows, columns, depth]: [u32; 3], right: &str) -> String {
    let (a, b, c) = (rows * depth, depth * columns, rows * columns);
    format!(
        "input a: {factor}[{a}]; input b: {factor}[{b}]; output c: {sum}[{c}]
         kernel product(c: {sum}[{c}], a: {factor}[{a}], b: {factor}[{b}]) {{
           for i in {rows}, j in {columns} {{
             k = range({depth}); along = j * {depth} + k; across = k * {columns} + j
             c[i * {columns} + j] = reduce<add>(cast<{sum}>(a[i * {depth} + k]) * cast<{sum}>(b[{right}]), k)
           }}
         }}
         product(c, a, b)"
    )
}

/// Words that are put together from bytes, as the fields of quantised blocks are.
const FIELDS: &str = "input b: u8[64]; output y: f32[8]
    kernel fields(y: f32[8], b: u8[64]) {
      for i in range<serial>(8) {
        at = i * 8; half = bitcast<f16>(cast<u16>(b[at]) | cast<u16>(b[at + 1]) << 8)
        word = cast<u32>(b[at + 2]) | cast<u32>(b[at + 3]) << 8 | cast<u32>(b[at + 4]) << 16 | cast<u32>(b[at + 5]) << 24
        y[i] = cast<f32>(half) * cast<f32>(word)
      }
    }
    fields(y, b)";

fn lower_samples(target: &Target, records: &mut Records) -> Result<()> {
    let kinds = [
        ("f16", "f32", "across"),
        ("f16", "f32", "along"),
        ("f32", "f32", "along"),
        ("i8", "i32", "along"),
        ("f8e4m3", "f32", "along"),
    ];
    let sizes = [[2048, 2048, 512], [1024, 1024, 256], [200, 136, 72]];
    let products =
        sizes.into_iter().flat_map(|size| kinds.map(|(factor, sum, right)| product(factor, sum, size, right)));
    for text in kernel_programs(target.vector_bytes()).chain(products).chain([FIELDS.into()]) {
        records.0.values_mut().for_each(|record| record.room = MOST_FIRINGS);
        let (program, options) = (Program::parse("sample", &text)?, Options::default().with_tf32(true));
        match lower_observed(&program, target, &options, Stage::Source, records) {
            Err(error) if !matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Limit) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Adds to each finding what the firings of its rule show, on those of the targets that have it.
pub(crate) fn check_firings(findings: &mut [Finding<'_>], targets: &[Target]) -> Result<()> {
    let mut records = Records(findings.iter().map(|finding| (finding.rule().to_string(), Record::default())).collect());
    for target in targets {
        let own =
            target.rules().map(|(_, rules)| rules.clone()).fold(target.renderer().rules(), |all, more| all + more);
        if own.rules().any(|rule| records.0.contains_key(&rule.to_string())) {
            lower_samples(target, &mut records)?;
        }
    }
    for finding in findings {
        let Record { checker, fault, .. } = &records.0[&finding.rule().to_string()];
        finding.add_firings(checker, fault.as_deref());
    }
    Ok(())
}
