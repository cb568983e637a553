//! Writes the header, if the `header` feature is on.

fn main() {
    println!("cargo::rerun-if-changed=src");
    #[cfg(feature = "header")]
    {
        println!("cargo::rerun-if-changed=cbindgen.toml");
        let config = cbindgen::Config::from_file("cbindgen.toml").expect("cbindgen.toml is valid");
        let header = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate();
        header.expect("the API can be written in C").write_to_file("include/uopc.h");
    }
}
