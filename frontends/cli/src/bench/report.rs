//! Adding the hosts' results up, and showing them.

use anyhow::Result;
use flashweave_client::Traffic;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::machine::{Machine, Storage};
use super::run::{Phase, Training};
use super::settings::Settings;
use super::tally::histogram;
use crate::output::{self, say, table};

const MODELLED: &str = "Modelled on MLPerf Storage v2. This is not an official MLPerf result.";

#[derive(Deserialize, Serialize)]
pub(super) struct HostReport {
    pub(super) machine: Machine,
    pub(super) phases: Vec<Phase>,
}

/// One phase, on some hosts together.
#[derive(Serialize)]
struct Measurement<'a> {
    name: &'a str,
    /// Those of the slowest.
    seconds: f64,
    bytes: u64,
    operations: u64,
    bytes_per_second: f64,
    operations_per_second: f64,
    latency: Latency<'a>,
    #[serde(flatten)]
    training: Option<Training>,
}

#[derive(Serialize)]
struct Latency<'a> {
    of: &'a str,
    count: u64,
    p50_us: f64,
    p99_us: f64,
    p99_9_us: f64,
}

impl<'a> Measurement<'a> {
    /// Each phase of these hosts.
    fn all(hosts: &'a [HostReport]) -> Vec<Self> {
        let of_all = |at| Vec::from_iter(hosts.iter().filter_map(|host| host.phases.get(at)));
        (0..hosts[0].phases.len()).map(|at| Self::new(&of_all(at))).collect()
    }

    fn new(phases: &[&'a Phase]) -> Self {
        let (first, mut times) = (phases[0], histogram());
        for &(time, count) in phases.iter().flat_map(|it| &it.times) {
            // It fails only on a time of centuries, in another host's report.
            _ = times.record_n(time, count);
        }
        let seconds = phases.iter().map(|it| it.seconds).fold(f64::MIN_POSITIVE, f64::max);
        let (bytes, operations): (u64, u64) =
            (phases.iter().map(|it| it.bytes).sum(), phases.iter().map(|it| it.operations).sum());
        let [p50_us, p99_us, p99_9_us] =
            [0.5, 0.99, 0.999].map(|it| times.value_at_quantile(it) as f64 / 1e3);
        let utilisation =
            phases.iter().filter_map(|it| Some(it.training?.utilisation)).sum::<f64>()
                / phases.len() as f64;
        Self {
            name: &first.name,
            seconds,
            bytes,
            operations,
            bytes_per_second: bytes as f64 / seconds,
            operations_per_second: operations as f64 / seconds,
            latency: Latency { of: &first.timed, count: times.len(), p50_us, p99_us, p99_9_us },
            training: first.training.map(|it| Training { utilisation, ..it }),
        }
    }

    fn row(&self) -> [String; 8] {
        let time = |micros: f64| match micros {
            ..1e3 => format!("{micros:.0}us"),
            ..1e6 => format!("{:.1}ms", micros / 1e3),
            _ => format!("{:.2}s", micros / 1e6),
        };
        [
            self.name.to_owned(),
            format!("{:.0}", self.bytes_per_second / f64::from(1 << 20)),
            format!("{:.0}", self.operations_per_second),
            format!("{:.2}", self.seconds),
            time(self.latency.p50_us),
            time(self.latency.p99_us),
            time(self.latency.p99_9_us),
            self.latency.of.to_owned(),
        ]
    }
}

/// `traffic` is the first host's.
pub(super) fn show(
    hosts: &[HostReport],
    settings: &Settings,
    storage: Storage,
    traffic: Option<Traffic>,
    as_json: bool,
) -> Result<()> {
    let (results, transport) = (Measurement::all(hosts), traffic.and_then(transport));
    let is_modelled = |it: &Measurement| it.training.is_some() || it.name.starts_with("checkpoint");
    let note = results.iter().any(is_modelled).then_some(MODELLED);
    if as_json {
        let each = hosts
            .chunks(1)
            .map(|it| json!({ "machine": it[0].machine, "results": Measurement::all(it) }));
        return output::json(&json!({
            "results": results,
            "transport": transport,
            "traffic": traffic,
            "note": note,
            "settings": settings,
            "storage": storage.1,
            "hosts": Vec::from_iter(each),
        }));
    }
    let titles = ["WORK", "MiB/s", "OPS/s", "SECONDS", "P50", "P99", "P99.9", "OF"];
    table(titles, results.iter().map(Measurement::row)).and(say(""))?;
    for (name, it) in results.iter().filter_map(|it| Some((it.name, it.training?))) {
        let (count, verdict) = (
            usize::from(settings.accelerators) * hosts.len(),
            if it.utilisation < it.passes_at { "below" } else { "at or above" },
        );
        let [had, needed] = [it.utilisation, it.passes_at].map(|part| part * 100.0);
        say(format!(
            "{name}: {had:.1}% utilisation, {verdict} the {needed:.0}% that passes. Emulated H100s: {count}."
        ))?;
    }
    note.iter().try_for_each(say)?;
    say(format!(
        "Hosts: {}. {} has {}",
        hosts.len(),
        hosts[0].machine.host,
        hosts[0].machine.describe()
    ))?;
    say(format!("Storage: {}", storage.0))?;
    transport.map_or(Ok(()), |name| say(format!("Transport: {name}")))
}

/// What really carried the files' data, if any went to a target.
fn transport(traffic: Traffic) -> Option<&'static str> {
    match (traffic.rdma_direct_bytes + traffic.rdma_copied_bytes, traffic.tcp_bytes) {
        (0, 0) => None,
        (0, _) => Some("tcp"),
        (_, 0) => Some("rdma"),
        _ => Some("rdma+tcp"),
    }
}
