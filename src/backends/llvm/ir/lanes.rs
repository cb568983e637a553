//! Ops that move lanes.

use super::writer::{Value, Writer};
use crate::uop::DType;

impl Writer<'_> {
    fn lane(&mut self, value: &Value, lane: u16) -> Value {
        if !value.dtype.is_vector() {
            return value.clone();
        }
        self.emit(value.dtype.with_lanes(1), format_args!("extractelement {value}, i32 {lane}"))
    }

    fn with_lane(&mut self, vector: &Value, lane: u16, value: &Value) -> Value {
        self.emit(vector.dtype, format_args!("insertelement {vector}, {value}, i32 {lane}"))
    }

    /// Lanes of two vectors of one dtype, counted through both.
    fn shuffle(&mut self, [a, b]: [&Value; 2], count: u16, lane: impl Fn(u16) -> u16) -> Value {
        let lanes = Value::of_lanes(DType::I32.with_lanes(count), |at| lane(at).into());
        self.emit(a.dtype.with_lanes(count), format_args!("shufflevector {a}, {b}, {lanes}"))
    }

    pub fn splat(&mut self, value: &Value, lanes: u16) -> Value {
        let zeros = Value::constant(value.dtype.with_lanes(lanes), 0);
        let first = self.with_lane(&zeros, 0, value);
        self.emit(zeros.dtype, format_args!("shufflevector {first}, {zeros}, <{lanes} x i32> zeroinitializer"))
    }

    pub fn pick(&mut self, value: &Value, lanes: &[u16]) -> Value {
        match *lanes {
            [lane] => self.lane(value, lane),
            _ if !value.dtype.is_vector() => self.splat(value, lanes.len() as u16),
            _ => self.shuffle([value, value], lanes.len() as u16, |at| lanes[usize::from(at)]),
        }
    }

    pub fn concat(&mut self, parts: &[Value], dtype: DType) -> Value {
        match parts {
            [only] => return only.clone(),
            [a, b] if a.dtype == b.dtype && a.dtype.is_vector() => return self.shuffle([a, b], dtype.lanes(), |at| at),
            _ => {}
        }
        let (mut whole, mut first, all) = (Value::constant(dtype, 0), 0, dtype.lanes());
        for part in parts {
            let own = first..first + part.dtype.lanes();
            whole = if part.dtype.is_vector() {
                let placed = self.shuffle([part, part], all, |at| if own.contains(&at) { at - first } else { 0 });
                self.shuffle([&whole, &placed], all, |at| if own.contains(&at) { all + at } else { at })
            } else {
                self.with_lane(&whole, first, part)
            };
            first = own.end;
        }
        whole
    }
}
