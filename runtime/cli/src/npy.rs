//! NumPy's format for a matrix of float32.

/// The start of a version 1.0 `.npy` file, padded so that the values are aligned.
pub fn array_header(rows: u32, columns: u32) -> Vec<u8> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    const HEADER_BYTES: usize = 128;
    let length = HEADER_BYTES - MAGIC.len() - size_of::<u16>();
    let description = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    [MAGIC, &(length as u16).to_le_bytes(), format!("{description:<0$}\n", length - 1).as_bytes()].concat()
}
