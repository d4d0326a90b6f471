//! See [`flashweave_fuzz::metadata`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| flashweave_fuzz::metadata(input));
