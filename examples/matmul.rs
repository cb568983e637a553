//! Builds a matrix product from loops, compiles it once, and replays it.

use uopc::Device;
use uopc::frontend::Builder;
use uopc::uop::DType;

fn main() -> uopc::Result<()> {
    let builder = Builder::new("matmul");
    let a = builder.input("a", DType::F32, &[2, 3]);
    let b = builder.input("b", DType::F32, &[3, 2]);
    let c = builder.output("c", DType::F32, &[2, 2]);
    let [i, j, k] = builder.ranges([2, 2, 3]);
    c.store([i, j], (a.at([i, k]) * b.at([k, j])).sum([k]));

    let mut instance = Device::open("cpu")?.compile(&builder.finish()?)?.instantiate()?;
    instance.write("a", &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    instance.write("b", &[1.0f32, 0.0, 0.0, 1.0, 1.0, 1.0])?;
    instance.run()?;
    println!("{:?}", instance.read::<f32>("c")?);
    Ok(())
}
