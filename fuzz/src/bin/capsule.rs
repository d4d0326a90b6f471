//! See [`flashweave_fuzz::capsule`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| flashweave_fuzz::capsule(input));
