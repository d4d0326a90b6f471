//! See [`flashweave_fuzz::host`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| flashweave_fuzz::host(input));
