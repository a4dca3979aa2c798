//! Many short byte strings in one allocation.

/// A list of byte strings, packed end to end. Collect one from any iterator of strings or byte slices.
///
/// Entries need not be UTF-8, since some vocabularies hold raw bytes.
#[derive(Clone, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct StringList {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl StringList {
    pub fn push(&mut self, entry: impl AsRef<[u8]>) {
        self.bytes.extend_from_slice(entry.as_ref());
        self.ends.push(self.bytes.len());
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&[u8]> {
        (index < self.len()).then(|| &self[index])
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| &self[index])
    }
}

impl std::ops::Index<usize> for StringList {
    type Output = [u8];

    #[inline]
    fn index(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.bytes[start..self.ends[index]]
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for StringList {
    fn from_iter<I: IntoIterator<Item = T>>(entries: I) -> Self {
        let mut list = Self::default();
        entries.into_iter().for_each(|entry| list.push(entry));
        list
    }
}

impl std::fmt::Debug for StringList {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "[{} strings]", self.len())
    }
}
