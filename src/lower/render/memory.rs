//! The C-like renderer's loads and stores. No lane whose gate is false touches memory.

use super::Intrinsic;
use super::c_like::Writer;
use super::values::Argument;
use crate::uop::{DType, Scalar};

/// The sources of a load or a store.
struct Access<'a> {
    memory: &'a str,
    index: &'a Argument,
    gate: Option<&'a Argument>,
    /// The dtype of the lanes as memory holds them.
    stored: DType,
}

impl<'a> Access<'a> {
    fn new(dtype: DType, arguments: &'a [Argument], gate_position: usize) -> Self {
        let stored = if dtype.is_bool() { dtype.with_scalar(Scalar::U8) } else { dtype };
        Self { memory: &arguments[0].text, index: &arguments[1], gate: arguments.get(gate_position), stored }
    }

    /// The pointer, if the lanes are one whole vector.
    fn pointer(&self) -> Option<String> {
        let is_whole =
            self.stored.is_vector() && self.stored.lanes().is_power_of_two() && !self.index.dtype.is_vector();
        is_whole.then(|| format!("({} + {})", self.memory, self.index.text))
    }

    fn mask(&self) -> Option<&'a Argument> {
        self.gate.filter(|gate| gate.dtype.is_vector())
    }
}

impl Writer<'_> {
    fn element(&self, access: &Access, lane: u16) -> String {
        match self.lane_of(access.index, lane).text {
            first if lane > 0 && !access.index.dtype.is_vector() => format!("{}[{first} + {lane}]", access.memory),
            index => format!("{}[{index}]", access.memory),
        }
    }

    fn all(&mut self, mask: &Argument) -> String {
        self.intrinsic(Intrinsic::All, mask.dtype, &[&mask.text]).unwrap_or_else(|| {
            let lanes: Vec<String> = (0..mask.dtype.lanes()).map(|lane| self.dialect.lane(&mask.text, lane)).collect();
            format!("({})", lanes.join(" & "))
        })
    }

    pub fn load(&mut self, dtype: DType, arguments: &[Argument]) -> String {
        let access = Access::new(dtype, arguments, 2);
        let mut loaded = self.load_lanes(&access);
        let conditions: Vec<&str> =
            arguments[2..].iter().filter(|gate| !gate.dtype.is_vector()).map(|gate| &*gate.text).collect();
        if !conditions.is_empty() {
            loaded = format!("({} ? {loaded} : {})", conditions.join(" & "), self.constant(access.stored, 0));
        }
        match dtype {
            _ if !dtype.is_bool() => loaded,
            _ if !dtype.is_vector() => format!("({loaded} != 0)"),
            _ => {
                let zero = self.constant(access.stored, 0);
                self.compare(access.stored, &loaded, "!=", &zero)
            }
        }
    }

    fn load_lanes(&mut self, access: &Access) -> String {
        let by_lane = |this: &mut Self| {
            let lane = |lane: u16| match access.mask() {
                Some(mask) => format!("({} ? {} : 0)", this.lane_of(mask, lane).text, this.element(access, lane)),
                None => this.element(access, lane),
            };
            let lanes = (0..access.stored.lanes()).map(lane).collect();
            this.assemble(access.stored, lanes)
        };
        let Some(pointer) = access.pointer() else { return by_lane(self) };
        let Some(mask) = access.mask() else { return self.dialect.load(&mut self.prelude, access.stored, &pointer) };
        let wide_mask = self.mask_for(access.stored, &mask.text);
        self.intrinsic(Intrinsic::MaskedLoad, access.stored, &[&pointer, &wide_mask]).unwrap_or_else(|| {
            format!(
                "({} ? {} : {})",
                self.all(mask),
                self.dialect.load(&mut self.prelude, access.stored, &pointer),
                by_lane(self)
            )
        })
    }

    /// Writes a store that also waits on `condition`.
    pub fn store(&mut self, operands: &[u32], condition: Option<String>) {
        let arguments = self.arguments(operands);
        let (access, mut value) = (Access::new(arguments[2].dtype, &arguments, 3), arguments[2].clone());
        if value.dtype.is_bool() && value.dtype.is_vector() {
            let bytes = self.cast(access.stored, &value).unwrap_or_default();
            (value.text, value.dtype) = (self.temporary(access.stored, &bytes), access.stored);
        }
        let conditions: Vec<String> = condition
            .into_iter()
            .chain(access.gate.filter(|gate| !gate.dtype.is_vector()).map(|gate| gate.text.clone()))
            .collect();
        let statement = self.store_lanes(&access, &value);
        if conditions.is_empty() {
            self.line(&[&statement])
        } else {
            self.line(&["if (", &conditions.join(" && "), ") { ", &statement, " }"])
        }
    }

    fn store_lanes(&mut self, access: &Access, value: &Argument) -> String {
        let by_lane = |this: &Self| {
            let lane = |lane: u16| {
                let test =
                    access.mask().map(|mask| format!("if {} ", this.lane_of(mask, lane).text)).unwrap_or_default();
                format!("{test}{} = {};", this.element(access, lane), this.lane_of(value, lane).text)
            };
            (0..access.stored.lanes()).map(lane).collect::<Vec<_>>().join(" ")
        };
        let Some(pointer) = access.pointer() else { return by_lane(self) };
        let whole = self.dialect.store(&mut self.prelude, access.stored, &pointer, &value.text);
        let Some(mask) = access.mask() else { return whole + ";" };
        // Masked stores are slow on some cores, and a tail's mask is nearly always full.
        let wide_mask = self.mask_for(access.stored, &mask.text);
        let partial = self.intrinsic(Intrinsic::MaskedStore, access.stored, &[&pointer, &wide_mask, &value.text]);
        format!(
            "if ({}) {whole}; else {{ {} }}",
            self.all(mask),
            partial.map_or_else(|| by_lane(self), |call| call + ";")
        )
    }

    pub fn prefetch(&mut self, operands: &[u32]) -> String {
        let arguments = self.arguments(operands);
        let pointer = format!("({} + {})", arguments[1].text, arguments[2].text);
        // Each copy of an unrolled load carries the same hint.
        let is_new = self.last_prefetch.replace([operands[1], operands[2]]) != Some([operands[1], operands[2]]);
        if let Some(hint) = self.intrinsic(Intrinsic::Prefetch, arguments[1].dtype, &[&pointer]).filter(|_| is_new) {
            self.line(&[&hint, ";"]);
        }
        arguments[0].text.clone()
    }
}
