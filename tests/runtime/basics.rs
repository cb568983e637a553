use crate::support::{Trial, tests};
use uopc::Device;
use uopc::uop::Program;
pub fn trials() -> Vec<Trial> {
    tests![smoke]
}
fn smoke() {
    let program = Program::parse(
        "t",
        "
var n in 0..=8
input x: f32[8]
weight w: f32[8]
derived d: f32[8]
temp t: f32[8]
output y: f32[8]
kernel double(to: f32[8], from: f32[8]) { for i in 8 { to[i] = from[i] * 2 } }
kernel plus(to: f32[8], a: f32[8], b: f32[8]) { for i in n { to[i] = a[i] + b[i] } }
double(d, w)
double(t, x)
plus(t, t, d)
copy(y, t)
",
    )
    .unwrap();
    let device = Device::open("interp").unwrap();
    let mut options = uopc::CompileOptions::default();
    options.profile = true;
    let e = device.registry().encode(&program, "interp", &options).unwrap();
    println!("{}\n{}\n{}", e.replay.queued(), e.replay.rewritten(), e.replay.command_buffer());
    let mut instance = device.compile_with(&program, &options).unwrap().instantiate().unwrap();
    instance.write("x", &[1f32; 8]).unwrap();
    instance.write("w", &[10f32; 8]).unwrap();
    instance.set_var("n", 3).unwrap();
    instance.submit().unwrap();
    instance.run().unwrap();
    println!("{:?} {}", instance.read::<f32>("y"), instance.profile().unwrap());
    Device::open("cpu").unwrap();
}
