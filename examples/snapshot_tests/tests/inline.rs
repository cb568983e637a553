//! Snapshots that are taken in a test, and a check of the rules themselves.

use uopc::rewrite::{Prover, Verdict};
use uopc::testing::Setup;

#[test]
fn a_division_becomes_a_shift() -> uopc::Result<()> {
    let setup = Setup::new().with_rules(snapshot_tests::rules()?);
    uopc::snapshot!(setup.rewrite("var a: u16 \n cdiv(a, 4)"), @r"
    var a: u16
    a >> 2
    ");
    uopc::snapshot!("trace", setup.trace("var a: u16 \n cdiv(cdiv(a, 4), 2)"));
    Ok(())
}

#[test]
fn the_rules_hold() -> uopc::Result<()> {
    let rules = snapshot_tests::rules()?;
    assert_eq!(rules.lint()?, [""; 0]);
    for finding in Prover::new().prove(&rules, &mut ()) {
        assert!(matches!(finding.verdict(), Verdict::Proved | Verdict::Tested), "{finding}");
    }
    Ok(())
}
