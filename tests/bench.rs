//! What `bench` counts and leaves behind. No test looks at a speed, unless a cap bounds it.

use std::process::{Child, Stdio};

use serde_json::Value;

use crate::support::*;

fn phase<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["results"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()
}

fn start(lab: &Lab, options: &str) -> Child {
    lab.command(&format!("bench {options}"))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

#[test]
fn each_work_counts_what_it_did_on_the_cluster_and_on_a_directory_and_leaves_nothing() {
    let lab = Lab::small();
    std::fs::create_dir(lab.path("local")).unwrap();
    let sizes = "--size 8MiB --files 30 --time 100ms --model 70b --scale 0.00001";
    for (place, more) in [("fw:/", ",block"), ("local", "")] {
        let report = lab.json(&format!(
            "bench {place} {sizes} --work random,small,metadata,checkpoint,cosmoflow{more}"
        ));
        let counts = |name| {
            ["bytes", "operations"].map(|key| phase(&report, name)[key].as_u64().unwrap() as usize)
        };
        assert_eq!(counts("stream-write"), [8 * MIB, 1]);
        assert_eq!(counts("small-read"), [30 * (110 << 10), 30]);
        assert_eq!(["create", "stat", "list", "remove"].map(counts), [[0, 30]; 4]);
        assert_eq!(["checkpoint-save", "checkpoint-load"].map(counts), [[9_120_000, 64]; 2]);
        assert_eq!(counts("cosmoflow")[0], counts("cosmoflow")[1] * 2_828_486);
        assert_eq!(
            phase(&report, "random-read")["latency"]["count"],
            counts("random-read")[0] / 4096
        );
        for latency in report["results"].as_array().unwrap().iter().map(|it| &it["latency"]) {
            assert!(
                ["p50_us", "p99_us", "p99_9_us"]
                    .map(|it| latency[it].as_f64().unwrap())
                    .is_sorted()
            );
        }
        assert!(report["note"].as_str().unwrap().contains("not an official"));
        assert!(
            report["settings"]["model"] == "70b"
                && report["hosts"][0]["machine"]["cores"].as_u64() > Some(0)
        );
        if place == "fw:/" {
            assert_eq!(["block-write", "block-read"].map(counts), [[8 * MIB, 8]; 2]);
            assert_eq!(report["storage"]["layout"]["copies"], 2);
        }
    }
    assert_eq!(
        (lab.run("ls"), lab.json("namespace list").to_string()),
        (String::new(), "[]".into())
    );
    assert_eq!(std::fs::read_dir(lab.path("local")).unwrap().count(), 0);
    std::fs::create_dir(lab.path("local/flashweave-bench-x")).unwrap();
    lab.write("local/flashweave-bench-x/mine", "kept");
    lab.fails("bench local --run x", &["is not a run's"]);
    assert!(lab.path("local/flashweave-bench-x/mine").exists());
    lab.fails("bench local --work block", &["needs the cluster"]);
    lab.fails("bench --work checkpoint --scale 0.1", &["space"]);
    assert_eq!(lab.run("ls"), "");
}

#[test]
fn an_accelerator_that_a_cap_starves_has_the_utilisation_that_the_cap_allows() {
    let lab = Lab::small();
    lab.write("policy.toml", "[tenant.default]\nmax_bandwidth = '20MiB/s'");
    lab.run("qos apply policy.toml");
    let report = lab.json("bench --work cosmoflow --size 12MiB --time 3s");
    let (result, rate) =
        (phase(&report, "cosmoflow"), |key| phase(&report, "cosmoflow")[key].as_f64().unwrap());
    // A sample is 3.5 ms of work. The two figures are rounded apart.
    let busy = rate("operations_per_second") * 0.0035;
    assert!(busy > 0.0 && (rate("utilisation") / busy - 1.0).abs() < 1e-6, "{result}");
    assert!(rate("bytes_per_second") < 30.0 * MIB as f64, "{result}");
}

#[test]
fn hosts_that_run_together_make_one_report_and_one_that_differs_or_is_missing_stops_all() {
    let lab = Lab::small();
    let options =
        "--hosts 3 --run together --work checkpoint,metadata --files 10 --scale 0.0001 --json";
    let outputs = [(); 3].map(|()| start(&lab, options)).map(|it| it.wait_with_output().unwrap());
    assert!(outputs.iter().all(|it| it.status.success()), "{outputs:?}");
    let report: Value = serde_json::from_slice(&outputs.map(|it| it.stdout).concat()).unwrap();
    assert!(
        phase(&report, "checkpoint-load")["bytes"] == 10_500_000
            && phase(&report, "stat")["latency"]["count"] == 30
    );
    let ranks = |name| {
        Vec::from_iter(
            report["hosts"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| phase(it, name)["operations"].clone()),
        )
    };
    assert!(ranks("checkpoint-save") == [3, 3, 2] && ranks("checkpoint-load") == [3, 2, 3]);

    let outputs = ["1", "2"]
        .map(|it| start(&lab, &format!("--hosts 2 --run odd --files {it}")))
        .map(|it| it.wait_with_output().unwrap());
    let said = String::from_utf8(outputs.map(|it| it.stderr).concat()).unwrap();
    assert!(said.contains("options differ") && said.contains("another host has failed"), "{said}");
    lab.fails("bench --hosts 2 --run alone --patience 1s", &["host 1 of 2 has not come"]);
    lab.fails("bench --hosts 2", &["--run"]);
    assert_eq!(lab.run("ls"), "");
}
