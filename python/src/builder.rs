//! The builder, for a front end that traces in Python.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use uopc::frontend::{self, Formula, Formulas};
use uopc::uop::{BufferDecl, DType, Role};

use crate::errors::{Outcome, Unsupported, refuse};
use crate::instance::Instance;
use crate::interrupt::{interruptibly, lock};
use crate::settings::Settings;
use crate::size::{Index, Number, sizes};
use crate::tensor::{Operand, Tensor};

#[derive(Clone)]
pub struct Shared(Arc<Mutex<frontend::Builder>>);

impl Shared {
    /// A mistake raises `Unsupported`, and leaves the builder fit to go on.
    pub fn with<T>(&self, work: impl FnOnce(&frontend::Builder) -> T) -> Outcome<T> {
        let builder = lock(&self.0);
        let made = work(&builder);
        builder.take_mistake().map_err(|mistake| Unsupported::new_err(mistake.to_string()))?;
        Ok(made)
    }

    pub fn make(&self, make: impl for<'b> FnOnce(&'b frontend::Builder) -> frontend::Tensor<'b>) -> Outcome<Tensor> {
        self.with(|builder| Tensor::of(self, make(builder)))
    }
}

#[pyclass(frozen)]
pub struct Builder {
    shared: Shared,
    /// The name and range of each variable.
    variables: Mutex<Vec<(String, [i64; 2])>>,
}

/// For which values of its variables a program is right, and what some sizes are then.
#[pyclass(frozen)]
pub struct Sizes {
    variables: Vec<(String, [i64; 2])>,
    formulas: Formulas,
    assumptions: Vec<Formula>,
    sizes: Vec<Formula>,
}

#[pymethods]
impl Sizes {
    /// `None` if the program is not right for these values.
    fn at(&self, values: Vec<i64>) -> Option<Vec<i64>> {
        let pairs = || self.variables.iter().zip(&values);
        let fits = values.len() == self.variables.len()
            && pairs().all(|((_, [min, max]), value)| (min..=max).contains(&value));
        let value = |name: &str| pairs().find(|((own, _), _)| own == name).map_or(0, |(_, &value)| value);
        let all = fits.then(|| self.formulas.evaluate(value))?;
        let holds = self.assumptions.iter().all(|&assumption| all.lane(assumption) != 0);
        holds.then(|| self.sizes.iter().map(|&size| all.lane(size) as i64).collect())
    }
}

/// The range of a variable for a size like this one; `None` if it must be a constant.
#[pyfunction]
pub fn range_around(size: i64) -> Option<[i64; 2]> {
    frontend::Builder::range_around(size)
}

#[pymethods]
impl Builder {
    #[new]
    fn new(name: &str) -> Self {
        Self { shared: Shared(Arc::new(Mutex::new(frontend::Builder::new(name)))), variables: Mutex::default() }
    }

    fn variable(&self, name: String, range: [i64; 2], example: i64) -> Outcome<Number> {
        let made = self
            .shared
            .with(|builder| Number::of(&self.shared, builder.var_like(&name, range[0], range[1], example)))?;
        lock(&self.variables).push((name, range));
        Ok(made)
    }

    /// Declares a buffer of so many elements, and gives what it holds now.
    fn buffer(&self, name: &str, role: &str, dtype: &str, size: u64) -> Outcome<Tensor> {
        let Some(role) = [Role::Input, Role::Output, Role::State].into_iter().find(|known| known.name() == role) else {
            return refuse(format!("there is no role {role:?}"));
        };
        let dtype: DType = dtype.parse()?;
        self.shared.make(|builder| builder.buffer(dtype, BufferDecl::new(name, role, &[size])).tensor())
    }

    fn full(&self, dtype: &str, shape: Vec<Index>, value: Operand) -> Outcome<Tensor> {
        let dtype: DType = dtype.parse()?;
        self.shared.make(|builder| builder.full(dtype, sizes(builder, &shape), value.on(builder, dtype)))
    }

    fn arange(&self, count: Index) -> Outcome<Tensor> {
        self.shared.make(|builder| builder.arange(count.on(builder).to_size()))
    }

    fn concat(&self, parts: Vec<PyRef<'_, Tensor>>, axis: isize) -> Outcome<Tensor> {
        self.shared.make(|builder| builder.concat(&parts.iter().map(|part| part.on(builder)).collect::<Vec<_>>(), axis))
    }

    /// "bits", "uniform" or "normal" numbers, keyed by the `i64` input of the name `seed` plus `stream`.
    fn random(&self, kind: &str, shape: Vec<Index>, seed: &str, stream: i64) -> Outcome<Tensor> {
        self.shared.make(|builder| {
            let (shape, seed) = (sizes(builder, &shape), builder.input(seed, DType::I64, &[1]).at([0]) + stream);
            match kind {
                "normal" => builder.random_normal(shape, seed),
                "uniform" => builder.random_uniform(shape, seed),
                _ => builder.random_bits(shape, seed),
            }
        })
    }

    fn sizes(&self, wanted: Vec<Index>) -> Outcome<Sizes> {
        self.shared.with(|builder| {
            let mut formulas = Formulas::default();
            let sizes = wanted.iter().map(|size| formulas.add(size.on(builder))).collect();
            let assumptions = builder.assumptions().into_iter().map(|assumption| formulas.add(assumption)).collect();
            Sizes { variables: lock(&self.variables).clone(), formulas, assumptions, sizes }
        })
    }

    /// The program so far, as `.uop` text.
    fn text(&self) -> Outcome<String> {
        Ok(lock(&self.shared.0).finish()?.to_string())
    }

    /// `None` if it computes nothing.
    fn compile(&self, py: Python<'_>, settings: &Settings) -> Outcome<Option<Instance>> {
        let (Shared(builder), settings) = (self.shared.clone(), settings.clone());
        interruptibly(py, move || {
            let program = lock(&builder).finish()?;
            (!program.steps().is_empty()).then(|| Instance::compile(&program, settings, true)).transpose()
        })
    }
}
