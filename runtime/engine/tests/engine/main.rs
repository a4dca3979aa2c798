//! The engine, on hand-made plans whose kernels are functions of this test program.

mod cuda;
mod hip_and_musa;
mod loading;
mod stand_in;
mod steps;
mod threads;
mod toy;
