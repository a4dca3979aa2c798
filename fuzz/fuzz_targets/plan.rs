//! The plan loader. The input is the index and the manifests, so that it gets past the hashes.

#![no_main]

#[path = "../../runtime/plan/tests/plan/property.rs"]
mod property;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = match input {
        [b'{', ..] => property::with_json(&[], 3 * 4096, &with_hashes(input)),
        // The list of signatures, in the first seed.
        [b'+', signatures @ ..] => {
            let start = [&[0; 96], &signatures[..signatures.len().min(4000)]].concat();
            property::with_json(
                &start,
                3 * 4096,
                &with_hashes(include_bytes!("../seeds/plan/two_devices.json")),
            )
        }
        whole => whole.to_vec(),
    };
    property::opens_soundly_or_is_refused(&sinter_fuzz::file_with(&file));
});

/// Every blob is zeros, and `#` stands for the hash of 64 of them.
fn with_hashes(json: &[u8]) -> Vec<u8> {
    json.split(|&byte| byte == b'#').collect::<Vec<_>>().join(blake3::hash(&[0; 64]).to_hex().as_bytes())
}
