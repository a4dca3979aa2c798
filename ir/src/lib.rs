//! The whole-model graph of Sinter.
//!
//! A [`Graph`] describes one step of a model. Its nodes hold [`Operation`]s: one each as imported,
//! several once fused, and each node becomes one kernel launch. Its edges are the values that pass
//! between nodes.
//!
//! A graph comes from a [`Builder`] or from its text form, `verify` checks it, and an
//! [`Interpreter`] gives its meaning.
//!
//! This crate is internal to Sinter, and all of it may change in any release.

#![doc(hidden)]

mod builder;
mod graph;
mod infer;
mod interpret;
mod op;
mod schedule;
mod sparse;
mod stored;
mod text;
mod value;
mod verify;

pub use builder::Builder;
pub use graph::{Graph, Node, NodeId, Operation};
pub use infer::{TypeError, infer};
pub use interpret::{InterpretError, Interpreter, Stepwise, Tensors, Token};
pub use op::*;
pub use sparse::*;
pub use text::{Listing, ParseError};
pub use value::*;
pub use verify::{VerifyError, verify};
