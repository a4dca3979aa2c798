//! What holds for any file. The fuzzer checks the same.

use std::path::Path;

use sinter_gguf::Model;

/// Returns whether the file opened.
pub fn opens_soundly_or_is_refused(path: &Path) -> bool {
    let model = match Model::open(path) {
        Ok(model) => model,
        Err(error) => {
            let message = error.problem.to_string();
            assert!(message.len() < 8192 && !message.contains(char::is_control), "{message:?}");
            return false;
        }
    };
    let mut ranges = Vec::new();
    for tensor in model.tensors() {
        assert_eq!(model.tensor(&tensor.name), Some(tensor));
        assert_eq!(Some(model.data(tensor).len() as u64), tensor.ty.tensor_bytes(&tensor.dimensions));
        assert!(tensor.offset >= model.files()[tensor.file].header_bytes);
        ranges.push((tensor.file, tensor.offset, tensor.offset + tensor.bytes));
    }
    ranges.sort();
    assert!(ranges.windows(2).all(|pair| (pair[0].0, pair[0].2) <= (pair[1].0, pair[1].1)), "{ranges:?}");
    for (key, value) in model.metadata().iter() {
        assert!(!format!("{key} {value}").contains(char::is_control));
    }
    true
}
