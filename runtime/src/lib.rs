//! Loads and executes Sinter plans.
