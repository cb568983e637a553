//! The whole `uopc` command line, with a backend of this crate's own:
//!
//! ```sh
//! cargo run --example backend -- run examples/primes.uop --device toy
//! cargo run --example backend -- conform --device toy
//! ```

mod toy;

use uopc::Registry;

fn registry() -> Registry {
    let mut registry = Registry::new();
    registry.register(toy::Toy);
    registry
}

fn main() -> std::process::ExitCode {
    uopc::cli::main(registry())
}

#[test]
fn the_queue_and_bytes_conform() -> uopc::Result<()> {
    let device = registry().open("toy")?;
    for filter in ["queue/", "u8/"] {
        let report = uopc::conform::Suite::new().with_filter(filter).run(&device);
        assert!(report.conforms(), "{report}");
    }
    Ok(())
}

#[test]
fn an_average_uses_the_intrinsic() -> uopc::Result<()> {
    let text = "
        input x: u8[3]
        output y: u8[2]
        kernel smooth(y: u8[2], x: u8[3]) { for i in 2 { y[i] = cast<u8>((cast<i32>(x[i]) + cast<i32>(x[i + 1])) >> 1) } }
        smooth(y, x)";
    let source = uopc::testing::Setup::new().with_registry(registry()).with_device("toy").source(text)?;
    assert!(source.contains(" ^ "), "{source}");
    let mut instance = registry().open("toy")?.compile(&uopc::uop::Program::parse("smooth", text)?)?.instantiate()?;
    instance.write("x", &[255u8, 253, 0])?;
    instance.run()?;
    assert_eq!(instance.read::<u8>("y")?, [254, 126]);
    Ok(())
}
