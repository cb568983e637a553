//! What a file says besides its tensors.

use serde::de::value::{Error, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};

/// A value of a file's metadata. Serde converts it to the type that is asked for.
#[derive(Clone, Debug)]
pub(super) enum Metadatum {
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    Text(Box<str>),
    List(Box<[Metadatum]>),
}

impl<'de> Deserializer<'de> for &'de Metadatum {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Metadatum::Bool(truth) => visitor.visit_bool(*truth),
            Metadatum::Signed(number) => visitor.visit_i64(*number),
            Metadatum::Unsigned(number) => visitor.visit_u64(*number),
            Metadatum::Float(number) => visitor.visit_f64(*number),
            Metadatum::Text(text) => visitor.visit_borrowed_str(text),
            Metadatum::List(members) => SeqDeserializer::new(members.iter()).deserialize_any(visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de> for &'de Metadatum {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
