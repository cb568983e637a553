//! Matrices that are read as several streams, and large results that are written past the caches.

use uopc::Device;
use uopc::lower::{Options, Stage, listing};

use crate::harness::{Case, parse, routes};

#[test]
fn a_large_matrix_times_few_rows_is_right_in_either_layout() {
    for (rows, index) in [(1, "j * 700 + k"), (2, "j * 700 + k"), (1, "k * 403 + j"), (2, "k * 403 + j")] {
        let (inputs, outputs) = (rows * 700, rows * 403);
        let text = format!(
            "input x: f32[{inputs}]; weight w: f32[282100]; output y: f32[{outputs}]
            kernel product(y: f32[{outputs}], x: f32[{inputs}], w: f32[282100]) {{
              k = range(700); for i in {rows}, j in 403 {{ y[i * 403 + j] = reduce<add>(x[i * 700 + k] * w[{index}], k) }}
            }}
            product(y, x, w)"
        );
        let case = Case::new(&text, 2);
        for (device, target, _) in routes() {
            case.check_on(device, &target, Stage::Source);
        }
    }
}

#[test]
fn streaming_stores_write_every_element() {
    for (device, ..) in routes().into_iter().filter(|route| route.0.starts_with("x86")) {
        let device = Device::open(device).unwrap();
        // The third starts where no vector is aligned, and the rows of the last are no whole lines.
        for (height, width, first, is_transposed, streams) in [
            (2901u32, 2896, 0, true, true),
            (2901, 2896, 0, false, true),
            (2901, 2896, 3, false, true),
            (2896, 2901, 0, true, false),
        ] {
            let (size, index) = (height * width, if is_transposed { [1, height] } else { [width, 1] });
            let program = parse(&format!(
                "input x: u32[{size}]; output y: u32[{all}]
                kernel moved(y: u32[{all}], x: u32[{size}]) {{
                  for i in {height}, j in {width} {{ y[i * {width} + j + {first}] = x[i * {} + j * {}] }}
                }}
                moved(y, x)",
                index[0],
                index[1],
                all = size + first
            ));
            let code = listing(&program, device.target().unwrap(), &Options::default(), Stage::Source).unwrap();
            assert_eq!([code.contains("vmovntps"), code.contains("sfence")], [streams; 2], "{program}");
            let mut instance = device.compile(&program).unwrap().instantiate().unwrap();
            instance.write("x", &Vec::from_iter(0..size)).and_then(|()| instance.run()).unwrap();
            let wanted = (0..size).map(|at| at / width * index[0] + at % width * index[1]);
            assert!(instance.read::<u32>("y").unwrap().into_iter().skip(first as usize).eq(wanted), "{program}");
        }
    }
}
