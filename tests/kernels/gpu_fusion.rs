//! What fusion and the schedules decide by a GPU's costs.

use uopc::backends::cpu;
use uopc::lower::{self, MatrixUnit, Options, Stage, Target, Warps};
use uopc::uop::Space;

use crate::harness::{Case, parse, targets};

/// A GPU that programs which the evaluator can run fill.
fn gpu(multiprocessors: u64) -> Target {
    let warps = Warps::new(multiprocessors, 99 << 10).with_matrix_unit(MatrixUnit::default());
    let plain = targets().swap_remove(4).with_work_groups(256).with_local_bytes(160 << 10).with_vectors(16, 64);
    plain.with_warps(warps).with_spaces(&[Space::Shared, Space::Registers])
}

fn schedules(text: &str, target: &Target) -> Vec<String> {
    let kernels = lower::schedules(&parse(text), target, &Options::default()).unwrap();
    kernels.iter().flat_map(|kernel| vec![kernel.schedule.to_string(); kernel.calls]).collect()
}

/// Takes from each element the greatest of its group of `channels` rows.
fn centred(groups: u64, channels: u64, length: u64) -> String {
    let (each, all) = (channels * length, groups * channels * length);
    format!(
        "input x: f32[{all}]; temp m: f32[{groups}]; output y: f32[{all}]
        kernel greatest(m: f32[{groups}], x: f32[{all}]) {{
          j = range({each}); for g in {groups} {{ m[g] = reduce<max>(x[g * {each} + j], j) }}
        }}
        kernel centre(y: f32[{all}], x: f32[{all}], m: f32[{groups}]) {{
          for c in {}, j in {length} {{ y[c * {length} + j] = x[c * {length} + j] - m[c // {channels}] }}
        }}
        greatest(m, x); centre(y, x, m)",
        groups * channels
    )
}

#[test]
fn channels_that_share_a_statistic_are_one_row() {
    let case = Case::new(&centred(12, 6, 200), 1);
    for target in [gpu(4), cpu::variant("avx2").unwrap()] {
        let fused = case.check(&target, Stage::Fuse).to_string();
        assert!(fused.contains("local<f32, size 1>(r0)") && !fused.contains("temp"), "{fused}");
        case.check(&target, Stage::Guard);
    }
}

#[test]
fn long_rows_are_fused_only_if_they_occupy_the_device() {
    for (rows, length, kernels) in [(16, 1 << 18, 2), (16, 1 << 13, 1), (128, 1 << 18, 1)] {
        assert_eq!(schedules(&centred(rows, 1, length), &gpu(132)).len(), kernels, "{rows} {length}");
    }
}

#[test]
fn a_row_that_fits_the_cache_has_a_multiprocessor_to_itself() {
    let text = centred(8, 1, 24_579);
    assert!(schedules(&text, &gpu(3))[0].ends_with(" persistent 1"));
    assert!(!schedules(&text, &gpu(8))[0].contains("persistent"));
    Case::new(&text, 2).check(&gpu(3), Stage::Guard);
}

#[test]
fn a_group_takes_many_short_rows() {
    let text = centred(301, 1, 73);
    assert!(schedules(&text, &gpu(2))[0].ends_with(" persistent 24"));
    Case::new(&text, 2).check(&gpu(2), Stage::Guard);
}

#[test]
fn a_gradient_over_a_prime_number_of_rows_is_cut_into_parts() {
    let text = "input a: f32[48112]; input b: f32[48112]; output y: f32[256]
        kernel gradient(y: f32[256], a: f32[48112], b: f32[48112]) {
          k = range(3001); for i in 16, j in 16 { y[i * 16 + j] = reduce<add>(a[k * 16 + i] * b[k * 16 + j], k) }
        }
        gradient(y, a, b)";
    let schedule = &schedules(text, &gpu(16))[0];
    assert!(schedule.contains("partial") && schedule.contains(" tile "), "{schedule}");
    Case::new(text, 6).check(&gpu(16), Stage::Guard);
}

#[test]
fn a_stencil_computes_a_cheap_producer_again() {
    let blur = |rows: u64, first: &str| {
        let size = rows * 64;
        format!(
            "input x: f32[{size}]; temp t: f32[{size}]; output y: f32[{size}]
            kernel right(t: f32[{size}], x: f32[{size}]) {{
              for i in {rows}, j in 64 {{ v = x[i * 64 + j] + x[i * 64 + j + 1 if j < 63]; t[i * 64 + j] = {first} }}
            }}
            kernel down(y: f32[{size}], t: f32[{size}]) {{
              for i in {rows}, j in 64 {{ y[i * 64 + j] = t[i * 64 + j] - t[i * 64 + j - 64 if 0 < i] }}
            }}
            right(t, x); down(y, t)"
        )
    };
    assert_eq!(Case::new(&blur(9, "v + 1.0"), 3).check(&gpu(4), Stage::Guard).steps().len(), 1);
    assert_eq!(schedules(&blur(1 << 19, "v + 1.0"), &gpu(132)).len(), 1);
    assert_eq!(schedules(&blur(1 << 19, "sin(exp2(sin(exp2(sin(v)))))"), &gpu(132)).len(), 2);
}

#[test]
fn products_share_one_kernel_that_normalises_their_factor() {
    let text = "input x: f16[256]; weight a: f16[16384]; weight b: f16[16384]
        temp m: f32[4]; output y: f32[1024]; output z: f32[1024]
        kernel total(m: f32[4], x: f16[256]) {
          k = range(64); for i in 4 { v = cast<f32>(x[i * 64 + k]); m[i] = reduce<add>(v * v, k) }
        }
        kernel product(y: f32[1024], x: f16[256], m: f32[4], w: f16[16384]) {
          k = range(64)
          for i in 4, j in 256 {
            normal = cast<f16>(cast<f32>(x[i * 64 + k]) * recip(sqrt(m[i])))
            y[i * 256 + j] = reduce<add>(cast<f32>(normal) * cast<f32>(w[j * 64 + k]), k)
          }
        }
        total(m, x); product(y, x, m, a); product(z, x, m, b)";
    let fused = Case::new(text, 4).check(&gpu(4), Stage::Fuse);
    assert_eq!((fused.steps().len(), fused.to_string().matches("sqrt").count()), (3, 1), "{fused}");
    assert!(!fused.to_string().contains("temp m"), "{fused}");
}

#[test]
fn a_product_that_came_in_parts_is_cut_anew() {
    let text = "input a: f16[8192]; input b: f16[8192]; temp t: f32[1024]; output y: f32[256]
        kernel parts(t: f32[1024], a: f16[8192], b: f16[8192]) {
          k = range(128)
          for i in 16, j in 16, p in 4 {
            t[i * 64 + j * 4 + p] = reduce<add>(cast<f32>(a[i * 512 + p * 128 + k]) * cast<f32>(b[j * 512 + p * 128 + k]), k)
          }
        }
        kernel whole(y: f32[256], t: f32[1024]) {
          p = range(4); for i in 16, j in 16 { y[i * 16 + j] = reduce<add>(t[i * 64 + j * 4 + p], p) }
        }
        parts(t, a, b); whole(y, t)";
    let case = Case::new(text, 5);
    assert_eq!(case.check(&gpu(4), Stage::Fuse).steps().len(), 1);
    case.check(&gpu(4), Stage::Guard);
}
