//! The text form of a graph.

mod print;
