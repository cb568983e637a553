//! What needs a GPU. CI has none, so these are ignored without one even where tools are required.

use libtest_mimic::Completion;
use uopc::exec::Image;
use uopc::frontend::{Inputs, Interface, compare};
use uopc::uop::{DType, Program};
use uopc::{CompileOptions, Device, ErrorKind, Registry};

use crate::support::Trial;
use crate::support::events::{counted, listen_to};

const DOUBLE: &str = "input x: f32[4096]\noutput y: f32[4096]\ntemp t: f32[4096]\nvar n: index in 0..=4096
kernel double(to: f32[4096], from: f32[4096]) { for i in 4096 { to[i] = from[i] * 2 } }
kernel first(to: f32[4096], from: f32[4096]) { for i in n { to[i] = from[i] + from[4095 - i] } }
double(t, x)\nfirst(y, t)";

pub fn doubled() -> Program {
    Program::parse("double", DOUBLE).unwrap()
}

pub fn unfused() -> CompileOptions {
    let mut options = CompileOptions::default();
    options.lower = options.lower.with_fuse(false);
    options
}

pub fn on_card(name: String, device: &'static str, body: impl FnOnce(Device) + Send + 'static) -> Trial {
    Trial::ignorable_test(format!("card::{name}"), move || match Device::open(device) {
        Ok(device) => {
            body(device);
            Ok(Completion::Completed)
        }
        Err(error) => Ok(Completion::ignored_with(error.to_string())),
    })
}

fn a_graph_follows_its_bindings_and_grids(device: Device) {
    let compiled = device.compile_with(&doubled(), &unfused()).unwrap();
    let (mut instance, whole) = (compiled.instantiate().unwrap(), device.allocate(DType::F32, 5000).unwrap());
    whole.write(&(0..5000).map(|at| at as f32).collect::<Vec<_>>()).unwrap();
    // An odd offset is not aligned for wide loads, and a count of 0 leaves a grid empty.
    for (offset, count) in [(0, 4096), (1, 100), (4, 0), (3, 4096), (8, 0), (0, 7)] {
        instance.bind("x", &whole.view(offset, 4096).unwrap()).unwrap();
        instance.buffer("y").unwrap().write(&[-1f32; 4096]).unwrap();
        instance.set_var("n", count).unwrap();
        instance.run().unwrap();
        let want: Vec<f32> = (0..4096).map(|at| if at < count { (4 * offset + 8190) as f32 } else { -1.0 }).collect();
        assert_eq!(instance.read::<f32>("y").unwrap(), want);
    }
}

/// A product that the copy engine feeds, with a copy that makes it a graph.
fn product_and_copy() -> Program {
    let (_, program) = crate::large_kernels().into_iter().find(|(name, _)| name == "fed_i8").unwrap();
    Program::parse("product", &format!("{program}\noutput kept: i32[4096000]\ncopy(kept, out)")).unwrap()
}

fn a_graph_is_built_once_when_linking(device: Device) {
    for program in [doubled(), product_and_copy()] {
        let compiled = device.compile_with(&program, &unfused()).unwrap();
        let (builds, mut instance) = counted(|| compiled.instantiate().unwrap());
        assert_eq!(builds, 1);
        let inputs = Inputs::default().with_random(1);
        let inputs = if program.vars().count() > 0 { inputs.with_var("n", 4000) } else { inputs };
        let run = || inputs.bind(&Interface::of(&program), &mut instance).and_then(|()| instance.run()).unwrap();
        assert_eq!(counted(run).0, 0);
    }
}

fn running_out_of_memory_leaves_the_device_usable(device: Device) {
    assert_eq!(device.allocate(DType::U8, 1 << 44).err().map(|error| error.kind()), Some(ErrorKind::OutOfMemory));
    let values: Vec<u32> = (0..3_000_001).collect();
    let buffer = device.allocate(DType::U32, values.len() as u64).unwrap();
    buffer.write(&values).unwrap();
    assert!(buffer.read::<u32>().unwrap() == values);
}

/// The copies' nodes are made when linking, before their buffers are known.
fn copies_get_their_buffers_later(device: Device) {
    let text =
        "input x: f32[4096]\ninput h: f32[4096] on \"cpu\"\noutput y: f32[4096]\noutput z: f32[4096]\ncopy(y, x)\n";
    for (last, is_from_host) in [("copy(z, y)", false), ("copy(z, h)", true)] {
        let compiled = device.compile_with(&Program::parse("copies", &format!("{text}{last}")).unwrap(), &unfused());
        let (mut instance, values) = (compiled.unwrap().instantiate().unwrap(), [[1f32; 4096], [2.0; 4096]]);
        instance.write("x", &values[0]).unwrap();
        instance.write("h", &values[1]).unwrap();
        instance.run().unwrap();
        assert!(instance.read::<f32>("y").unwrap() == values[0]);
        assert!(instance.read::<f32>("z").unwrap() == values[usize::from(is_from_host)]);
    }
}

/// The copy engine takes only aligned buffers, and must be told of each new one.
fn a_product_follows_its_bindings(device: Device) {
    const DEPTH: usize = 8224;
    let mut instance = device.compile(&product_and_copy()).unwrap().instantiate().unwrap();
    let values: Vec<i8> = (0..2010 * DEPTH).map(|at| (at % 23) as i8).collect();
    let whole = device.allocate(DType::I8, values.len() as u64).unwrap();
    whole.write(&values).unwrap();
    instance.write("b", &vec![1i8; 2048 * DEPTH]).unwrap();
    for offset in [0, 16, 3, 5, 4096] {
        instance.bind("a", &whole.view(offset, 2000 * DEPTH as u64).unwrap()).unwrap();
        instance.run().unwrap();
        let rows = values[offset as usize..].chunks(DEPTH).take(2000);
        let want: Vec<i32> = rows.flat_map(|row| [row.iter().map(|&value| i32::from(value)).sum(); 2048]).collect();
        assert!(instance.read::<i32>("kept").unwrap() == want, "at offset {offset}");
    }
}

fn a_saved_image_runs(device: Device) {
    for (_, program) in crate::kernels().into_iter().filter(|(name, _)| ["product_f16", "variable"].contains(&&**name))
    {
        let bytes = Registry::new().build(&program, "cuda:sm_80", &unfused()).unwrap().to_bytes();
        let own = Registry::new().build(&program, "cuda", &unfused()).unwrap().to_bytes();
        for bytes in [bytes, own] {
            #[allow(unsafe_code)]
            // SAFETY: it was built above.
            let loaded = unsafe { device.load(&Image::from_bytes(&bytes).unwrap(), &unfused()) };
            crate::assert_agrees_with_evaluator(&program, &loaded.unwrap());
        }
    }
}

fn an_image_for_a_later_card_is_refused(device: Device) {
    let bytes = Registry::new().build(&doubled(), "cuda:sm_80", &unfused()).unwrap().to_bytes();
    // A stated requirement, and one that only the PTX shows, as in a file that states none.
    for [old, new] in [["sm_80 or later", "sm_999 orlater"], ["\n.target sm_80\n.", "\n.target sm_999\n"]] {
        let mut changed = bytes.clone();
        let at = changed.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        changed[at..][..new.len()].copy_from_slice(new.as_bytes());
        #[allow(unsafe_code)]
        // SAFETY: its instructions are the ones that were built above.
        let error = unsafe { device.load(&Image::from_bytes(&changed).unwrap(), &unfused()) }.unwrap_err();
        assert!(error.to_string().contains("the kernels need sm_999 or later, and "), "{error}");
    }
}

fn a_grid_may_have_more_groups_than_a_launch(device: Device) {
    const GROUPS: u64 = (1 << 31) + 1000;
    let text = format!(
        "output y: u8[{GROUPS}]\nkernel number(y: u8[{GROUPS}]) {{\ni = range<thread>({GROUPS})\n\
         for i {{ y[i] = cast<u8>(i % 251 + 1) }} }}\nnumber(y)"
    );
    let mut instance = device.compile(&Program::parse("number", &text).unwrap()).unwrap().instantiate().unwrap();
    instance.run().unwrap();
    for first in [0, GROUPS - 2000] {
        let got = instance.buffer("y").unwrap().view(first, 2000).unwrap().read::<u8>().unwrap();
        assert_eq!(got, (first..first + 2000).map(|at| (at % 251 + 1) as u8).collect::<Vec<_>>());
    }
}

fn memory_is_written_and_read_in_pieces(device: Device) {
    let data: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(70_000);
    let buffer = device.allocate(DType::U8, data.len() as u64).unwrap();
    buffer.write(&data).unwrap();
    assert!(buffer.read::<u8>().unwrap() == data);
}

fn a_profile_is_in_order(device: Device) {
    let mut options = unfused();
    options.profile = true;
    let mut instance = device.compile_with(&doubled(), &options).unwrap().instantiate().unwrap();
    instance
        .write("x", &[1f32; 4096])
        .and_then(|()| instance.set_var("n", 4096))
        .and_then(|()| instance.run())
        .unwrap();
    let profile = instance.profile().unwrap();
    let event = |name: &str| profile.events().iter().find(|event| event.name.contains(name)).unwrap();
    let [earlier, later] = ["double", "first"].map(event);
    assert!(!earlier.duration.is_zero() && earlier.start < later.start, "{:?}", profile.events());
}

pub fn trials() -> Vec<Trial> {
    use crate::embedding::*;
    macro_rules! on_card {
        ($($function:ident,)*) => { vec![$(on_card(stringify!($function).into(), "cuda", $function)),*] };
    }
    listen_to("cuda::graph");
    let mut trials = on_card![
        a_graph_follows_its_bindings_and_grids,
        a_graph_is_built_once_when_linking,
        running_out_of_memory_leaves_the_device_usable,
        copies_get_their_buffers_later,
        a_product_follows_its_bindings,
        a_saved_image_runs,
        memory_is_written_and_read_in_pieces,
        the_callers_memory_is_written_and_read,
        a_profile_is_in_order,
        a_grid_may_have_more_groups_than_a_launch,
        a_replay_runs_in_order_on_the_callers_stream,
        a_replay_runs_in_order_with_the_default_stream,
        lent_memory_is_checked_by_its_address,
        an_image_for_a_later_card_is_refused,
    ];
    let gradient = ("attention_gradient".into(), crate::chains::attention_gradient(8, [1100, 1100, 64], "i < j"));
    let from_logarithms = [64, 128].map(|size| {
        let text = crate::training::gradient_from_logarithms(8, 1100, size);
        (format!("gradient_from_logarithms_{size}"), Program::parse("gradient", &text).unwrap())
    });
    trials.extend(crate::large_kernels().into_iter().chain([gradient]).chain(from_logarithms).map(
        |(name, program)| {
            on_card(name, "cuda", move |device| {
                let [tested, reference] =
                    [device, Device::open("cpu").unwrap()].map(|device| device.compile(&program).unwrap());
                let verdicts = compare(&program, &tested, &reference, &Inputs::default().with_random(1)).unwrap();
                assert!(!verdicts.is_empty() && verdicts.iter().all(|verdict| verdict.passed()), "{verdicts:?}");
            })
        },
    ));
    for device in ["cuda", "cuda:sm_80", "cuda:sm_90"] {
        trials.extend(crate::kernels().into_iter().map(|(name, program)| {
            on_card(format!("{name} on {device}"), device, move |device| {
                crate::assert_agrees_with_evaluator(&program, &device.compile(&program).unwrap());
            })
        }));
    }
    trials
}
