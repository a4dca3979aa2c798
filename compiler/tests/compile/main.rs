//! The compiler as its users meet it, on small generated models.

mod command;
mod interpreter;
mod small_model;
