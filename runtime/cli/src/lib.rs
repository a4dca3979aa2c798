//! The command that runs Sinter plans.
