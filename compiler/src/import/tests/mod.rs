//! What files turn into, and which are refused. The numbers that whole models compute are judged
//! by the end-to-end tests.

mod fixture;
mod graphs;
mod refusals;
