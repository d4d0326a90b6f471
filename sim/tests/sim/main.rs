//! The simulation's tests: seeded chaos, and a directed case for each rule that keeps data safe.

mod block;
mod chaos;
mod drive_rules;
mod harness;
mod leases;
mod metadata;
mod writer_rules;
