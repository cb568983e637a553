//! The matrix instructions of each family of cards, all of 16 by 16 by 16.
//!
//! They run transposed: the hardware's A is our right factor, and its B our left one. An item then has neighbours in one
//! row of the results, which is also how the next product takes its left factor.

use crate::lower::MatrixUnit;
use crate::lower::render::{Fragment, MatrixInstruction, Prelude};
use crate::uop::{DType, Scalar};

pub(super) struct MatrixCores {
    pub family: &'static str,
    architectures: &'static [&'static str],
    /// Those of its largest card.
    pub compute_units: u64,
    pub instruction: MatrixInstruction,
    /// Clang's functions for `f16` and for `bf16`, and the arguments that follow the three matrices.
    builtins: [&'static str; 2],
    modifiers: &'static str,
}

/// Each half of the wave has all of both factors. Of D, the first half has the even rows and the second the odd ones, so
/// the rows of A stand in an order that makes those our first and our last eight columns.
const WMMA: MatrixInstruction = MatrixInstruction {
    sums: Fragment { items: &[[1, 0], [2, 0], [4, 0], [8, 0], [0, 8]], elements: &[[0, 1], [0, 2], [0, 4]] },
    left: Fragment { items: &[[1, 0], [2, 0], [4, 0], [8, 0], [0, 0]], elements: WHOLE_DEPTH },
    right: Fragment { items: &[[8, 0], [1, 0], [2, 0], [4, 0], [0, 0]], elements: WHOLE_DEPTH },
};
const WHOLE_DEPTH: &[[u64; 2]] = &[[0, 1], [0, 2], [0, 4], [0, 8]];

/// Each quarter of a wave of 64 has four columns.
const QUARTERS: Fragment =
    Fragment { items: &[[1, 0], [2, 0], [4, 0], [8, 0], [0, 4], [0, 8]], elements: &[[0, 1], [0, 2]] };

const CDNA2: MatrixCores = MatrixCores {
    family: "cdna2",
    architectures: &["gfx90a"],
    compute_units: 110,
    instruction: MatrixInstruction { sums: QUARTERS, left: QUARTERS, right: QUARTERS },
    builtins: ["mfma_f32_16x16x16f16", "mfma_f32_16x16x16bf16_1k"],
    modifiers: ", 0, 0, 0",
};

static FAMILIES: [MatrixCores; 3] = [
    MatrixCores {
        family: "rdna3",
        architectures: &["gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"],
        compute_units: 96,
        instruction: WMMA,
        builtins: ["wmma_f32_16x16x16_f16_w32", "wmma_f32_16x16x16_bf16_w32"],
        modifiers: "",
    },
    CDNA2,
    MatrixCores { family: "cdna3", architectures: &["gfx940", "gfx941", "gfx942"], compute_units: 304, ..CDNA2 },
];

impl MatrixCores {
    pub fn of(architecture: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|cores| cores.architectures.contains(&architecture))
    }

    /// A wave has a row for every two of its items.
    pub fn unit(&self) -> MatrixUnit {
        self.instruction.unit(&[Scalar::F16, Scalar::BF16], 1 << (self.instruction.sums.items.len() - 1))
    }

    /// The instruction on an item's sums, left elements and right elements. The factors have this dtype.
    pub fn call(&self, prelude: &mut Prelude, dtype: DType, arguments: &[&str]) -> String {
        let (builtin, lane) =
            if dtype.scalar() == Scalar::F16 { (self.builtins[0], "_Float16") } else { (self.builtins[1], "short") };
        let factor = format!("factor_{dtype}");
        prelude
            .declare(&factor, |_| format!("typedef {lane} {factor} __attribute__((vector_size({})));", dtype.bytes()));
        let [sums, left, right] = [0, 1, 2].map(|at| arguments[at]);
        format!("__builtin_amdgcn_{builtin}(({factor}){right}, ({factor}){left}, {sums}{})", self.modifiers)
    }
}
