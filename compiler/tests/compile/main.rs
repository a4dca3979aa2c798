//! The compiler as its users meet it, on small generated models.

mod capacity;
mod command;
mod explorer;
mod faults;
mod images;
mod inspect;
mod interpreter;
mod small_model;
