//! See [`flashweave_fuzz::pdu`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| flashweave_fuzz::pdu(input));
