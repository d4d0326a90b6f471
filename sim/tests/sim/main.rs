//! The simulation's tests: seeded chaos, and a directed case for each rule that keeps data safe.

mod block;
mod chaos;
mod charges;
mod compaction;
mod confinement;
mod delegation;
mod drive_rules;
mod filesets;
mod full;
mod growth;
mod harness;
mod healing;
mod leases;
mod listings;
mod lock_queues;
mod members;
mod metadata;
mod open_files;
mod placement;
mod prefix;
mod qos;
mod revocation;
mod snapshots;
mod tenants;
mod upkeep;
mod writer_rules;
