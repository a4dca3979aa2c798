//! Turns a Hugging Face model name into a local GGUF file.
