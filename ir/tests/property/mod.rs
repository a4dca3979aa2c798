//! What holds for any text. The fuzzer checks the same.

use sinter_ir::Graph;

/// Returns the line of the fault, if there is one.
pub fn prints_back_or_is_refused(text: &str) -> Option<usize> {
    match text.parse::<Graph>() {
        Ok(graph) => {
            let printed = graph.to_string();
            let again = printed.parse::<Graph>().unwrap_or_else(|error| panic!("{error} in:\n{printed}"));
            assert_eq!(again.to_string(), printed);
            None
        }
        Err(error) => {
            assert!((1..=text.lines().count().max(1)).contains(&error.line), "{error}");
            Some(error.line)
        }
    }
}
