//! Counting and timing each tenant's metadata requests, and holding them to its cap.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use flashweave_metrics::{Histogram, Page};
use flashweave_proto::{
    Call, ClusterMap, Code, Failure, GroupId, MetadataLoad, NodeActivity, Owner, Policy, TenantId,
};
use flashweave_qos::Bucket;
use flashweave_reactor::Handle;

use crate::process::registry_reader::RegistryReader;
use crate::process::replicas::Replicas;

/// The longest that a call is kept. Beyond it, the client would take this node for dead.
const LONGEST_WAIT_NS: u64 = 400_000_000;

#[derive(Default)]
struct Meter {
    policy: Policy,
    bucket: Bucket,
    operations: u64,
    held_ns: u64,
    held_until: u64,
    in_progress: u64,
    latencies: Histogram,
}

/// A request in progress.
pub(crate) struct Timing<'a> {
    requests: &'a Requests,
    tenant: TenantId,
    since: Instant,
}

impl Drop for Timing<'_> {
    fn drop(&mut self) {
        let mut tenants = self.requests.tenants();
        let meter = tenants.entry(self.tenant).or_default();
        meter.in_progress -= 1;
        meter.latencies.record(self.requests.handle.now() - self.since, 1);
    }
}

/// Each tenant's meter, for all threads.
pub(crate) struct Meters {
    origin: Instant,
    tenants: Mutex<BTreeMap<TenantId, Meter>>,
}

impl Meters {
    pub(crate) fn new(origin: Instant) -> Self {
        Self { origin, tenants: Mutex::default() }
    }
}

/// The requests of all groups that this node leads.
pub(crate) struct Requests {
    handle: Handle,
    replicas: Arc<Replicas>,
    meters: Arc<Meters>,
}

impl Requests {
    pub(crate) fn new(handle: &Handle, replicas: &Arc<Replicas>, meters: Arc<Meters>) -> Self {
        Self { handle: handle.clone(), replicas: replicas.clone(), meters }
    }

    fn tenants(&self) -> MutexGuard<'_, BTreeMap<TenantId, Meter>> {
        self.meters.tenants.lock().expect("no thread panics while it holds this")
    }

    /// Starts to time a call, unless it counts for nothing, or waits for a lock.
    pub(crate) fn time(&self, tenant: TenantId, call: &Call) -> Option<Timing<'_>> {
        (call.operations() > 0 && !matches!(call, Call::TestLock(_))).then(|| {
            self.tenants().entry(tenant).or_default().in_progress += 1;
            Timing { requests: self, tenant, since: self.handle.now() }
        })
    }

    /// Waits for a call's turn under its tenant's cap.
    pub(crate) async fn wait_for_turn(
        &self,
        registry: &RegistryReader,
        owner: Owner,
        call: &Call,
    ) -> Result<(), Failure> {
        let operations @ 1.. = call.operations() else { return Ok(()) };
        let policy = registry
            .map()
            .ok()
            .and_then(|map| self.own_policy(&map, owner.tenant))
            .unwrap_or_default();
        let (wait, has_turn) = self.book(owner.tenant, policy, operations);
        if !wait.is_zero() {
            self.handle.sleep(wait).await;
        }
        if has_turn { Ok(()) } else { Err(Code::Throttled.into()) }
    }

    pub(crate) fn add_metrics(&self, page: &mut Page, map: &ClusterMap) {
        for tenant in map.living_tenants().filter(|it| it.has_files()) {
            let (mut tenants, labels) = (self.tenants(), [("tenant", &*tenant.name)]);
            let it = tenants.entry(tenant.id).or_default();
            let help = "As its policy counts them: each file of a batch is one";
            page.counter("metadata_operations", help, &labels, it.operations as f64);
            let held = it.held_ns as f64 / 1e9;
            page.counter(
                "metadata_capped_seconds",
                "While some request waited for its cap",
                &labels,
                held,
            );
            page.gauge(
                "metadata_queue_depth",
                "Requests in progress",
                &labels,
                it.in_progress as f64,
            );
            let help = "From a request's arrival to its answer";
            page.histogram("metadata_latency_seconds", help, &labels, &it.latencies.read());
        }
    }

    /// A tenant's operations so far, and for how long some have waited.
    pub(crate) fn totals(&self, tenant: TenantId) -> (u64, u64) {
        self.tenants().get(&tenant).map_or((0, 0), |it| (it.operations, it.held_ns))
    }

    /// The requests that this node has taken since it started.
    pub(crate) fn activity(&self, name: String) -> NodeActivity {
        let load = |(&tenant, it): (&TenantId, &Meter)| MetadataLoad {
            tenant,
            operations: it.operations,
            held_ns: it.held_ns,
        };
        NodeActivity {
            name,
            uptime_ns: (self.handle.now() - self.meters.origin).as_nanos() as u64,
            tenants: self.tenants().iter().map(load).collect(),
        }
    }

    /// A tenant's cap is divided evenly among the shards that it has filesets in. This node gets
    /// the parts of those that it leads.
    fn own_policy(&self, map: &ClusterMap, tenant: TenantId) -> Option<Policy> {
        let mut policy = map.tenant(tenant)?.policy;
        if let Some(cap) = &mut policy.max_metadata_ops {
            let mut used = map.shards_of(tenant);
            used.insert(GroupId::ROOT_SHARD);
            let led = used.iter().filter(|it| self.replicas.state(**it).is_leading);
            *cap = (*cap * led.count().max(1) as u64 / used.len() as u64).max(1);
        }
        Some(policy)
    }

    /// How long a call must wait, and whether it is then its turn.
    fn book(&self, tenant: TenantId, policy: Policy, operations: u64) -> (Duration, bool) {
        // The clock is read under the lock, so that no thread sets a bucket's time back.
        let mut tenants = self.tenants();
        let now = (self.handle.now() - self.meters.origin).as_nanos() as u64;
        let meter = tenants.entry(tenant).or_default();
        if std::mem::replace(&mut meter.policy, policy) != policy {
            meter.bucket.set(now, policy.max_metadata_ops(), policy.burst_ms() * 1_000_000);
        }
        let wait = meter.bucket.opens_at().saturating_sub(now);
        let (until, has_turn) = (now + wait.min(LONGEST_WAIT_NS), wait <= LONGEST_WAIT_NS);
        if has_turn {
            meter.bucket.take(now, operations);
            meter.operations += operations;
        }
        meter.held_ns += until.saturating_sub(meter.held_until.max(now));
        meter.held_until = meter.held_until.max(until);
        (Duration::from_nanos(until - now), has_turn)
    }
}
