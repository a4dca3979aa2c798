//! The keys and values at the head of a file.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(BTreeMap<String, Value>);

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    U64(u64),
    I64(i64),
    F32(f32),
    F64(f64),
    Bool(bool),
    /// Meant to be UTF-8, but some vocabularies hold other bytes.
    String(Vec<u8>),
    /// The elements all have one type.
    Array(Vec<Value>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MetadataError {
    #[error("metadata key `{0}` is missing")]
    Missing(String),
    #[error("metadata key `{key}` should be {expected}, but is {found}")]
    Wrong { key: String, expected: String, found: String },
}

/// A Rust type that a value can be read as. Writers disagree on the widths of numbers, so any
/// stored number that fits is accepted.
pub trait FromValue<'a>: Sized {
    fn from_value(value: &'a Value) -> Option<Self>;
    /// Completes "should be".
    fn expected() -> String;
}

impl Metadata {
    /// An absent key is `None`; a value of the wrong type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, MetadataError> {
        let Some(value) = self.value(key) else { return Ok(None) };
        T::from_value(value).map(Some).ok_or_else(|| MetadataError::Wrong {
            key: key.to_owned(),
            expected: T::expected(),
            found: value.to_string(),
        })
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T, MetadataError> {
        self.get(key)?.ok_or_else(|| MetadataError::Missing(key.to_owned()))
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// In the order of the keys.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Returns the value that the key had before.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.remove(key)
    }

    /// What the start of each tensor's data is a multiple of.
    pub(crate) fn alignment(&self) -> Result<u64, MetadataError> {
        let key = "general.alignment";
        match self.get::<u32>(key)? {
            None => Ok(crate::DEFAULT_ALIGNMENT),
            Some(alignment) if alignment.is_power_of_two() => Ok(alignment.into()),
            Some(other) => Err(MetadataError::Wrong {
                key: key.to_owned(),
                expected: "a power of two".to_owned(),
                found: other.to_string(),
            }),
        }
    }
}

impl Value {
    fn integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(number) => number.into(),
            Self::I8(number) => number.into(),
            Self::U16(number) => number.into(),
            Self::I16(number) => number.into(),
            Self::U32(number) => number.into(),
            Self::I32(number) => number.into(),
            Self::U64(number) => number.into(),
            Self::I64(number) => number.into(),
            _ => return None,
        })
    }
}

/// A short form for messages: long text and arrays are only described.
impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::F32(number) => write!(formatter, "{number:?}"),
            Self::F64(number) => write!(formatter, "{number:?}"),
            Self::Bool(flag) => write!(formatter, "{flag}"),
            Self::String(text) if text.len() <= 80 => {
                write!(formatter, "{:?}", String::from_utf8_lossy(text))
            }
            Self::String(text) => write!(formatter, "a string of {} bytes", text.len()),
            Self::Array(elements) => match elements.first() {
                Some(first) => write!(formatter, "an array of {} that starts with {first}", elements.len()),
                None => write!(formatter, "an empty array"),
            },
            integer => write!(formatter, "{}", integer.integer().unwrap_or_default()),
        }
    }
}

macro_rules! read_as_integer {
    ($($ty:ty),*) => {$(
        impl FromValue<'_> for $ty {
            fn from_value(value: &Value) -> Option<Self> {
                value.integer()?.try_into().ok()
            }

            fn expected() -> String {
                format!("an integer from {} to {}", Self::MIN, Self::MAX)
            }
        }
    )*};
}

read_as_integer!(u8, u32, i32, u64, i64);

impl FromValue<'_> for f32 {
    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::F32(number) => Some(number),
            Value::F64(number) => Some(number as f32),
            _ => value.integer().map(|number| number as f32),
        }
    }

    fn expected() -> String {
        "a number".to_owned()
    }
}

impl FromValue<'_> for bool {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Bool(flag) = *value { Some(flag) } else { None }
    }

    fn expected() -> String {
        "true or false".to_owned()
    }
}

impl<'a> FromValue<'a> for &'a [u8] {
    fn from_value(value: &'a Value) -> Option<Self> {
        if let Value::String(text) = value { Some(text) } else { None }
    }

    fn expected() -> String {
        "a string".to_owned()
    }
}

impl<'a> FromValue<'a> for &'a str {
    fn from_value(value: &'a Value) -> Option<Self> {
        str::from_utf8(FromValue::from_value(value)?).ok()
    }

    fn expected() -> String {
        "a UTF-8 string".to_owned()
    }
}

/// Bytes that are not UTF-8 read as U+FFFD.
impl FromValue<'_> for String {
    fn from_value(value: &Value) -> Option<Self> {
        Some(Self::from_utf8_lossy(FromValue::from_value(value)?).into_owned())
    }

    fn expected() -> String {
        <&[u8]>::expected()
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn from_value(value: &'a Value) -> Option<Self> {
        if let Value::Array(elements) = value { elements.iter().map(T::from_value).collect() } else { None }
    }

    fn expected() -> String {
        format!("an array with each element {}", T::expected())
    }
}

macro_rules! store_as {
    ($($ty:ty => $variant:ident),*) => {$(
        impl From<$ty> for Value {
            fn from(value: $ty) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

store_as!(u16 => U16, u32 => U32, i32 => I32, u64 => U64, f32 => F32, bool => Bool);
store_as!(String => String, &str => String);

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(elements: Vec<T>) -> Self {
        Self::Array(elements.into_iter().map(Into::into).collect())
    }
}
