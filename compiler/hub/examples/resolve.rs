//! Prints the local GGUF file for a hub name: `cargo run --example resolve hf:OWNER/REPO[:QUANT]`.

use std::process::ExitCode;

fn main() -> ExitCode {
    match sinter_hub::resolve(&std::env::args().nth(1).unwrap_or_default()) {
        Ok(path) => {
            println!("{}", path.display());
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
