use flashweave_sim::chaos;

#[test]
fn nothing_is_lost_or_leaked_under_faults() {
    for seed in 1..=12 {
        eprintln!("seed {seed}");
        assert!(chaos(seed, 12).operations > 50, "seed {seed} did almost nothing");
    }
}

#[test]
fn a_seed_replays_exactly_and_another_does_not() {
    let outcomes = [77, 77, 78].map(|seed| chaos(seed, 12));
    assert_eq!(outcomes[0], outcomes[1]);
    assert_ne!(outcomes[0].digest, outcomes[2].digest);
}
