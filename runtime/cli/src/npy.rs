//! Writes a matrix of float32 in NumPy's format, a row at a time.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use sinter_flags::files::{self, Output};

/// It takes its path only once it is [finished](Self::finish).
pub struct MatrixFile<'a> {
    path: &'a Path,
    output: Output,
    row_bytes: Vec<u8>,
}

impl<'a> MatrixFile<'a> {
    pub fn create(path: &'a Path, rows: usize, columns: usize) -> Result<Self> {
        let mut output = files::create(path)?;
        naming(path, output.write_all(&header(rows, columns)))?;
        Ok(Self { path, output, row_bytes: Vec::new() })
    }

    pub fn write_row(&mut self, row: &[f32]) -> Result<()> {
        self.row_bytes.clear();
        self.row_bytes.extend(row.iter().flat_map(|value| value.to_le_bytes()));
        naming(self.path, self.output.write_all(&self.row_bytes))
    }

    pub fn finish(self) -> Result<()> {
        naming(self.path, self.output.finish())
    }
}

/// The cause keeps its type, so that a closed pipe still ends the command quietly.
fn naming(path: &Path, result: io::Result<()>) -> Result<()> {
    result.with_context(|| format!("cannot write {}", path.display()))
}

/// The start of a version 1.0 `.npy` file, padded so that the values are aligned.
fn header(rows: usize, columns: usize) -> Vec<u8> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    const HEADER_BYTES: usize = 128;
    let length = HEADER_BYTES - MAGIC.len() - size_of::<u16>();
    let description = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    [MAGIC, &(length as u16).to_le_bytes(), format!("{description:<0$}\n", length - 1).as_bytes()].concat()
}
